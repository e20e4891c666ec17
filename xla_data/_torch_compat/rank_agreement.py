"""Checks that all ranks read the same sequence from an iterable that `global_batch_size` shards.

Ranks compare digests in the store of `torch.distributed`, or without one in a folder of their
host. A collective would hang a job in which one rank alone looks at a batch.
"""

import contextlib
import hashlib
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from xla_data._devices.backend import find_rank
from xla_data._errors import UsageError
from xla_data._sources.batching import Batching
from xla_data._storage.file_cache import cache_root
from xla_data._torch_compat import hugging_face
from xla_data._torch_compat.checksums import Checksums

_COMPARED_BATCHES = (1, 16, 256, 4096, 65536)
_ARRIVAL = timedelta(seconds=15)
"""How long a rank waits for others to come to the same batch."""
_GRACE = timedelta(seconds=2)
_POLL_SECONDS = 0.02
_KEPT_SECONDS = 3600

_USE_BATCH_SIZE = "If it gives each rank its own samples, pass batch_size in its place."


class RankAgreement:
    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset, self._name = dataset, type(dataset).__name__
        self._rank, self._world_size = batching.rank, batching.world_size
        self._batch_size = batching.global_size
        self._compared: set[tuple[int, int]] = set()
        # Rank 0 does not wait, so that one process can run the ranks one after another.
        self._confirmed = self._rank == 0

    def begin_pass(self) -> None:
        self._compared = set()
        if self._world_size > 1 and hugging_face.is_split_by_node(self._dataset):
            raise UsageError(
                f"global_batch_size would shard {self._name} again after split_dataset_by_node, "
                "and most rows would be lost. Remove split_dataset_by_node, or keep it and pass "
                "batch_size."
            )

    def compare(self, epoch: int, worker: int, batch: int, checksums: Checksums) -> None:
        """Raises unless the other ranks had read the same samples when they came to this batch."""
        if self._world_size == 1 or getattr(self._dataset, "same_on_all_ranks", False):
            return
        has_group = dist.is_available() and dist.is_initialized()
        in_group = has_group and dist.get_world_size() >= self._world_size
        is_due = batch in _COMPARED_BATCHES if in_group else not self._compared
        if not is_due or (worker, batch) in self._compared:
            return
        self._compared.add((worker, batch))
        place = f"epoch {epoch}, worker {worker}, batch {batch}"
        digest = _digest([self._name, self._world_size, place, *map(list, checksums)])
        if in_group and self._differs_in_group(place, digest):
            raise UsageError(
                f"Rank {self._rank} read other samples from {self._name} than another rank did "
                f"({place}), so slicing them by global_batch_size would lose some and repeat "
                f"others. Give all ranks the same files, seed and num_workers. {_USE_BATCH_SIZE} "
                "If only its augmentations differ, set dataset.same_on_all_ranks = True."
            )
        if not in_group and not self._confirmed_on_host(place, digest):
            raise UsageError(
                f"With global_batch_size, each rank reads all of {self._name} and keeps a slice, "
                "which loses samples if it shards or shuffles itself by rank, and no other rank on "
                f"this host has read the same samples as rank {self._rank}. {_USE_BATCH_SIZE} If "
                "it gives all ranks the same sequence, set dataset.same_on_all_ranks = True, or "
                "call torch.distributed.init_process_group() so that hosts can compare."
            )

    def _differs_in_group(self, place: str, digest: str) -> bool:
        """A rank that comes too late for the others makes the comparison on its own."""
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

    def _confirmed_on_host(self, place: str, digest: str) -> bool:
        """Leaves an empty file named for the digest, and waits for that of another rank.

        A process outside any job may read one share by itself, unless another rank contradicts it.
        """
        folder = cache_root() / "ranks"
        topic = _digest([self._name, self._world_size, self._batch_size, place])
        own = folder / f"{topic}-{digest}-{self._rank}"
        for file in folder.glob("*"):
            with contextlib.suppress(OSError):
                if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    file.unlink()
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            own.touch()
        deadline = time.monotonic() + _ARRIVAL.total_seconds()
        while not self._confirmed and {*folder.glob(f"{topic}-{digest}-*")} <= {own}:
            if time.monotonic() > deadline:
                ranks = {file.name.rpartition("-")[2] for file in folder.glob(f"{topic}-*")}
                if find_rank()[1] > 1 or ranks - {str(self._rank)}:
                    return False
                break
            time.sleep(_POLL_SECONDS)
        self._confirmed = True
        return True


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
