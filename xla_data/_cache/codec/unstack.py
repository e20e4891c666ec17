"""Turns a batch that is a dict of tensors into payloads, with no Python for each sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from xla_data._cache.codec.layout import INDEX, TORCH_DTYPES, Layout
from xla_data._order.order import Indices

Run = tuple[Indices, list[Any]]
_RUN_BYTES = 1 << 20
"""Small enough for the allocator to reuse; a whole batch would fault in fresh pages each time."""


def unstacks(layout: Layout) -> bool:
    kind, _, *children = layout.root
    return kind == "dict" and all(child[0] == "tensor" for child in children)


def unstack(batch: Any, layout: Layout, indices: Indices) -> Iterator[Run] | None:
    """The bytes that `encode` would give for each row, or None if the rows have another layout."""
    _, keys, *children = layout.root
    if type(batch) is not dict or list(batch) != keys:
        return None
    rows = len(indices)
    parts = [indices.astype("<u8").view(np.uint8).reshape(rows, INDEX.size)]
    parts.append(np.broadcast_to(np.frombuffer(layout.head, np.uint8), (rows, len(layout.head))))
    for column, (_, (dtype, *shape)) in zip(batch.values(), children, strict=True):
        wanted = TORCH_DTYPES[dtype], (rows, *shape)
        if type(column) is not torch.Tensor or (column.dtype, column.shape) != wanted:
            return None
        if column.numel():
            flat = column.contiguous().as_strided([column.numel()], [1])
            parts.append(flat.view(torch.uint8).numpy().reshape(rows, -1))
    step = max(_RUN_BYTES // sum(part.shape[1] for part in parts), 1)
    runs = (slice(start, start + step) for start in range(0, rows, step))
    return ((indices[run], list(np.hstack([part[run] for part in parts]))) for run in runs)
