"""Grain with its own device prefetch, `grain.experimental.device_put`."""

from functools import partial

import grain
import jax

from benchmarks.readers import grain_peer


def readers(workload):
    to_device = partial(grain.experimental.device_put, device=jax.devices()[0])
    found = grain_peer.readers(workload, to_device)["Grain"]
    # Reading record by record is the slower of its two ways.
    return {"Grain": {name: batches for name, batches in found.items() if name.endswith("batch")}}
