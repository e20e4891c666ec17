"""xla_data at its default settings, delivering JAX arrays."""

import itertools
from functools import partial

import jax

import xla_data as xd
from benchmarks.readers.ours import dataset_of


def _epochs(dataset, batch_size):
    device = jax.devices()[0]
    with xd.DataLoader(dataset, batch_size, shuffle=True, seed=0, device=device) as loader:
        yield from itertools.chain.from_iterable(itertools.repeat(loader))


def readers(workload):
    return {"xla_data": {"defaults": partial(_epochs, dataset_of(workload), workload.batch_size)}}
