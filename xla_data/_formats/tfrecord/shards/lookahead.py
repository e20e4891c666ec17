"""Downloads shards ahead of a loader, and tells the cache when each is needed next."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xla_data._errors import XlaDataError
from xla_data._formats.tfrecord.index.build import Stopped
from xla_data._formats.tfrecord.shards.access import Access
from xla_data._formats.tfrecord.shards.slots import Slots
from xla_data._ops.dataset import Upcoming
from xla_data._storage.file_cache import CacheFullError
from xla_data._storage.forecast import Forecast

_DOWNLOADS_AT_ONCE = 4
_CLOSE_SECONDS = 2.0
_FEWEST_FAR_LOOKS, _MOST_FAR_LOOKS = 8, 64


class _Downloader:
    """Threads that cache the shards that `_next` names. They start at the first `reached`.

    A failure is left for the batch that needs the shard, which then raises it in order.
    """

    def __init__(self, access: Access, upcoming: Upcoming) -> None:
        self._access = access
        self._upcoming = upcoming
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def _start(self, *targets: Callable[[], None]) -> None:
        for target in (*targets, *[self._download] * _DOWNLOADS_AT_ONCE):
            self._threads.append(
                threading.Thread(target=target, name="xla-data-lookahead", daemon=True)
            )
            self._threads[-1].start()

    def _slots(self, batch: int, batches: int = 1) -> list[int]:
        slots: list[int] = []
        for number in range(batch, batch + batches):
            if (indices := self._upcoming(number)) is not None:
                slots += self._access.files.slots(indices[indices >= 0])
        return list(dict.fromkeys(slots))

    def _next(self) -> tuple[int, float] | None:
        """The next slot to cache and in how many batches it is due; None ends the thread."""
        raise NotImplementedError

    def _found_no_room(self, slot: int) -> None: ...

    def _download(self) -> None:
        while (job := self._next()) is not None:
            try:
                self._access.prefetch(*job, self._watch)
            except CacheFullError:
                self._found_no_room(job[0])
            except (XlaDataError, Stopped):
                pass

    def _watch(self, *_: object) -> None:
        if self._closed:
            raise Stopped

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # A stalled request must not hold up the caller; its thread ends with the next chunk.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


class Filler(_Downloader):
    """For data that fits in the cache: fetches each of `slots` once, the first batch's first."""

    def __init__(self, access: Access, upcoming: Upcoming, slots: Sequence[int]) -> None:
        super().__init__(access, upcoming)
        self._queue = deque(slots)

    def reached(self, batch: int, stop: int) -> None:
        if self._threads or self._closed:
            return
        first = self._slots(batch) or [0]
        rank = {slot: place for place, slot in enumerate(first)}
        # The rest follow on from there, which suits a resumed pass in file order.
        self._queue = deque(
            sorted(self._queue, key=lambda slot: (rank.get(slot, len(rank)), slot < first[0]))
        )
        self._start()

    def _next(self) -> tuple[int, float] | None:
        with self._changed:
            while self._queue and not self._closed:
                if (slot := self._queue.popleft()) not in self._access.attached:
                    return slot, 0
        return None

    def _found_no_room(self, slot: int) -> None:
        with self._changed:
            self._queue.clear()


@dataclass(frozen=True)
class Pace:
    """How one rank moves through the shards."""

    stride: int
    """Batches from one look at the plan to the next."""
    span: int
    """Batches in each look: enough to meet every shard that is in use."""
    lead: int
    """Batches that may be read ahead without needing more shards than the cache has room for."""
    epoch: int
    """Batches in an epoch."""
    shards: int
    """How many to have cached at a time, those in use included."""
    budget: float
    """This rank's share of the cache, in bytes, which other ranks may use too."""
    tight: bool
    """No shard can be fetched until another is done with, so that must be noticed at once."""


