"""`pack`: documents of any length become rows of one length."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from xla_data._arguments import one_of, whole_number
from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import as_dataset
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.base import Stream
from xla_data._ops.streams.endless import as_endless
from xla_data._ops.streams.packed import PackedStream
from xla_data._ops.tokens.documents import Rows, TokenSpec
from xla_data._ops.tokens.lengths import MeasuredDocuments, measure
from xla_data._ops.tokens.packer import Mode, Packer
from xla_data._ops.tokens.transformers_layout import Layout
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices
from xla_data._storage.files import PathLike
from xla_data._timing import stage


def pack(
    dataset: Any,
    length: int,
    *,
    key: str = "input_ids",
    mode: Mode = "split",
    eos: int | None = None,
    layout: Layout | None = None,
    pad_value: int | Mapping[str, float] = 0,
    extra_keys: Sequence[str] = (),
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Rows of `length` tokens, each with `key`, `segment_ids` (0 on padding) and `positions`.

    A stream is packed as it is read. Of a dataset, the first call reads every document, and stores
    their lengths in `index_dir`.

    Args:
        mode: Documents stay whole. One that is longer than a row is cut into pieces, or with
            "truncate" loses its end. "concatenate" joins them all and cuts every `length` tokens.
        eos: A token to append to each document.
        layout: "transformers" gives `input_ids`, `labels`, `position_ids` and `use_cache`, with
            which `model(**batch)` keeps the documents apart.
        pad_value: For `key`, or a dict of them by key. `labels` get -100 and other keys 0.
        extra_keys: Features with a value per token, to carry along.
    """
    spec = TokenSpec.parse(key, extra_keys, pad_value, eos, layout)
    packer = Packer(spec, whole_number("length", length, 1), one_of("mode", mode, get_args(Mode)))
    if taken := {"segment_ids", "position_ids" if layout else "positions"} & set(spec.pad_values):
        raise UsageError(f"pack() makes {sorted(taken)} itself. Rename that feature with map().")
    if isinstance(dataset, Stream):
        return PackedStream(as_endless(dataset, "pack"), packer)
    source = as_dataset(dataset)
    source._require_any_order("The dataset", "pack")
    documents = measure(source, spec, index_dir, storage_options)
    if not documents.lengths.any():
        raise UsageError(f"No document has any tokens under {key!r}, so there is nothing to pack.")
    return PackedDataset(documents, packer)


class PackedDataset(Dataset):
    def __init__(self, documents: MeasuredDocuments, packer: Packer) -> None:
        self._measured, self._packer, self._source = documents, packer, documents.source
        self._table = packer.row_table(documents.lengths, self._source._shard_counts())
        self._length = int(self._table.group_rows.sum())
        checksum = zlib.crc32((documents.lengths + np.uint32(packer.spec.eos is not None)).data)
        self._digest = fingerprint(packer.length, packer.mode, checksum, self._table.group_rows)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"pack({self._source!r}, {self._packer.length})"

    def _parents(self) -> Sequence[BaseDataset]:
        return (self._source,)

    def _parent_indices(self, parent: int, indices: Indices) -> Indices:
        return self._table.pieces(indices).documents

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        rows = self._rows(indices, rng_key)
        with stage("collate"):
            return self._packer.samples(rows)

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        rows = self._rows(indices, rng_key)
        with stage("collate"):
            return self._packer.batch(rows)

    def _rows(self, indices: Indices, rng_key: RngKey) -> Rows:
        pieces = self._table.pieces(indices)
        wanted, places = np.unique(pieces.documents, return_inverse=True)
        documents = self._source._documents(wanted, rng_key)
        with stage("collate"):
            columns = self._measured.columns(documents, wanted)
            return self._packer.fill(columns, pieces._replace(documents=places))

    def _origin(self, index: int) -> str | None:
        first, *others = self._parent_indices(0, np.array([index])).tolist()
        rest = f" and {len(others)} more" if others else ""
        return f"packed from {name_sample(self._source, first)}{rest}"

    def _identity(self) -> dict[str, Any]:
        return {"kind": "pack", "layout": self._digest, "source": self._source._identity()}

    def _fingerprint(self) -> str:
        settings = self._digest, *self._packer.spec.settings()
        return fingerprint("pack", self._source._fingerprint(), settings)

    def _shard_counts(self) -> Indices:
        return self._table.group_rows

    def _layout(self) -> BlockLayout | None:
        layout = self._source._layout()
        return None if layout is None else self._table.layout(layout)
