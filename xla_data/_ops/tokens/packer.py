"""Makes rows of one length from documents, for datasets and streams alike."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from xla_data._native import _core
from xla_data._ops.tokens.documents import Columns, Rows, TokenSpec, as_tensors
from xla_data._ops.tokens.transformers_layout import USE_CACHE, model_inputs, unbatched
from xla_data._order.order import Indices
from xla_data._order.packing import Lengths, Pieces, RowTable, concatenate, pack_whole

Mode = Literal["split", "truncate", "concatenate"]


@dataclass(frozen=True)
class Packer:
    """Its `Rows` are compact, to be held and sliced until `batch` or `samples` is due."""

    spec: TokenSpec
    length: int
    mode: Mode

    def settings(self) -> dict[str, Any]:
        """What decides which tokens stand where."""
        return {"length": self.length, "mode": self.mode, "eos": self.spec.eos}

    def row_table(self, lengths: Lengths, shard_counts: Indices) -> RowTable:
        if self.spec.eos is not None:
            lengths = lengths + np.uint32(1)
        if self.mode == "concatenate":
            return concatenate(lengths, self.length, shard_counts)
        return pack_whole(lengths, self.length, shard_counts, truncate=self.mode == "truncate")

    def fill(self, columns: Columns, pieces: Pieces) -> Rows:
        # Each piece's number in its row, and then 0 for the padding that follows it.
        numbers = np.arange(len(pieces.rows)) - np.searchsorted(pieces.rows, pieces.rows) + 1
        ids = np.zeros((len(numbers), 2), np.min_scalar_type(numbers.max(initial=0)))
        ids[:, 0] = numbers
        counts = np.stack([pieces.sizes, pieces.gaps(self.length)], axis=1)
        segment_ids = np.repeat(ids, counts.ravel()).reshape(-1, self.length)
        return {**self.spec.fill(columns, pieces, self.length), "segment_ids": segment_ids}

    def batch(self, *parts: Rows) -> dict[str, Any]:
        batch = as_tensors(*parts)
        segment_ids = batch["segment_ids"].numpy()
        positions = _core.positions(segment_ids).reshape(segment_ids.shape)
        if self.spec.layout is None:
            return {**batch, "positions": torch.from_numpy(positions)}
        del batch["segment_ids"]
        inputs = model_inputs(batch, self.spec.key, positions == 0)
        return {**inputs, "position_ids": torch.from_numpy(positions), USE_CACHE: False}

    def samples(self, *parts: Rows) -> list[dict[str, Any]]:
        return unbatched(self.batch(*parts))
