"""Works out from a loader's arguments how samples are cut into batches and shared among ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from xla_data._arguments import EXECUTORS, one_of, whole_number
from xla_data._devices.backend import find_rank, find_share, spans_jax_hosts, split_device
from xla_data._errors import UsageError
from xla_data._order.plan import LastBatch
from xla_data._order.share import WHOLE, Share


@dataclass(frozen=True)
class Batching:
    """How samples are cut into batches and shared among ranks."""

    size: int | None
    """Of this rank's batches. None where there are none, or a batch sampler makes them."""
    shuffle: bool = False
    drop_last: bool = False
    pad_last: bool = False
    sharded: bool = False
    share: Share = WHOLE
    last_batch: LastBatch | None = None
    """Set by the adapter for a training framework."""

    @property
    def rank(self) -> int:
        """The same for processes that load the same rows, as tensor-parallel peers do."""
        return self.share.parts[0]

    @property
    def world_size(self) -> int:
        return self.share.count

    @property
    def global_size(self) -> int:
        return (self.size or 1) // len(self.share.parts) * self.share.count

    def steps(self, samples: int) -> int:
        whole, rest = divmod(samples, self.global_size)
        return whole + (rest > 0 and not self.drop_last)

    def settings(self) -> dict[str, Any]:
        return {
            "global_batch_size": self.size and self.global_size,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "pad_last": self.pad_last,
        }

    def empty_error(self, dataset: Any, length: int | None) -> UsageError:
        name = type(getattr(dataset, "_wrapped", dataset)).__name__
        if not self.drop_last or length == 0:
            return UsageError(f"{name} gave no samples, so a pass has no batch. Check its data.")
        return UsageError(
            f"{name} gave {'too few' if length is None else length} samples, which do not fill one "
            f"batch of {self.global_size}, and drop_last=True leaves them out. Lower the batch "
            "size, or pass pad_last=True in its place."
        )

    def short_batch_error(self, rows: int) -> UsageError:
        return UsageError(
            f"The last global batch would have {rows} of {self.global_size} samples, which "
            f"{self.world_size} ranks cannot share equally. Pass drop_last=True to leave them "
            "out, or pad_last=True to get (batch, mask) with every sample once."
        )


def check_arguments(given: Mapping[str, Any]) -> None:
    """Refuses arguments of a loader that conflict on any number of ranks."""
    one_of("executor", given["executor"], EXECUTORS)
    whole_number("batches_per_execution", given["batches_per_execution"], 1)
    if given["steps"] is not None:
        whole_number("steps", given["steps"], 1)
    split_device(given["device"], given["input_sharding"])
    sharded = given["global_batch_size"] is not None
    has_batch_sampler = given["batch_sampler"] is not None
    if given["pad_last"] and given["drop_last"]:
        raise UsageError("pad_last keeps the last samples and drop_last drops them. Pass only one.")
    if given["pad_last"] and (has_batch_sampler or (given["batch_size"] is None and not sharded)):
        raise UsageError(
            "pad_last needs to know the size to pad to. Pass batch_size or global_batch_size, "
            "and no batch_sampler."
        )
    if not sharded and (given["rank"] is not None or given["world_size"] is not None):
        raise UsageError(
            "rank and world_size do nothing by themselves, since the loader shards only when "
            "global_batch_size is given. Pass that too, or leave them out."
        )
    if sharded and (given["sampler"] is not None or has_batch_sampler):
        raise UsageError(
            "global_batch_size makes the loader choose and shard the samples, and so does a "
            "sampler. Remove the sampler and pass shuffle, or keep it and pass batch_size."
        )
    if sharded:
        whole_number("global_batch_size", given["global_batch_size"], 1)
    may_shard = given["sampler"] is not None or isinstance(given["dataset"], IterableDataset)
    if not (sharded or may_shard or has_batch_sampler) and spans_jax_hosts(
        given["device"], given["input_sharding"]
    ):
        raise UsageError(
            "The sharding spans several hosts, and each would fill its devices with the same "
            "samples. Pass global_batch_size in place of batch_size. If each host has a dataset "
            "of its own, pass a sampler."
        )


def find_batching(
    given: Mapping[str, Any], *, starting: bool, outer: Share | None = None
) -> Batching:
    """The batching for this thread's rank, as the job stands now.

    Unless a pass is `starting`, the job may be yet to launch. So this neither starts the device's
    runtime nor refuses what other ranks would make right. `outer` is what a loader around
    this one needs for its devices.
    """
    # These go into the state, and NumPy's bool is not JSON.
    flags = [bool(given[name]) for name in ("shuffle", "drop_last", "pad_last")]
    shuffle, drop_last, pad_last = flags
    batch_size, rank, world_size = given["batch_size"], given["rank"], given["world_size"]
    if given["global_batch_size"] is None:
        size = batch_size if given["batch_sampler"] is None else None
        return Batching(size, shuffle, drop_last, pad_last)
    total = int(given["global_batch_size"])
    share = None
    if rank is None and world_size is None:
        share = outer or find_share(given["device"], given["input_sharding"])
    if share is None:
        if rank is None or world_size is None:
            found = find_rank(given["device"] if starting else None)
            if found == (0, 1) and not starting:
                return Batching(total, shuffle, drop_last, pad_last, sharded=True)
            rank, world_size = _complete(rank, world_size, *found)
        share = Share((whole_number("rank", rank, 0),), whole_number("world_size", world_size, 1))
        if rank >= world_size:
            raise UsageError(f"rank={rank} is outside world_size={world_size}. Count ranks from 0.")
    size, world_size = share.size(total), share.count
    if total % world_size:
        raise UsageError(
            f"global_batch_size={total} cannot be shared equally among world_size={world_size} "
            f"ranks. Pass a multiple of {world_size}."
        )
    if batch_size not in (1, None, size):
        raise UsageError(
            f"batch_size={batch_size} contradicts global_batch_size={total}, which gives each of "
            f"{world_size} ranks {size} samples. Pass only one of them."
        )
    return Batching(size, shuffle, drop_last, pad_last, True, share, given.get("last_batch"))


def _complete(
    rank: int | None, world_size: int | None, found_rank: int, found_size: int
) -> tuple[int, int]:
    if rank is None and world_size not in (None, 1, found_size):
        raise UsageError(
            f"world_size is {world_size}, but this job has {found_size} ranks, so the rank "
            "cannot be found. Pass rank too."
        )
    if rank is None:
        rank = 0 if world_size == 1 else found_rank
    return rank, found_size if world_size is None else world_size