class Follower(_Downloader):
    """For data larger than the cache: keeps just the next shards there.

    It samples the plan at a stride, since evaluating all of it would cost as much as loading.
    """

    def __init__(
        self,
        access: Access,
        upcoming: Upcoming,
        cached: Slots,
        sizes: Sequence[int],
        pace: Pace,
    ) -> None:
        super().__init__(access, upcoming)
        self._cached, self._sizes, self._pace = cached, sizes, pace
        self.lead = pace.lead
        self._now = self._stop = 0
        self._wake_at = 0
        self._probed = 0
        self._uses: dict[int, deque[int]] = {}
        self._in_use_since: dict[int, int] = {}
        self._queue: dict[int, float] = {}
        self._started: set[int] = set()

    def reached(self, batch: int, stop: int) -> None:
        with self._changed:
            self._now, self._stop = batch, stop
            if not self._threads and not self._closed:
                self._start(self._follow)
            elif batch >= self._wake_at:
                self._changed.notify_all()

    def _follow(self) -> None:
        forecast, keys = Forecast(self._cached.cache), dict[int, str]()
        step = max(self._pace.stride // 8, 1) if self._pace.tight else self._pace.stride
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._now >= self._wake_at)
                    if self._closed:
                        return
                    now, stop = self._now, self._stop
                    self._wake_at = now + step
                due = self._look(now, stop)
                for slot in due.keys() - keys.keys():
                    keys[slot] = self._cached.key(slot)
                with suppress(XlaDataError):
                    forecast.update({keys[slot]: when for slot, when in due.items()})
                self._want(due, now, stop)
                self._look_further(now)
        finally:
            forecast.close()

    def _look(self, now: int, stop: int) -> dict[int, int]:
        """In how many batches each shard is next needed, as far as the plan has been sampled."""
        pace = self._pace
        for slot, uses in list(self._uses.items()):
            while uses and uses[0] < now:
                uses.popleft()
            if not uses:
                del self._uses[slot]
        self._probed = max(self._probed, now)
        while len(self._uses) <= pace.shards and self._probed < stop and not self._closed:
            self._probe()
        due = {slot: uses[0] - now for slot, uses in self._uses.items()}
        if pace.stride > 1:
            due |= dict.fromkeys(self._slots(now, min(pace.span, stop - now)), 0)
        return {slot: when for slot, when in due.items() if self._sizes[slot]}

    def _look_further(self, now: int) -> None:
        """What lies beyond the next downloads only guides eviction, so it is sampled bit by bit."""
        for looks in range(_MOST_FAR_LOOKS):
            # A forecast that has gone stale protects the wrong shards.
            behind = looks >= _FEWEST_FAR_LOOKS and self._now > now + self._pace.stride
            if behind or self._closed or self._probed >= now + self._pace.epoch:
                return
            self._probe()

    def _probe(self) -> None:
        for slot in self._slots(self._probed, self._pace.span):
            self._uses.setdefault(slot, deque()).append(self._probed)
        self._probed += self._pace.stride

    def _want(self, due: dict[int, int], now: int, stop: int) -> None:
        self._in_use_since = {
            slot: self._in_use_since.get(slot, now) for slot, when in due.items() if when == 0
        }
        wanted: dict[int, float] = {}
        booked = 0
        for slot in sorted(due, key=due.__getitem__):
            booked += self._sizes[slot]
            full = len(wanted) >= self._pace.shards or booked > self._pace.budget
            # The next epoch may never be run.
            if (due[slot] and full) or now + due[slot] >= stop:
                break
            wanted[slot] = due[slot]
        with self._changed:
            self._started &= wanted.keys()
            self._queue = {
                slot: when
                for slot, when in wanted.items()
                if slot not in self._started and not self._too_late(slot, now, stop)
            }
            self._changed.notify_all()

    def _too_late(self, slot: int, now: int, stop: int) -> bool:
        """Whether lack of room has had so much read by ranges that a download would repeat it."""
        since = self._in_use_since.get(slot, now)
        last = max((use for use in self._uses.get(slot, ()) if use < stop), default=now)
        return now - since > (last - since) / 16

    def _next(self) -> tuple[int, float] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._queue)
            if self._closed:
                return None
            slot = next(iter(self._queue))
            self._started.add(slot)
            return slot, self._queue.pop(slot)

    def _found_no_room(self, slot: int) -> None:
        with self._changed:
            self._started.discard(slot)
