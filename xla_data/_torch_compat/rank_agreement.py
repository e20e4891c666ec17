"""Checks that all ranks read the same sequence from an iterable that `global_batch_size` shards.

Ranks compare digests in the store of `torch.distributed`. A collective would hang a job in which
one rank alone looks at a batch.
"""

import contextlib
import zlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from xla_data._errors import UsageError
from xla_data._sources.batching import Batching
from xla_data._torch_compat import hugging_face
from xla_data._torch_compat.checksums import Checksums

_COMPARED_BATCHES = (1, 16, 256, 4096, 65536)
_ARRIVAL = timedelta(seconds=10)
"""A rank that comes later than this makes the comparison on its own."""
_GRACE = timedelta(seconds=2)

_USE_BATCH_SIZE = "If it gives each rank its own samples, pass batch_size in its place."


def agreement_for(dataset: Any, batching: Batching) -> "RankAgreement | None":
    """Refuses a dataset that shards itself, or might while the ranks have no way to find out."""
    name, ranks = type(dataset).__name__, batching.world_size
    if ranks == 1:
        return None
    if hugging_face.is_split_by_node(dataset):
        raise UsageError(
            f"global_batch_size would shard {name} again after split_dataset_by_node, and most "
            "rows would be lost. Remove split_dataset_by_node, or keep it and pass batch_size."
        )
    if getattr(dataset, "same_on_all_ranks", False):
        return None
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() >= ranks:
        return RankAgreement(name, batching.rank, ranks)
    raise UsageError(
        f"With global_batch_size, each rank reads all of {name} and keeps a slice, which loses "
        "samples if it shards or shuffles itself by rank, and without a torch.distributed process "
        "group the ranks cannot check that. If it gives all ranks the same sequence, set "
        f"dataset.same_on_all_ranks = True, or call init_process_group(). {_USE_BATCH_SIZE}"
    )


class RankAgreement:
    """For one epoch."""

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._name, self._rank, self._world_size = name, rank, world_size
        self._compared: set[tuple[int, int]] = set()

    def compare(self, epoch: int, worker: int, batch: int, checksums: Checksums) -> None:
        """Raises if another rank came to the same batch and had read other samples."""
        if batch not in _COMPARED_BATCHES or (worker, batch) in self._compared:
            return
        self._compared.add((worker, batch))
        place = f"epoch {epoch}, worker {worker}, batch {batch}"
        if self._differs(place, zlib.crc32(str([list(each) for each in checksums]).encode())):
            raise UsageError(
                f"Rank {self._rank} read other samples from {self._name} than another rank did "
                f"({place}), so slicing them by global_batch_size would lose some and repeat "
                f"others. Give all ranks the same files, seed and num_workers. {_USE_BATCH_SIZE} "
                "If only its augmentations differ, set dataset.same_on_all_ranks = True."
            )

    def _differs(self, place: str, digest: int) -> bool:
        prefix, ranks = f"xla_data/{self._name}/{place}", range(self._world_size)
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        agreeing = [f"digest/{digest}/{other}" for other in ranks]
        arrived = False
        # Waits end in this error, and so does the store when its host has finished.
        with contextlib.suppress(RuntimeError):
            store.set(agreeing[self._rank], "")
            # Several loaders may come to one place, as those for training and evaluation do.
            visit = store.add(f"visits/{dist.get_rank()}", 1)
            store.set(f"visit/{visit}/{self._rank}", "")
            if store.check(agreeing):
                return False
            store.wait([f"visit/{visit}/{other}" for other in ranks], _ARRIVAL)
            arrived = True
            store.wait(agreeing, _GRACE)
            return False
        return arrived
