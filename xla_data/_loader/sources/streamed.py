"""Tasks from a stream of ours: one thread fetches groups of records, and workers parse them."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from xla_data._executors.threads import GRACE_SECONDS
from xla_data._loader.arguments import Batching
from xla_data._loader.readers.base import Reader
from xla_data._loader.readers.ours import GroupReader
from xla_data._loader.sources.base import Crew, Schedule, Source, Start, TaskQueue
from xla_data._loader.task import Outcome, Task
from xla_data._ops.dataset import RngKey, Stream, StreamRequest
from xla_data._order.permutation import derive_seed
from xla_data._profiler import annotator
from xla_data._timing import Trace

_GROUPS_AHEAD = 3


class StreamedSource(Source):
    def __init__(self, stream: Stream, batching: Batching) -> None:
        self._stream = stream
        self._batching = batching

    def reader(self, collate_fn: Callable[[Any], Any]) -> Reader:
        return GroupReader(collate_fn, self._batching.size is not None, self._batching.rank)

    def open(self, start: Start, crew: Crew) -> Schedule:
        batching = self._batching
        request = StreamRequest(
            RngKey(start.seed, start.epoch),
            batching.size or 1,
            batching.shuffle,
            batching.rank,
            batching.world_size,
            batching.drop_last,
            batching.pad_last,
            (start.cursor or {}).get("stream"),
        )
        return _StreamedSchedule(start, self._stream, request)

    def settings(self) -> dict[str, Any]:
        return {"kind": "stream", "dataset": self._stream._identity(), **self._batching.settings()}


class _StreamedSchedule(Schedule):
    def __init__(self, start: Start, stream: Stream, request: StreamRequest) -> None:
        super().__init__(start, derive_seed(start.seed, start.epoch, request.rank) >> 1)
        self._request = request
        self._groups = stream._groups(request)
        self._tasks = TaskQueue()
        self._permits: SimpleQueue[bool] = SimpleQueue()
        self._traces: dict[int, Trace] = {}
        self._last: Task | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._fetch, name="xla_data-stream", daemon=True)

    def begin(self, reader: Reader | None) -> None:
        for _ in range(_GROUPS_AHEAD):
            self._permits.put(True)
        self._thread.start()

    def take(self, seconds: float) -> Task | None:
        if (task := self._tasks.take(seconds)) is not None:
            self._permits.put(True)
        return task

    def finished_with(self, task: Task, outcome: Outcome) -> None:
        trace = self._traces.pop(task.step)
        outcome.spans = trace.spans + outcome.spans
        for name, amount in trace.counts.items():
            outcome.counts[name] = outcome.counts.get(name, 0) + amount

    def wake(self) -> None:
        self._tasks.wake()

    def handed(self, task: Task, outcome: Outcome) -> None:
        self.step = task.step + 1
        self._last = task

    def cursor(self) -> dict[str, Any]:
        state = self._request.state if self._last is None else self._last.keys.state
        return {} if state is None else {"stream": state}

    def close(self) -> None:
        self._closed = True
        self._permits.put(False)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(GRACE_SECONDS)
        self._tasks = TaskQueue()

    def _fetch(self) -> None:
        step = self.start.step
        try:
            while self._permits.get() and not self._closed:
                self._tasks.put(self._task(step))
                step += 1
        except BaseException as error:
            self._tasks.end(error)
        finally:
            self._groups.close()

    def _task(self, step: int) -> Task:
        with Trace(annotator()) as trace:
            trace.switch("read")
            try:
                group = next(self._groups)
            finally:
                trace.switch(None)
        self._traces[step] = trace
        request = self._request
        mask = np.arange(request.batch_size) < group.size if request.pad_last else None
        return Task(self.start.seed, self.start.epoch, step, group, mask)
