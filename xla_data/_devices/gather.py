"""Gives every rank the values of all ranks."""

import json
import sys
from typing import Any

import numpy as np
import torch.distributed as dist

from xla_data._devices.backend import find_rank
from xla_data._errors import UsageError
from xla_data._running import jax_is_running


def gather(value: Any) -> list[Any]:
    """Each rank's JSON-safe `value`, in the order of the ranks. All of them must call it."""
    ranks, text = find_rank()[1], json.dumps(value).encode()
    if ranks == 1:
        return [value]
    if dist.is_available() and dist.is_initialized():
        texts = _through_store(text)
    elif jax_is_running() and sys.modules["jax"].process_count() > 1:
        texts = _through_jax(text)
    elif "torch_xla" in sys.modules and not sys.modules["torch_xla"].runtime.is_spmd():
        from torch_xla.core import xla_model

        texts = xla_model.rendezvous("xla_data.gather", text)
    else:
        raise UsageError(
            f"The {ranks} ranks have no process group through which to exchange their states. "
            "Call torch.distributed.init_process_group() first; under SPMD, with 'gloo' and "
            "init_method='xla://'."
        )
    return [json.loads(each) for each in texts]


def _through_store(text: bytes) -> list[bytes]:
    """The group's store works with any backend, and leaves the devices to the training."""
    store = dist.PrefixStore("xla_data/gather", dist.distributed_c10d._get_default_store())
    rank = dist.get_rank()
    call = store.add(f"calls/{rank}", 1)
    store.set(f"{call}/{rank}", text)  # type: ignore[arg-type]
    keys = [f"{call}/{other}" for other in range(dist.get_world_size())]
    try:
        texts = list(map(store.get, keys))
        store.set(f"{keys[rank]}/read", "")
        if rank == 0:  # The store goes away with it, so it waits until all have read.
            store.wait([f"{key}/read" for key in keys])
            for key in keys:
                store.delete_key(key)
                store.delete_key(f"{key}/read")
    except RuntimeError as error:
        raise UsageError(
            f"Rank {rank} did not get the states of the others: {error}. Call "
            "state_dict(all_ranks=True) on every rank, at the same step."
        ) from error
    return texts


def _through_jax(text: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    longest = int(process_allgather(np.int32(len(text))).max())
    return list(map(bytes, process_allgather(np.frombuffer(text.ljust(longest), np.uint8))))
