"""Many stored record files as one source with random access."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from xla_data._errors import XlaDataError
from xla_data._formats.tfrecord.copies import Copies
from xla_data._formats.tfrecord.failures import DAMAGE, explain
from xla_data._formats.tfrecord.index.format import Offsets
from xla_data._formats.tfrecord.index.index_set import IndexSet
from xla_data._formats.tfrecord.index.sidecars import find_sidecars
from xla_data._formats.tfrecord.index.store import IndexStore
from xla_data._formats.tfrecord.shards.access import Access
from xla_data._formats.tfrecord.shards.agreement import compare_with_other_ranks
from xla_data._formats.tfrecord.shards.lookahead import Filler, Follower, Pace
from xla_data._formats.tfrecord.shards.rent import Rent
from xla_data._formats.tfrecord.shards.room import Room
from xla_data._formats.tfrecord.shards.slots import SlicedSlots, Slots
from xla_data._native import _core
from xla_data._ops.dataset import Lookahead, Upcoming
from xla_data._order import lanes
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile, basename
from xla_data._storage.store import Storage
from xla_data._timing import count, stage

_Result = TypeVar("_Result")

_PARSING = frozenset({"schema", "malformed", "too_deep"})
_CHECKSUMS = frozenset({"length_crc", "payload_crc", "misplaced"})


class ShardSet:
    """Plain local files are read in place; others through copies in the cache, or by ranges.

    `counts` spares the scan, and is checked as each file is first read. `offsets` maps a slot (a
    place in `files`) to its offsets, for a caller that stores its own; it must pickle.
    With `skip_damage`, a stretch of damage is indexed as one record instead of being refused.
    """

    def __init__(
        self,
        storage: Storage,
        files: Sequence[StoredFile],
        cache: FileCache | None = None,
        *,
        index_dir: PathLike | None = None,
        counts: Sequence[int] | None = None,
        offsets: Callable[[int], Offsets] | None = None,
        skip_damage: bool = False,
    ) -> None:
        self.files = list(files)
        self._copies = Copies(storage, cache, salvage=skip_damage)
        store = IndexStore(storage, index_dir)
        self._indexes = IndexSet(self.files, self._copies, store, counts, offsets)
        self.counts = self._indexes.counts
        self._firsts = np.concatenate([[0], np.cumsum(self.counts)])
        self._length = int(self._firsts[-1])

        # The order rests on these, so they are fixed here, where every host has the same facts.
        summaries = [self._indexes.summary(slot) for slot in range(len(self.files))]
        copied = [
            each.data_bytes if each.compressed or not file.is_local else 0
            for file, each in zip(self.files, summaries, strict=True)
        ]
        compressed, limit = any(each.compressed for each in summaries), self._copies.cache._limit
        self._room = Room(self.counts, np.array(copied, np.int64), limit, compressed)
        self._record_bytes = sum(each.data_bytes for each in summaries) / max(self._length, 1)
        self._slices = self._room.slices_wanted() if counts is None and not compressed else 1
        if self._slices > 1 and not self._can_slice(store):
            self._slices = 1
        self._planned: tuple[int, int, int] | None = None
        """The global batch, lanes (0 in file order) and window in slots of the latest order."""
        self._open()

    def _can_slice(self, store: IndexStore) -> bool:
        """Whether every host knows where each record lies, without downloading its file."""
        for slot, file in enumerate(self.files):
            if file.is_local or self._indexes.summary(slot).damaged:
                return False
        # Where text indexes spare the scan, a file's true offsets come only with all its bytes.
        return not any(find_sidecars(self._copies.storage, self.files, store.published()))

    def _open(self) -> None:
        room, slices = self._room, self._slices
        self._slots = (
            SlicedSlots(self._indexes, self._copies, slices)
            if slices > 1
            else Slots(self._indexes, self._copies)
        )
        self._sizes: list[int] = room.sizes(slices).tolist()
        self._capacity = room.capacity(slices)
        rent = Rent(self._sizes, self._capacity, room.fits, sliced=slices > 1)
        self._access = Access(self._slots, rent)
        self._select = self._access.files.records

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(["_slots", "_access", "_select"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._open()

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Indices, consume: Callable[[_core.Selection], _Result]) -> _Result:
        """`consume` of a selection of these records. It may be called more than once."""
        try:
            return self.read_unexplained(indices, consume)
        except _core.RecordError as error:
            raise self.explain(error, indices) from None

    def read_unexplained(
        self, indices: Indices, consume: Callable[[_core.Selection], _Result]
    ) -> _Result:
        """As `read`, but a bad record raises `_core.RecordError`, which gives its row."""
        with stage("read"):
            try:
                result = consume(self._select(indices))
            except _core.RecordError as error:
                if not self._may_mend(error, indices):
                    raise
                result = self._read_slowly(indices, consume)
        # By the mean size, which is exact over an epoch: true sizes would cost a pass in Python.
        count("bytes_read", round(len(indices) * self._record_bytes))
        return result

    def _read_slowly(
        self, indices: Indices, consume: Callable[[_core.Selection], _Result]
    ) -> _Result:
        if self._access.attach(indices):
            try:
                return consume(self._select(indices))
            except _core.RecordError as error:
                if not self._may_mend(error, indices):
                    raise
        # Each turn that fails has discarded a damaged copy, or used a record's second chance:
        # bytes that came by a range, or from a copy that has since gone, may be sound next time.
        doubted: set[int] = set()
        for _ in range(2 * len(indices)):
            try:
                return consume(self._access.gather(indices))
            except _core.RecordError as error:
                if not self._may_mend(error, indices):
                    row, code, _ = error.args
                    in_place = self._access.slot_of(int(indices[row])) in self._slots.in_place
                    if code not in _CHECKSUMS or in_place or row in doubted:
                        raise
                    doubted.add(row)
        return consume(self._access.gather(indices))

    def _may_mend(self, error: _core.RecordError, indices: Indices) -> bool:
        """Whether the failure lies with a missing or spoilt copy, which is then let go."""
        row, code, _ = error.args
        slot = self._access.slot_of(int(indices[row]))
        if code == "detached":
            return True
        if code in _PARSING or slot in self._slots.in_place:
            return False
        if code in _CHECKSUMS and not self._access.copy_was_damaged(slot):
            return False
        self._access.detach(slot)
        return True

    def locate(self, index: int) -> tuple[int, int]:
        """The slot, and the record's number in that file."""
        slot = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return slot, index - int(self._firsts[slot])

    def origin(self, index: int) -> str:
        slot, record = self.locate(index)
        return f"{self.files[slot].url}, record {record}"

    def explain(self, error: _core.RecordError, indices: Indices) -> XlaDataError:
        slot, record, offset, code, detail = self._diagnose(error, indices)
        return explain(code, detail, self.files[slot].url, record, offset)

    def is_damage(self, error: _core.RecordError, indices: Indices) -> bool:
        """Whether the record fails alike for every reader, unlike in a file that has changed."""
        slot, _, _, code, _ = self._diagnose(error, indices)
        return code in DAMAGE and not self._has_changed(slot)

    def _diagnose(
        self, error: _core.RecordError, indices: Indices
    ) -> tuple[int, int, int, str, str]:
        row, code, detail = error.args
        slot, record = self.locate(int(indices[row]))
        index = self._indexes.exact(slot)
        start, stop = index.offsets[record : record + 2].tolist()
        if index.damaged and code == "misplaced":
            code = "truncated" if stop == index.offsets[-1] else "length_crc"
        elif code in _CHECKSUMS and self._has_changed(slot):
            code, detail = "changed", "it was written again"
        return slot, record, start, code, detail

    def _has_changed(self, slot: int) -> bool:
        file = self.files[slot]
        return slot in self._indexes.in_place and self._copies.storage.find(file.url) != file

    def order(self, request: OrderRequest) -> Order | None:
        """The lanes shuffle where the data outgrows the cache, or where a saved state used it."""
        order = self._choose_order(request)
        if request.shuffle and request.saved is None and self._length:
            subject = _digest([self.identity(), request.seed, request.batch_size])[:16]
            choice = "a full shuffle" if order is None else f"the shuffle {order.settings()}"
            compare_with_other_ranks(subject, choice, self.files[0].url)
        return order

    def _choose_order(self, request: OrderRequest) -> Order | None:
        self._planned = None if request.shuffle else (request.batch_size, 0, 2)
        if not request.shuffle or not self._length:
            return None
        saved = request.saved
        if saved is not None and saved.get("kind") != lanes.KIND:
            return None
        if saved is not None and request.batch_size % saved["lanes"] == 0:
            slices = saved.get("slices", 1)
            lane_count, window = saved["lanes"], saved["window"]
        elif self._room.fits:
            return None
        else:
            slices = 1 if request.whole_shards else self._slices
            lane_count, window = self._room.lanes(request.batch_size, slices, self._slices > 1)
        self._planned = request.batch_size, lane_count, -(-window * self._slices // slices)
        return lanes.LaneOrder(self.counts, request, lane_count, window, slices)

    def lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        if self._room.fits:
            attached = self._access.attached
            slots = [slot for slot, size in enumerate(self._sizes) if size and slot not in attached]
            return Filler(self._access, upcoming, slots) if slots else None
        # Under an order that is not ours, downloading ahead would only churn the cache.
        if self._planned is None or not self._capacity or (first := upcoming(0)) is None:
            return None
        pace = self._pace(max(len(first), 1), *self._planned)
        return Follower(self._access, upcoming, self._slots, self._sizes, pace)

    def _pace(self, batch: int, global_batch: int, lane_count: int, window: int) -> Pace:
        # In file order all ranks use the same shards, and none needs a share of its own.
        share = min(batch / global_batch, 1) if lane_count else 1
        own_lanes = max(math.ceil(lane_count * share), 1)
        span = math.ceil(16 * window * lane_count / global_batch) if window > 1 else 1
        batches_per_shard = self._length / len(self._sizes) / (global_batch * share)
        turn = batches_per_shard * own_lanes  # in which a lane moves on by a shard
        spare = self._capacity / max(lane_count, 1) - window
        stride = int(turn / 8)
        if stride <= span:
            stride = span = 1
        return Pace(
            stride=stride,
            span=max(span, 1),
            lead=int(turn * max(spare - 0.5, 0.25)),
            epoch=math.ceil(self._length / global_batch),
            shards=own_lanes * (window + 1),
            budget=self._room.limit * share,
            tight=self._capacity < max(lane_count, 1) * (window + 1),
        )

    def identity(self) -> dict[str, Any]:
        """Leaves out folders and versions, which differ between copies of the same data."""
        names = [(basename(file.url), file.size) for file in self.files]
        digest = _digest([names, self.counts.tolist()])[:16]
        return {"files": len(self.files), "records": self._length, "names_and_sizes": digest}

    def fingerprint(self) -> str:
        return _digest([(file.url, file.size, file.version) for file in self.files])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
