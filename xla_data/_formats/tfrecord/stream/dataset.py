"""`TFRecordStream`: its arguments, and how they combine with a loader's."""

import hashlib
import operator
import posixpath
import warnings
from collections.abc import Generator
from dataclasses import replace
from typing import Any, Literal

import torch.utils.data

from xla_data._arguments import one_of, whole_number
from xla_data._errors import UsageError, XlaDataWarning
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.stream.lanes import Source
from xla_data._formats.tfrecord.stream.passes import Pass
from xla_data._ops.dataset import Group, Stream, StreamRequest
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage

_SHUFFLED_INTERLEAVE = 8
_PARSED_AT_ONCE = 32
"""Under plain iteration, where nobody has named a batch size."""


class TFRecordStream(Stream):
    """TFRecord files read from front to back. It starts at once, and needs no index and no disk.

    Args:
        paths, features, storage_options: As for `TFRecordDataset`.
        shuffle: Shuffles the files, and their records within a buffer. `xla_data.DataLoader`'s
            own `shuffle=True` does the same.
        seed: Of the shuffle. By default the loader's, or else 0.
        shuffle_buffer: Records shuffled together. By default 32,768 or 128 MiB, whichever is less.
        interleave: Files that are read at once. By default 8 when shuffling, and else 1.
        split: How ranks share the data. With "files" each reads its own, and their numbers of
            steps may differ. With "records" each reads everything and keeps its slice of every
            global batch, so that they take equal steps.
        steps_per_epoch: Makes every rank take this many steps. One that runs out starts its share
            again, or under `pad_last` gives masked batches.
        rank, world_size: For use without `xla_data.DataLoader`, which supplies its own.
        on_damage: "skip" leaves damaged records out, with a warning and a count.
    """

    def __init__(
        self,
        paths: Paths,
        features: Features | None = None,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        shuffle_buffer: int | None = None,
        interleave: int | None = None,
        split: Literal["files", "records"] | None = None,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_damage: Literal["raise", "skip"] = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        one_of("split", split, (None, "files", "records"))
        one_of("on_damage", on_damage, ("raise", "skip"))
        if (rank is None) != (world_size is None):
            raise UsageError("Give a stream both rank and world_size, or neither.")
        self._rank = _integer("rank", rank, 0) or 0
        self._world_size = _integer("world_size", world_size, 1) or 1
        if self._rank >= self._world_size:
            raise UsageError(f"rank={rank} must be below world_size={world_size}.")
        self._shuffle, self._seed = bool(shuffle), _integer("seed", seed, 0)
        self._shuffle_buffer = _integer("shuffle_buffer", shuffle_buffer, 1)
        self._interleave = _integer("interleave", interleave, 1)
        self._split, self._steps = split, _integer("steps_per_epoch", steps_per_epoch, 1)
        self._epoch = 0
        self._parser = Parser(features)
        storage = Storage(storage_options)
        self._source = Source(storage, storage.resolve(paths), on_damage == "skip")

    def __repr__(self) -> str:
        files = self._source.files
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        return f"TFRecordStream({files[0].url!r}{more})"

    def _iterated_groups(self) -> Generator[Group, None, None]:
        plan = self._pass(self._seed or 0, self._epoch, _PARSED_AT_ONCE, self._shuffle)
        if self._world_size > 1 and (self._steps is not None or self._split == "records"):
            warnings.warn(
                "steps_per_epoch and split='records' need xla_data.DataLoader. Without it, ranks "
                "may take unequal numbers of steps.",
                XlaDataWarning,
                stacklevel=2,
            )
        if (worker := torch.utils.data.get_worker_info()) is not None:
            plan = replace(plan, worker=worker.id, workers=worker.num_workers)
        return plan.groups()

    def set_epoch(self, epoch: int) -> None:
        """Renews the shuffle of plain iteration. `xla_data.DataLoader` needs no such call."""
        self._epoch = operator.index(epoch)

    def _pass(self, seed: int, epoch: int, batch_size: int, shuffle: bool) -> Pass:
        return Pass(
            self._source,
            self._parser,
            seed=seed,
            epoch=epoch,
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_buffer=self._shuffle_buffer,
            interleave=self._interleave or (_SHUFFLED_INTERLEAVE if shuffle else 1),
            rank=self._rank,
            world_size=self._world_size,
        )

    def _groups(self, request: StreamRequest) -> Generator[Group, None, None]:
        own, asked = (self._rank, self._world_size), (request.rank, request.world_size)
        seed = request.rng_key.seed if self._seed is None else self._seed
        if request.world_size == 1 and self._world_size > 1:
            # An unsharded loader may draw a seed of its own on each rank, and they must agree.
            asked, seed = own, self._seed or 0
        elif self._world_size > 1 and own != asked:
            raise UsageError(
                f"The stream is rank {own[0]} of {own[1]}, but its loader is rank {asked[0]} of "
                f"{asked[1]}. Leave rank and world_size to the loader."
            )
        if asked[1] > 1:
            self._check_equal_steps(request)
        shuffle = self._shuffle or request.shuffle
        plan = replace(
            self._pass(seed, request.rng_key.epoch, request.batch_size, shuffle),
            rank=asked[0],
            world_size=asked[1],
            split=self._split or "files",
            steps=self._steps,
            drop_last=request.drop_last,
            pad_last=request.pad_last,
        )
        yield from plan.groups(request.state)

    def _check_equal_steps(self, request: StreamRequest) -> None:
        if self._steps is not None:
            return
        if self._split == "records" and not (request.drop_last or request.pad_last):
            raise UsageError(
                "A stream's last batch may be short, and then some ranks would miss a step. "
                "Give the loader drop_last=True or pad_last=True."
            )
        if self._split is None:
            warnings.warn(
                "Each rank of this stream reads its own files, so ranks may take unequal numbers "
                "of steps, which hangs collectives. Give the stream steps_per_epoch or "
                "split='records'; or split='files' if that is fine.",
                XlaDataWarning,
                stacklevel=2,
            )

    def _identity(self) -> dict[str, Any]:
        files = self._source.files
        listing = repr([(posixpath.basename(file.url), file.size) for file in files])
        return {
            "kind": "TFRecordStream",
            "files": len(files),
            "bytes": sum(file.size for file in files),
            "listing": hashlib.sha256(listing.encode()).hexdigest()[:16],
        }


def _integer(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)
