"""Rows of unequal length as two tensors, whatever their number."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from xla_data._errors import SchemaError


class RaggedRows:
    """Row i is `values[offsets[i]:offsets[i + 1]]`. A single sample holds one row.

    In a batch, zeros after the last row bring `values` to the length `pad_to`, if that is set.
    """

    __slots__ = ("offsets", "pad_to", "values")

    def __init__(self, values: torch.Tensor, offsets: torch.Tensor, pad_to: int | None) -> None:
        self.values, self.offsets, self.pad_to = values, offsets, pad_to

    def __repr__(self) -> str:
        return f"RaggedRows(values={self.values}, offsets={self.offsets}, pad_to={self.pad_to})"

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def unbind(self) -> list[torch.Tensor]:
        """A view of each row."""
        return [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]


def one_row(values: torch.Tensor, pad_to: int | None) -> RaggedRows:
    return RaggedRows(values, torch.tensor([0, len(values)], device="cpu"), pad_to)


def joined_rows(samples: Sequence[RaggedRows]) -> RaggedRows:
    rows, pad_to = [row for sample in samples for row in sample.unbind()], samples[0].pad_to
    offsets = torch.tensor([0, *map(len, rows)], device="cpu").cumsum(0)
    if pad_to is not None:
        if (total := int(offsets[-1])) > pad_to:
            raise SchemaError(
                f"A batch of {len(rows)} ragged rows has {total} values, but pad_to leaves room "
                f"for {pad_to}. Raise pad_to, or lower the batch size."
            )
        rows.append(rows[0].new_zeros(pad_to - total, *rows[0].shape[1:]))
    return RaggedRows(torch.cat(rows), offsets, pad_to)
