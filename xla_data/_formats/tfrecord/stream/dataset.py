"""`TFRecordStream`: its arguments, and how they combine with a loader's."""

import functools
import hashlib
import posixpath
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch.distributed as dist
import torch.utils.data

from xla_data._arguments import one_of, whole_number
from xla_data._errors import UsageError, XlaDataWarning
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.indexes import check_for_cut_shards
from xla_data._formats.tfrecord.inference import feature_names
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.stream.epoch import StreamEpoch
from xla_data._formats.tfrecord.stream.interleave import RecordFiles
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.groups import FileStream, Groups, StreamRequest
from xla_data._parallel import in_parallel
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage

_SHUFFLED_INTERLEAVE = 8
_PARSED_AT_ONCE = 32
"""Under plain iteration, where nobody has named a batch size."""
_NOTABLE_BYTES = 16 << 30
"""Reading this much more than the data in each epoch is worth a warning."""
_DIGESTED_FILES = 32
_DIGESTED_BYTES = 4096


class TFRecordStream(FileStream):
    """TFRecord files read from front to back. It starts at once, and needs no index and no disk.

    Args:
        paths, features, storage_options: As for `TFRecordDataset`.
        shuffle: Shuffles the files, and their records within a buffer. `xla_data.DataLoader`'s
            own `shuffle=True` does the same.
        seed: Of the shuffle. By default the loader's, or else 0.
        shuffle_buffer: Records shuffled together. By default 32,768 or 128 MiB, whichever is less.
        interleave: Files that are read at once. By default 8 when shuffling, and else 1.
        split: How ranks share the data. With "records" each reads everything and keeps its
            slice of every global batch, so that they take equal steps. With "files" each reads
            its own, and their numbers of steps may differ. By default "records", or "files"
            with `steps_per_epoch`.
        steps_per_epoch: Makes every rank take this many steps, and gives the loader a length. A
            rank that runs out starts its share again, or under `pad_last` gives masked batches.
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
        storage = Storage(storage_options)
        files = storage.resolve(paths)
        if on_damage == "raise":
            check_for_cut_shards(storage, files)
        self._parser = Parser(features, functools.partial(feature_names, storage, files))
        self._source = RecordFiles(storage, files, on_damage == "skip")
        self._digest: str | None = None

    def __repr__(self) -> str:
        files = self._source.files
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        return f"TFRecordStream({files[0].url!r}{more})"

    def _iterated_groups(self, rng_key: RngKey, variant: int) -> Groups:
        if self._world_size > 1 and (self._steps is not None or self._split == "records"):
            raise UsageError(
                "steps_per_epoch and split='records' keep ranks in step only under "
                "xla_data.DataLoader, which knows the batch size. Pass it this stream itself."
            )
        in_job = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if in_job and self._world_size > 1 and self._split is None:
            raise UsageError(
                "Each rank would read its own files and take its own number of steps, which hangs "
                "collectives. Pass this stream itself to xla_data.DataLoader with "
                "global_batch_size, or give it split='files' if ranks need not keep step."
            )
        epoch = replace(self._plan(rng_key, _PARSED_AT_ONCE, self._shuffle), variant=variant)
        if (worker := torch.utils.data.get_worker_info()) is not None:
            epoch = replace(epoch, worker=worker.id, workers=worker.num_workers)
        return epoch.groups()

    def _groups(self, request: StreamRequest) -> Groups:
        epoch = self._plan(request.rng_key, request.batch_size, self._shuffle or request.shuffle)
        own, asked = (self._rank, self._world_size), (request.rank, request.world_size)
        if request.world_size > 1:
            if self._world_size > 1 and own != asked:
                raise UsageError(
                    f"The stream is rank {own[0]} of {own[1]}, but its loader is rank {asked[0]} "
                    f"of {asked[1]}. Leave rank and world_size to the loader."
                )
            seed = request.rng_key.seed if self._seed is None else self._seed
            epoch = replace(epoch, rank=asked[0], world_size=asked[1], seed=seed)
        epoch = replace(
            epoch,
            split=self._chosen_split(request, epoch.world_size),
            scattered=request.scattered,
            steps=self._steps,
            drop_last=request.drop_last,
            pad_last=request.pad_last,
        )
        if request.scattered and epoch.split != "records":
            raise UsageError(
                "This host's devices hold scattered rows of each batch, which a stream that is "
                "split by files cannot give. Order the mesh's devices by host, or pass "
                "split='records'."
            )
        yield from epoch.groups(request.state)

    def _plan(self, rng_key: RngKey, batch_size: int, shuffle: bool) -> StreamEpoch:
        # Unsharded loaders may draw a seed on each rank, and ranks must agree on their shares.
        outer_seed = rng_key.seed if self._world_size == 1 else 0
        return StreamEpoch(
            self._source,
            self._parser,
            seed=outer_seed if self._seed is None else self._seed,
            epoch=rng_key.epoch,
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_buffer=self._shuffle_buffer,
            interleave=self._interleave or (_SHUFFLED_INTERLEAVE if shuffle else 1),
            rank=self._rank,
            world_size=self._world_size,
        )

    def _chosen_split(self, request: StreamRequest, world_size: int) -> str:
        if world_size == 1 or self._steps is not None or self._split == "files":
            return self._split or "files"
        if self._split is None and request.state and request.state["settings"]["world_size"] > 1:
            return "files"  # An epoch that began so can only end so.
        if not (request.drop_last or request.pad_last):
            raise UsageError(
                "A stream's last batch may be short, and then some ranks would miss a step. "
                "Give the loader drop_last=True or pad_last=True, or the stream steps_per_epoch."
            )
        size = sum(file.size for file in self._source.files)
        if self._split is None and size * (world_size - 1) > _NOTABLE_BYTES:
            warnings.warn(
                f"To take equal steps, each of {world_size} ranks reads all {size / 2**30:,.1f} "
                "GiB of this stream. Give it steps_per_epoch, and each reads only its share; or "
                "split='records' if this is fine.",
                XlaDataWarning,
                stacklevel=1,
            )
        return "records"

    def _content_digest(self) -> str | None:
        """Of both ends of evenly spread files, where a gzip file has a checksum of all of it."""
        storage, files = self._source.storage, self._source.files
        if any(file.gzip_encoded for file in files):
            return None  # A server may inflate those, and then ignores ranges.
        if self._digest is None:
            ranges = [
                (file, start, start + _DIGESTED_BYTES)
                for file in files[:: -(-len(files) // _DIGESTED_FILES)]
                for start in sorted({0, max(file.size - _DIGESTED_BYTES, 0)})
            ]
            pieces = in_parallel(
                lambda where: storage.read_confirmed(*where), ranges, _DIGESTED_FILES
            )
            self._digest = hashlib.sha256(b"".join(pieces)).hexdigest()[:16]
        return self._digest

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
