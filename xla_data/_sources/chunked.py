"""The source for an endless stream: workers make chunks, and one thread makes batches of them.

The cursor holds the positions of this rank's lanes. They only save time, since the step decides
them: a lane without one is replayed.
"""

import itertools
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xla_data import _randomness
from xla_data._errors import UsageError
from xla_data._executors.protocol import Executor
from xla_data._ops.streams.chunks import ChunkTask
from xla_data._ops.streams.endless import EndlessStream
from xla_data._order.permutation import derive_seed
from xla_data._order.stream_lanes import LaneRequest
from xla_data._sources.assembler import Assembler, ChunkQueue, Positions, RankLanes
from xla_data._sources.batching import Batching
from xla_data._sources.protocol import (
    Collate,
    Epoch,
    Outcome,
    Reader,
    Source,
    Start,
    Task,
    WorkerLayout,
)
from xla_data._sources.state import State, damaged, require_same

VERSION = 1
_KIND = "lanes"


class ChunkedSource(Source):
    seeks = endless = True
    _dataset: EndlessStream

    def reader(self, collate_fn: Collate) -> Reader:
        return _ChunkMaker(self._dataset, collate_fn, self._batching.size is not None)

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
        return _ChunkedEpoch(self._dataset, self._batching, start, self._request(start), workers)

    def steps(self) -> int:
        raise TypeError("an endless stream has no length; pass steps= to the loader")

    def settings(self) -> dict[str, Any]:
        # As text, since torch.distributed.checkpoint needs the same keys after a source is added.
        return self._settings(json.dumps(self._dataset._identity()))

    def merge(self, states: Sequence[State]) -> State:
        own = super().merge(states)
        if own.settings.get("kind") != _KIND or not own.cursor:
            return own
        known = {lane: at for state in states for lane, at in _positions(state.cursor).items()}
        return replace(own, cursor=_cursor(own.cursor["lanes"], known))

    def check(self, state: State) -> None:
        if state.settings.get("kind") != _KIND:
            require_same(state.settings, self.settings())
        try:
            saved = json.loads(state.settings["dataset"])
        except (KeyError, TypeError, ValueError):
            raise damaged("it does not describe its stream") from None
        ours = self._dataset._identity_at(saved, list(_positions(state.cursor).values()))
        require_same({**state.settings, "dataset": saved}, self._settings(ours))

    def start_of_pass(self, seed: int, number: int, steps: int) -> Start:
        return Start(seed, 0, number * steps)

    def steps_before(self, start: Start) -> int:
        return start.step

    def mixture_stats(self, here: Start) -> dict[Any, Any] | None:
        positions = list(_positions(here.cursor or {}).values())
        return self._dataset._source_stats(positions or [{}], self._request(here)) or None

    def _settings(self, identity: Any) -> dict[str, Any]:
        batching = self._batching
        order = {"global_batch_size": batching.global_size, "shuffle": batching.shuffle}
        return {"kind": _KIND, "dataset": identity, **order}

    def _request(self, start: Start) -> LaneRequest:
        size = self._batching.global_size
        lanes = start.cursor["lanes"] if start.cursor else self._dataset._count_lanes(size)
        seed = derive_seed(start.seed, start.epoch)
        return LaneRequest(lanes, size // lanes, seed, self._batching.shuffle)


def _cursor(lanes: int, positions: Positions) -> dict[str, Any]:
    known = {str(lane): position for lane, position in positions.items()}
    checksum = _checksum([lanes, known])
    return {"version": VERSION, "lanes": lanes, "positions": known, "checksum": checksum}


def _positions(cursor: dict[str, Any]) -> Positions:
    if not cursor:
        return {}
    if cursor.get("version") != VERSION:
        raise UsageError(
            f"The stream's state has version {cursor.get('version')!r:.20}, but this xla_data "
            f"reads version {VERSION}. Upgrade xla_data."
        )
    if cursor.get("checksum") != _checksum([cursor.get("lanes"), cursor.get("positions")]):
        raise damaged("the positions of its lanes do not match their checksum")
    return {int(lane): position for lane, position in cursor["positions"].items()}


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


class _ChunkMaker(Reader):
    """Runs in the workers."""

    stateless = makes_parts = True

    def __init__(self, stream: EndlessStream, collate_fn: Collate, batched: bool) -> None:
        super().__init__(stream, collate_fn, batched)
        self.native = not stream._runs_python
        self._drew = False

    def enter_worker(self, number: int, workers: int) -> None:
        super().enter_worker(number, workers)
        if workers > 1:
            # Each worker has a core. Hugging Face's tokenizers would start a thread for every one.
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

    @property
    def has_seeded(self) -> bool:
        return self._drew

    def read(self, task: Task, outcome: Outcome) -> None:
        chunk: ChunkTask = task.keys
        if not self.may_seed or self.native:
            outcome.batch = self.dataset._run(chunk)
            return
        with _randomness.borrowed() as used:
            lane = chunk.lane
            _randomness.reseed(derive_seed(lane.request.seed, lane.number, _checksum(chunk.start)))
            outcome.batch = self.dataset._run(chunk)
        self._drew |= bool(used)


class _ChunkedEpoch(Epoch):
    def __init__(
        self,
        stream: EndlessStream,
        batching: Batching,
        start: Start,
        request: LaneRequest,
        workers: WorkerLayout,
    ) -> None:
        super().__init__(start, request.seed >> 1)
        self._lane_count = request.lanes
        self._mask = np.ones(batching.size or 1, bool) if batching.pad_last else None
        self._steps = itertools.count(start.step)
        self._queue = ChunkQueue()
        rows, saved = batching.share.rows(batching.global_size), _positions(start.cursor or {})
        self._lanes = RankLanes(
            stream, request, rows, self._queue, start.step, saved, fetches=not workers.remote
        )

    def assembler(self, executor: Executor, reader: Reader) -> Reader:
        self._queue.executor = executor
        return Assembler(self._lanes, self._queue, reader)

    def describe_wait(self) -> str | None:
        return self._queue.describe_wait()

    def next_task(self, seconds: float) -> Task:
        return Task(self.start.seed, self.start.epoch, next(self._steps), None, self._mask)

    def collect(self, task: Task, outcome: Outcome) -> None:
        """The assembler has set the outcome's `progress`."""

    def cursor(self, progress: Positions | None) -> dict[str, Any]:
        if progress is None:
            return self.start.cursor or {}
        return _cursor(self._lane_count, progress)

    def close(self) -> None:
        self._queue.close()
        self._lanes.close()
