"""`pack`: documents of any length become rows of one length."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch

from xla_data._arguments import one_of, whole_number
from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.dataset import Dataset, Lookahead, RngKey, Upcoming
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import adopt
from xla_data._ops.nesting import inner_order, translated
from xla_data._ops.tokens.documents import Documents
from xla_data._ops.tokens.lengths import LengthIndex, length_index
from xla_data._order.lanes import LaneOrder
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.packing import Layout, concatenate, pack_whole
from xla_data._storage.files import PathLike
from xla_data._timing import stage

Mode = Literal["split", "truncate", "concatenate"]
_ADDED_KEYS = ("segment_ids", "positions")


def pack(
    dataset: Any,
    length: int,
    *,
    key: str = "input_ids",
    mode: Mode = "split",
    pad_value: int = 0,
    extra_keys: Sequence[str] = (),
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Rows of `length` tokens, each with `key`, `segment_ids` (0 on padding) and `positions`.

    Documents stay whole. One that is longer than a row is cut into pieces, or with
    `mode="truncate"` loses its end. `mode="concatenate"` instead joins all documents and cuts
    every `length` tokens. `extra_keys` names features with a value per token to carry along.

    The first call reads every document, and stores their lengths in `index_dir`.
    """
    length = whole_number("length", length, 1)
    one_of("mode", mode, get_args(Mode))
    documents = Documents(adopt(dataset), key, extra_keys, pad_value)
    if taken := set(documents.keys).intersection(_ADDED_KEYS):
        raise UsageError(f"pack() makes {sorted(taken)} itself. Rename that feature with map().")
    index = length_index(documents, index_dir, storage_options)
    if not index.lengths.any():
        raise UsageError(f"No document has any tokens under {key!r}, so there is nothing to pack.")
    return PackedDataset(documents, index, length, mode)


class PackedDataset(Dataset):
    def __init__(self, documents: Documents, index: LengthIndex, length: int, mode: Mode) -> None:
        self._documents, self._index, self._length = documents, index, length
        self._source = source = documents.source
        self._is_random = source._is_random
        counts = source._shard_counts()
        self._layout: Layout = (
            concatenate(index.lengths, length, counts)
            if mode == "concatenate"
            else pack_whole(index.lengths, length, counts, truncate=mode == "truncate")
        )
        self._rows = int(self._layout.group_rows.sum())
        self._layout_digest = fingerprint(length, mode, index.checksum(), self._layout.group_rows)

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"pack({self._source!r}, {self._length})"

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        arrays = self._arrays(indices, rng_key)
        return [
            {key: torch.from_numpy(array[row].copy()) for key, array in arrays.items()}
            for row in range(len(indices))
        ]

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return {
            key: torch.from_numpy(array) for key, array in self._arrays(indices, rng_key).items()
        }

    def _arrays(self, indices: Indices, rng_key: RngKey) -> dict[str, np.ndarray]:
        documents, pieces = self._documents, self._layout.pieces(indices)
        wanted, slots = np.unique(pieces.documents, return_inverse=True)
        samples = documents.read(wanted, rng_key)
        with stage("collate"):
            columns = list(map(documents.columns, samples, wanted.tolist()))
            for index, found in zip(wanted.tolist(), columns, strict=True):
                self._index.check(documents, index, len(found[documents.key]))
            shape = len(indices), self._length
            out = {k: documents.blank(k, shape, [c[k] for c in columns]) for k in documents.keys}
            segment_ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
            ramp = np.arange(self._length)
            current = end = segment = 0
            table = np.stack([pieces.rows, slots, pieces.starts, pieces.sizes], axis=1)
            for row, slot, start, size in table.tolist():
                if row != current:
                    current, end, segment = row, 0, 0
                begin, end, segment = end, end + size, segment + 1
                for key, values in columns[slot].items():
                    out[key][row, begin:end] = values[start : start + size]
                segment_ids[row, begin:end] = segment
                positions[row, begin:end] = ramp[:size]
            return {**out, "segment_ids": segment_ids, "positions": positions}

    def _origin(self, index: int) -> str | None:
        first, *others = self._layout.pieces(np.array([index])).documents.tolist()
        rest = f" and {len(others)} more" if others else ""
        return f"packed from {name_sample(self._source, first)}{rest}"

    def _shard_counts(self) -> Indices:
        return self._layout.group_rows

    def _identity(self) -> dict[str, Any]:
        return {"kind": "pack", "layout": self._layout_digest, "source": self._source._identity()}

    def _fingerprint(self) -> str:
        settings = self._layout_digest, self._documents.keys, self._documents.pad_value
        return fingerprint("pack", self._source._fingerprint(), settings)

    def _order(self, request: OrderRequest) -> Order | None:
        if not request.shuffle:
            return None
        order = inner_order(
            self._source, request.seed, request.batch_size, request.saved, whole_shards=True
        )
        if not isinstance(order, LaneOrder):
            return None
        # Each group of rows reads one shard, so the lanes that suit the shards suit the groups.
        settings = order.settings()
        return LaneOrder(self._layout.group_rows, request, settings["lanes"], settings["window"])

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return self._source._lookahead(
            translated(upcoming, lambda rows: self._layout.pieces(rows).documents)
        )
