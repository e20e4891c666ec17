"""Reads the tokens of documents and copies them into rows, for `pack` and `bucket`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from xla_data._arguments import one_of, whole_number
from xla_data._errors import SchemaError, UsageError
from xla_data._native import _core
from xla_data._ops.tokens import transformers_layout
from xla_data._ops.tokens.transformers_layout import IGNORED, LABELS, MASK, Layout
from xla_data._order.edges import edges_of, expand_ranges
from xla_data._order.order import Indices
from xla_data._order.packing import Pieces

Documents = Sequence[Any] | Mapping[str, Any]
"""Samples, or a column for each key. A sample that is no dict is taken for the tokens."""
Columns = dict[str, list[np.ndarray]]
"""For each key, one flat array for each document."""
Rows = dict[str, np.ndarray]
"""Arrays of shape (rows, length)."""
Name = Callable[[int], str]
"""Names the document at a position, for an error."""

# A Python loop over the documents would cost as much as copying their tokens.
_FORM, _STORAGE = attrgetter("ndim", "dtype"), attrgetter("dtype", "strides")
_WIDE = {"f": np.float32, "b": np.bool_}


@dataclass(frozen=True)
class TokenSpec:
    """Which features have a value per token, and how documents end and are padded."""

    key: str
    pad_values: dict[str, Any]
    """For `key`, and then for each of the other features."""
    eos: int | None
    layout: Layout | None

    @staticmethod
    def parse(
        key: str, extra_keys: Sequence[str], pad_value: Any, eos: int | None, layout: Layout | None
    ) -> "TokenSpec":
        given = dict(pad_value) if isinstance(pad_value, Mapping) else {key: pad_value}
        given[key] = whole_number("pad_value", given.get(key, 0))
        for name, value in given.items():
            if not isinstance(value, Real):
                raise UsageError(f"pad_value[{name!r}] is {value!r:.40}. Pass a number.")
        keys = [key, *([extra_keys] if isinstance(extra_keys, str) else extra_keys), *given]
        if one_of("layout", layout, (None, "transformers")):
            if given.get(LABELS, IGNORED) != IGNORED:
                raise UsageError(
                    f"Transformers ignores only labels of {IGNORED}, so pad_value[{LABELS!r}] "
                    "would make padding a target. Leave it out."
                )
            keys = [name for name in [*keys, LABELS] if name != MASK]
            transformers_layout.count_xla_as_tracing()
        pad_values = {name: given.get(name, IGNORED if name == LABELS else 0) for name in keys}
        return TokenSpec(key, pad_values, None if eos is None else whole_number("eos", eos), layout)

    def settings(self) -> tuple[Any, ...]:
        """For the keys of stored caches, which name only what differs from a plain zero padding."""
        keys, pads = list(self.pad_values), list(self.pad_values.values())
        plain = not any(pads[1:]) and self.eos is None and self.layout is None
        return (keys, pads[0]) if plain else (keys, pads, self.eos, self.layout)

    def read(self, documents: Documents, name: Name) -> Columns:
        columns = {self.key: self._column(documents, self.key, name)}
        for key in list(self.pad_values)[1:]:
            fallback = columns[self.key] if self.layout and key == LABELS else None
            columns[key] = self.per_token(documents, key, name, columns[self.key], fallback)
        if self.layout:
            # Padding that the tokenizer added is no part of a document.
            masks = _values(documents, MASK, self.key)
            if any(mask is not None for mask in masks):
                ones = [np.ones(len(tokens), bool) for tokens in columns[self.key]]
                _drop_masked(columns, self.per_token(documents, MASK, name, ones, ones))
        return columns

    def per_token(
        self,
        documents: Documents,
        key: str,
        name: Name,
        tokens: list[np.ndarray],
        fallback: list[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Another feature of the documents. Those that lack it get the `fallback`."""
        column = self._column(documents, key, name, fallback)
        for at, (values, own) in enumerate(zip(column, tokens, strict=True)):
            if len(values) != len(own):
                raise SchemaError(
                    f"{name(at)} has {len(values)} values under {key!r} for {len(own)} tokens. "
                    "It needs one per token."
                )
        return column

    def lengths(self, columns: Columns) -> Indices:
        """Each document's tokens, without `eos`."""
        return np.fromiter(map(len, columns[self.key]), np.int64, len(columns[self.key]))

    def fill(self, columns: Columns, pieces: Pieces, length: int) -> Rows:
        """Each row's pieces and then its padding, in int32 where that holds the integers."""
        gaps = pieces.gaps(length)
        edges = edges_of(pieces.sizes + gaps)
        sizes = pieces.sizes
        if self.eos is not None:
            sizes = np.minimum(sizes, self.lengths(columns)[pieces.documents] - pieces.starts)
        ended = np.flatnonzero(sizes < pieces.sizes)
        rows: Rows = {}
        for key, arrays in columns.items():
            pad_value = self.pad_values.get(key, 0)
            stored = set(map(_STORAGE, filter(len, arrays)))
            dtypes = {dtype for dtype, _ in stored}
            common = np.result_type(*dtypes or [np.int32])
            if stored != {(common, (common.itemsize,))}:
                arrays = [np.ascontiguousarray(each, common) for each in arrays]
            copied = _empty(int(edges[-1]) // length, length, common)
            copied.fill(0)
            _core.copy_pieces(arrays, pieces.documents, pieces.starts, sizes, edges[:-1], copied)
            rows[key] = copied.astype(_dtype(dtypes, pad_value, self.eos or 0), copy=False)
            flat = rows[key].reshape(-1)
            if pad_value:
                flat[expand_ranges(edges[1:] - gaps, gaps)[1]] = pad_value
            if len(ended):
                # Other features, such as a loss mask, give `eos` the last token's value.
                last = (arrays[at][-1:].sum() for at in pieces.documents[ended])
                ends = self.eos if key in (self.key, LABELS) else list(last)
                flat[edges[ended] + sizes[ended]] = ends
        return rows

    def _column(
        self, documents: Documents, key: str, name: Name, fallback: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        values = _values(documents, key, self.key)
        if fallback is not None:
            pairs = zip(values or fallback, fallback, strict=True)
            values = [other if own is None else own for own, other in pairs]
        elif isinstance(documents, Mapping) and key not in documents:
            raise _missing(name(0), key, documents)
        if (joined := _core.join_lists(values)) is not None:
            edges = edges_of(np.array(list(map(len, values)), np.int64)).tolist()
            return [joined[start:stop] for start, stop in pairwise(edges)]
        arrays = [each if type(each) is np.ndarray else _as_array(each) for each in values]
        kinds, wanted = ("iu", "integers") if key == self.key else ("iufb", "numbers")
        if all(ndim == 1 and dtype.kind in kinds for ndim, dtype in set(map(_FORM, arrays))):
            return arrays
        for at, array in enumerate(arrays):
            if array.ndim != 1 or (array.dtype.kind not in kinds and array.size):
                sample = None if isinstance(documents, Mapping) else documents[at]
                if isinstance(sample, Mapping) and key not in sample:
                    raise _missing(name(at), key, sample)
                raise SchemaError(
                    f"{key!r} of {name(at)} is not a flat sequence of {wanted}: "
                    f"{values[at]!r:.60}. Tokenize it first, with dataset.map()."
                )
        return arrays


def as_tensors(*parts: Rows) -> dict[str, torch.Tensor]:
    """One after another. Integers widen to int64, which is what embeddings and losses take."""
    tensors = {}
    for key in parts[0]:
        arrays = [part[key] for part in parts]
        kind = np.result_type(*{array.dtype for array in arrays}).kind
        joined = _empty(sum(map(len, arrays)), arrays[0].shape[1], _WIDE.get(kind, np.int64))
        tensors[key] = torch.from_numpy(np.concatenate(arrays, out=joined))
    return tensors


def _empty(rows: int, length: int, dtype: Any) -> np.ndarray:
    """Fresh memory would cost more in page faults than filling it does."""
    return _core.empty(rows * length * np.dtype(dtype).itemsize).view(dtype).reshape(rows, length)


def _values(documents: Documents, key: str, tokens_key: str) -> list[Any]:
    """None for a sample that lacks the key."""
    if isinstance(documents, Mapping):
        return list(documents.get(key, ()))
    if set(map(type, documents)) == {dict}:
        return list(map(dict.get, documents, repeat(key)))
    if key != tokens_key:
        return [each.get(key) if hasattr(each, "get") else None for each in documents]
    # The `tokenizers` library keeps an encoding's tokens under `ids`.
    return [
        each.get(key) if hasattr(each, "get") else getattr(each, "ids", each) for each in documents
    ]


def _as_array(value: Any) -> np.ndarray:
    try:
        return value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.array(None)


def _missing(document: str, key: str, sample: Mapping[str, Any]) -> SchemaError:
    return SchemaError(
        f"{document} has no {key!r}, only {list(sample)}. Name the feature that holds the tokens "
        "with key=, and others with extra_keys=."
    )


def _drop_masked(columns: Columns, masks: list[np.ndarray]) -> None:
    for at, mask in enumerate(masks):
        if not mask.all():
            for arrays in columns.values():
                arrays[at] = arrays[at][mask != 0]


def _dtype(dtypes: set[np.dtype], pad_value: Any, eos: int) -> type:
    kinds = {dtype.kind for dtype in dtypes}
    if "f" in kinds or isinstance(pad_value, float):
        return np.float32
    if kinds == {"b"} and pad_value in (0, 1):
        return np.bool_
    narrow = max(abs(pad_value), abs(eos)) < 2**31
    return np.int32 if narrow and all(np.can_cast(each, np.int32) for each in dtypes) else np.int64
