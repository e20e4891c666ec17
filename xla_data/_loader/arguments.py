"""Works out from a loader's arguments how samples are cut into batches and shared among ranks."""

from dataclasses import dataclass
from typing import Any

from xla_data._arguments import whole_number
from xla_data._devices.backend import Device, find_rank
from xla_data._errors import UsageError


@dataclass(frozen=True)
class Batching:
    """How samples are cut into batches and shared among ranks."""

    size: int | None
    """Of this rank's batches. None where there are none, or a batch sampler makes them."""
    shuffle: bool = False
    drop_last: bool = False
    pad_last: bool = False
    sharded: bool = False
    rank: int = 0
    world_size: int = 1

    @property
    def global_size(self) -> int:
        return (self.size or 1) * self.world_size

    def settings(self) -> dict[str, Any]:
        return {
            "global_batch_size": self.size and self.global_size,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "pad_last": self.pad_last,
        }

    def short_batch_error(self, rows: int) -> UsageError:
        return UsageError(
            f"The last global batch would have {rows} of {self.global_size} samples, which "
            f"{self.world_size} ranks cannot share equally. Pass drop_last=True to leave them "
            "out, or pad_last=True to get (batch, mask) with every sample once."
        )


def find_batching(
    *,
    batch_size: int | None,
    global_batch_size: int | None,
    shuffle: bool,
    drop_last: bool,
    pad_last: bool,
    rank: int | None,
    world_size: int | None,
    device: Device,
    has_sampler: bool,
    has_batch_sampler: bool,
) -> Batching:
    pad_last = bool(pad_last)  # It goes into the state, and NumPy's bool is not JSON.
    if pad_last and drop_last:
        raise UsageError("pad_last keeps the last samples and drop_last drops them. Pass only one.")
    if pad_last and (has_batch_sampler or (batch_size is None and global_batch_size is None)):
        raise UsageError(
            "pad_last needs to know the size to pad to. Pass batch_size or global_batch_size, "
            "and no batch_sampler."
        )
    if global_batch_size is None:
        if rank is not None or world_size is not None:
            raise UsageError(
                "rank and world_size do nothing by themselves, since the loader shards only when "
                "global_batch_size is given. Pass that too, or leave them out."
            )
        size = None if has_batch_sampler else batch_size
        return Batching(size, shuffle, drop_last, pad_last)
    if has_sampler or has_batch_sampler:
        raise UsageError(
            "global_batch_size makes the loader choose and shard the samples, and so does a "
            "sampler. Remove the sampler and pass shuffle, or keep it and pass batch_size."
        )
    total = whole_number("global_batch_size", global_batch_size, 1)
    rank, world_size = _place(rank, world_size, device)
    size, rest = divmod(total, world_size)
    if rest:
        raise UsageError(
            f"global_batch_size={total} cannot be shared equally among world_size={world_size} "
            f"ranks. Pass a multiple of {world_size}."
        )
    if batch_size not in (1, None, size):
        raise UsageError(
            f"batch_size={batch_size} contradicts global_batch_size={total}, which gives each of "
            f"{world_size} ranks {size} samples. Pass only one of them."
        )
    return Batching(size, shuffle, drop_last, pad_last, True, rank, world_size)


def _place(rank: int | None, world_size: int | None, device: Device) -> tuple[int, int]:
    if rank is None or world_size is None:
        found_rank, found_size = find_rank(device)
        if rank is None and world_size not in (None, 1, found_size):
            raise UsageError(
                f"world_size is {world_size}, but this job has {found_size} ranks, so the rank "
                "cannot be found. Pass rank too."
            )
        rank = (0 if world_size == 1 else found_rank) if rank is None else rank
        world_size = found_size if world_size is None else world_size
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise UsageError(f"rank={rank} is outside world_size={world_size}. Count ranks from 0.")
    return rank, world_size
