"""Checks the indices that come from users and samplers."""

from collections.abc import Sequence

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
