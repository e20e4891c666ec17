"""Checks the indices that come from users and samplers, and joins those of several batches."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from xla_data._errors import OutOfRangeError
from xla_data._order.order import Indices


def checked_indices(indices: Sequence[int] | Indices, length: int) -> Indices:
    """Indices from a user or a sampler as an array, with negative ones counted from the end."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"dataset indices must be integers, not {indices!r:.80}")
    outside = (array < -length) | (array >= length)
    if outside.any():
        raise OutOfRangeError(f"index {array[outside][0]} is out of range for {length} samples")
    array = array.astype(np.int64)
    array[array < 0] += length
    return array


def end_to_end(batches: Sequence[Indices]) -> Indices:
    if len(batches) == 1:
        return batches[0]
    # `np.concatenate` would release the GIL for each, and may wait 5 ms to get it back.
    return np.frombuffer(bytearray().join([batch.tobytes() for batch in batches]), np.int64)


def map_batches(fn: Callable[[Indices], Indices], batches: Sequence[Indices]) -> list[Indices]:
    """`fn` of each batch, from one call."""
    mapped = fn(end_to_end(batches))
    return [
        mapped[start:stop] for start, stop in pairwise(accumulate(map(len, batches), initial=0))
    ]
