"""Runs of given sizes, laid end to end."""

import numpy as np
from numpy.typing import NDArray

from xla_data._order.order import Indices


def edges_of(sizes: NDArray[np.integer]) -> Indices:
    """Where each run starts, and then where the last one ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=edges[1:])
    return edges


def even_parts(total: int, count: int) -> Indices:
    """The sizes of `count` runs that make up `total`, within one of each other."""
    return np.diff(total * np.arange(count + 1) // count)


def run_at(edges: Indices, places: Indices) -> Indices:
    """The run that holds each place. Empty runs hold none."""
    return np.searchsorted(edges, places, side="right") - 1


def expand_ranges(firsts: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """Lists each `range(first, first + count)`: the run's number, and the value."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) + (firsts - edges_of(counts)[:-1])[run]
