"""Encodes a dataset's samples as Examples: in one native call, where the columns are plain."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._formats.tfrecord.encoding import encode
from xla_data._formats.tfrecord.features import Bytes, Float, Int64
from xla_data._native import _core
from xla_data._ops.contract import BaseDataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.rng import RngKey
from xla_data._order.order import Indices

_Column = tuple[int, Any, np.ndarray]
"""The kind of feature, its values end to end, and each row's byte offset."""


def encode_samples(dataset: BaseDataset, rng_key: RngKey, indices: Indices) -> list[bytes]:
    rows = len(indices)
    if not dataset._runs_python:
        # Samples that do not collate can still be written, and any other error comes again below.
        with suppress(Exception):
            if payloads := _encode_columns(dataset._batch(indices, rng_key), rows, collated=True):
                return payloads
    samples = dataset._samples(indices, rng_key)
    if all(isinstance(each, Mapping) and each.keys() == samples[0].keys() for each in samples):
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        if payloads := _encode_columns(columns, rows, collated=False):
            return payloads
    return [_encode(dataset, *pair) for pair in zip(indices.tolist(), samples, strict=True)]


def _encode(dataset: BaseDataset, index: int, sample: Any) -> bytes:
    try:
        if isinstance(sample, bytes):
            return sample
        if isinstance(sample, Mapping):
            return encode(sample)
        raise UsageError(
            f"It is a {type(sample).__name__}, but a record is a dict or bytes. Name its fields "
            "first, as in as_dataset(data).map(lambda pair: {'x': pair[0], 'y': pair[1]})."
        )
    except UsageError as error:
        raise UsageError(f"Cannot write {name_sample(dataset, index)}. {error}") from None


def _encode_columns(batch: Any, rows: int, collated: bool) -> list[bytes] | None:
    """None leaves the samples to `encode`, which takes more kinds of value and words the errors."""
    if not isinstance(batch, Mapping) or not all(isinstance(name, str) for name in batch):
        return None
    columns = []
    for name in sorted(batch):
        if (column := _column(batch[name], rows, collated)) is None:
            return None
        columns.append((name, *column))
    return _core.encode_examples(columns, rows)


def _column(values: Any, rows: int, collated: bool) -> _Column | None:
    if isinstance(values, torch.Tensor) and values.shape[:1] == (rows,):
        return _numbers(_flat(values), [values.numel() // rows] * rows)
    if not isinstance(values, list) or len(values) != rows:
        return None
    types = set(map(type, values))
    if types <= {bytes, str}:
        texts = [row.encode() if isinstance(row, str) else row for row in values]
        return Bytes._kind, b"".join(texts), np.cumsum([0, *map(len, texts)])
    # Collating turns a list in each sample into a list of columns, which may be as long as a batch.
    if collated and (types != {torch.Tensor} or all(row.shape[:1] == (rows,) for row in values)):
        return None
    arrays = [_flat(row) for row in values]
    filled = [array for array in arrays if array.size]
    if not filled or not all(map(_is_plain, filled)):
        return None
    return _numbers(np.concatenate(filled), [array.size for array in arrays])


def _flat(value: Any) -> np.ndarray:
    """Of dtype object, unless the value is plainly numbers."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        narrow = value.is_floating_point() and value.dtype != torch.float64  # NumPy lacks some.
        return (value.float() if narrow else value).numpy().ravel()
    if isinstance(value, np.ndarray | np.generic):
        return value.ravel()
    items = value if type(value) is list else [value]
    types = set(map(type, items))
    with suppress(OverflowError):
        if types <= {int, float, bool}:
            return np.array(items, np.float64 if float in types else np.int64)
    return np.empty(1, object)


def _is_plain(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and values.dtype != np.uint64


def _numbers(values: np.ndarray, counts: Sequence[int]) -> _Column | None:
    if not _is_plain(values):
        return None
    floats = values.dtype.kind == "f"
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(values, np.float32 if floats else np.int64)
    if floats and values.itemsize > 4 and (np.isinf(stored) != np.isinf(values)).any():
        return None
    return (Float if floats else Int64)._kind, stored, np.cumsum([0, *counts]) * stored.itemsize
