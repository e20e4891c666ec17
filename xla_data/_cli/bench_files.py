"""The job that `xla-data bench` builds for files of any format. Its batches keep one shape."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from xla_data._bench.jobs import training
from xla_data._bench.jobs.job import BATCH_SIZE, Job, Setup, cached, dataset_job
from xla_data._bench.wording import counted
from xla_data._blocks.dataset import FileDataset
from xla_data._cli.opening import TABLES, TFRECORD, open_dataset, reader_of
from xla_data._errors import CorruptRecordError, SchemaError, UsageError
from xla_data._formats.datasets import TokenDataset
from xla_data._formats.tfrecord import features as specs
from xla_data._formats.tfrecord.inference import infer_features
from xla_data._formats.tfrecord.survey import Survey
from xla_data._formats.tfrecord.writer import TFRecordWriter
from xla_data._ops.dataset import Dataset
from xla_data._ops.tokens.packed import pack
from xla_data._storage.files import redact

_BATCH_BYTES = 16 << 20
_IMAGE_BATCH_SIZE = 64
_WARM_BYTES, _WARM_RECORDS = 256 << 20, 200_000
"""TFRecords within both are cached in full first, as they would be from the second epoch on."""
_MOST_STEPS = 256
"""Of a feature list. The survey does not know how long they get."""
_TOKENS = 2048
_SAMPLE_ROWS = 256


def files_job(paths: list[str], setup: Setup, **options: Any) -> Job:
    """`options` are the `columns`, `length` and `dtype` of `open_dataset`."""
    reader, notes = reader_of(paths), list[str]()
    records, fields = _open(paths, reader, options, setup, notes)
    files, size = counted(len(records._files), "file"), sum(file.size for file in records._files)
    if not len(records):
        raise _nothing_in(paths)
    what = f"{counted(len(records), 'record')}{fields} in {files}, through {reader}"
    samples = _first_rows(records)
    dataset: Dataset = records
    batch_size = max(1, min(BATCH_SIZE, _BATCH_BYTES * len(records) // size))
    if reader == TFRECORD and setup.cache:
        small = size <= _WARM_BYTES and len(records) <= _WARM_RECORDS
        dataset, what = cached(records, setup, warm=small), f"{what} > CachedDataset"
        if not small:
            notes.append("The cache was filling, as in a first epoch; --no-cache leaves it out.")
    if reader == "TokenDataset" and len({len(sample["input_ids"]) for sample in samples}) > 1:
        dataset, what = pack(records, _TOKENS), f"{what} > pack({_TOKENS})"
    if setup.decode and (images := _with_crops(dataset, samples, notes)) is not dataset:
        dataset, what = images, f"{what} > RandomResizedCrop"
        batch_size = min(batch_size, _IMAGE_BATCH_SIZE)
    job = dataset_job(dataset, what, setup, batch_size, training.reconstruct)
    return replace(job, notes=notes + job.notes)


def _nothing_in(paths: list[str]) -> UsageError:
    return UsageError(
        f"There is nothing to load from {redact(paths[0])}: it has no records, or they have no "
        "features. Check the path, or look inside with `xla-data inspect`."
    )


def _first_rows(dataset: Dataset) -> list[Any]:
    return dataset.__getitems__(range(min(len(dataset), _SAMPLE_ROWS)))


def _open(
    paths: list[str], reader: str, options: dict[str, Any], setup: Setup, notes: list[str]
) -> tuple[FileDataset, str]:
    """The dataset, and words for the number of its features."""

    def opened(**changes: Any) -> FileDataset:
        return open_dataset(paths, reader, **options | changes)

    if reader in TABLES:
        columns = _static_columns(opened(), opened)
        _note_padding(sum(bool(spec and spec.pad_to) for spec in columns.values()), notes)
        return opened(columns=columns), f" of {counted(len(columns), 'column')}"
    if reader == TFRECORD:
        survey = infer_features(paths)
    elif reader == "ArrayRecordDataset":
        payloads = opened(raw=True)
        with TFRecordWriter(copy := setup.scratch / "sample.tfrecord") as writer:
            for payload in _first_rows(payloads):
                writer.write(payload)
        try:
            survey = infer_features(copy)
        except (CorruptRecordError, SchemaError):
            notes.append("The records are not Examples, so they were read as bytes.")
            return payloads, ""
    else:
        if reader == "TokenDataset" and options["length"] is None:
            with suppress(UsageError):  # It has no documents. Any other cause comes up again.
                return TokenDataset(paths, dtype=options["dtype"]), ""
            length = min(_TOKENS, max(1, len(opened(length=1)) // BATCH_SIZE))
            notes.append(f"Samples are windows of {counted(length, 'token')}; --length sets that.")
            return opened(length=length), ""
        return opened(), ""
    features, padded = static_features(survey)
    if not features:
        raise _nothing_in(paths)
    _note_padding(padded, notes)
    return opened(features=features), f" of {counted(len(features), 'feature')}"


def _note_padding(padded: int, notes: list[str]) -> None:
    if padded:
        notes.append(f"Padded or cut to one shape: {counted(padded, 'feature')}.")


def _static_columns(table: FileDataset, opened: Callable[..., FileDataset]) -> dict[str, Any]:
    """Specs under which nulls are zeros, and each list has the longest of the first rows' sizes."""
    columns: dict[str, Any] = {}
    for column in table._format._columns:
        columns[column.name] = None
        if column.dtype is not None:
            kind = specs.Float if column.dtype.kind == "f" else specs.Int64
            dtype: Any = torch.from_numpy(np.empty(0, column.dtype)).dtype
            columns[column.name] = kind((None,) * column.is_list, 0, dtype=dtype)
    lists = {name: spec for name, spec in columns.items() if spec and spec.shape}
    rows = _first_rows(opened(columns=lists)) if lists else []
    for name, spec in lists.items():
        longest = max([1, *(len(row[name]) for row in rows)])
        columns[name] = replace(spec, pad_to=longest, truncate=True)
    return columns


def _with_crops(dataset: Dataset, samples: list[Any], notes: list[str]) -> Dataset:
    try:
        from xla_data._bench.jobs.images import crops_for
    except ModuleNotFoundError as error:
        notes.append(f"Any images were read but not decoded. {error}")
        return dataset
    for crop in crops_for(samples):
        dataset = dataset.map(crop, random=True)
    return dataset


def static_features(survey: Survey) -> tuple[dict[str, Any], int]:
    """The inferred features with numbers padded, lest each batch compile, and how many were."""
    longest = {(row["name"], row["feature_list"]): row["max_len"] for row in survey.summary()}
    steps = {row["name"]: row["present"] for row in survey.summary() if row["feature_list"]}
    inferred = survey.features()
    static = {}
    for name, spec in inferred.items():
        is_list = isinstance(spec, specs.Sequence)
        feature = spec.feature if isinstance(spec, specs.Sequence) else spec
        static[name] = spec
        if isinstance(feature, specs.Bytes):
            continue
        if None in feature.shape:
            feature = replace(feature, pad_to=max(1, longest[name, is_list]), truncate=True)
        static[name] = feature
        if is_list:
            length = min(max(1, -(-steps[name] // survey.records)), _MOST_STEPS)
            static[name] = specs.Sequence(feature, pad_to=length, truncate=True)
    return static, sum(static[name] != spec for name, spec in inferred.items())
