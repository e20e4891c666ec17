"""Tasks from a stream of ours: one thread fetches groups of records, and workers parse them."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from xla_data._devices.feed import Feed
from xla_data._ops.collate import collate
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.groups import FileStream, StreamRequest
from xla_data._order.permutation import derive_seed
from xla_data._profiler import annotator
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
from xla_data._timing import Trace

_GROUPS_AHEAD = 3


class StreamedSource(Source):
    seeks = True
    _dataset: FileStream

    def reader(self, collate_fn: Collate) -> Reader:
        batching = self._batching
        return GroupReader(self._dataset, collate_fn, batching.size is not None, batching.rank)

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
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
            batching.share if len(batching.share.parts) > 1 else None,
        )
        return _StreamedEpoch(start, self._dataset, request)

    def steps(self) -> int:
        if self._dataset._steps is None:
            raise TypeError("a stream has no length, unless it is given steps_per_epoch")
        return self._dataset._steps

    def content_digest(self) -> str | None:
        return self._dataset._content_digest()

    def settings(self) -> dict[str, Any]:
        return {"kind": "stream", "dataset": self._dataset._identity(), **self._batching.settings()}


class _StreamedEpoch(Epoch):
    def __init__(self, start: Start, stream: FileStream, request: StreamRequest) -> None:
        super().__init__(
            start, derive_seed(start.seed, start.epoch, request.rank) >> 1, stream._steps
        )
        self._request = request
        self._traces: dict[int, Trace] = {}
        tasks = _fetch(stream._groups(request), start, request)
        self._feed = Feed(tasks, _GROUPS_AHEAD, 1, lambda _: 0, name="xla_data-stream")

    def next_task(self, seconds: float) -> Task | None:
        if not self._feed.wait(seconds):
            return None
        if (item := self._feed.take()) is None:
            raise StopIteration
        task, self._traces[task.step] = item
        return task

    def collect(self, task: Task, outcome: Outcome) -> None:
        outcome.progress = task.keys
        trace = self._traces.pop(task.step)
        outcome.add_work(trace.spans, trace.counts)

    def cursor(self, progress: Any) -> dict[str, Any]:
        state = self._request.state if progress is None else progress.state
        return {} if state is None else {"stream": state}

    def close(self) -> None:
        self._feed.stop()


def _fetch(groups: Any, start: Start, request: StreamRequest) -> Iterator[tuple[Task, Trace]]:
    with closing(groups):
        for step in itertools.count(start.step):
            with Trace(annotator()) as trace:
                trace.switch("read")
                try:
                    group = next(groups, None)
                finally:
                    trace.switch(None)
            if group is None:
                return
            mask = np.arange(request.batch_size) < group.size if request.pad_last else None
            yield Task(start.seed, start.epoch, step, group, mask), trace


class GroupReader(Reader):
    """For a `Stream` of ours."""

    stateless = True

    def __init__(self, stream: FileStream, collate_fn: Collate, batched: bool, rank: int) -> None:
        super().__init__(None, collate_fn, batched)
        self._whole_batches = batched and collate_fn is collate
        self.native = not stream._runs_python and (self._whole_batches or not batched)
        self._rank = rank

    def read(self, task: Task, outcome: Outcome) -> None:
        self._seed_worker(task, self._rank)
        group = task.keys
        outcome.samples = group.size
        outcome.batch = group.batch() if self._whole_batches else self._collate(group.samples())
