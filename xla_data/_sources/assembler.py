"""Makes a rank's batches of an endless stream, from the chunks that workers make for its lanes."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from xla_data._errors import UsageError, XlaDataWarning
from xla_data._executors.protocol import Executor, PendingResult
from xla_data._ops.collate import collate
from xla_data._ops.streams.chunks import Chunk, ChunkTask, Lane, Piece, batch_of, samples_of
from xla_data._ops.streams.endless import EndlessStream
from xla_data._ops.streams.lookahead import StreamLookahead
from xla_data._ops.streams.readers import LaneReader, Position, fill_all, rows_would_shift
from xla_data._order.order import Indices
from xla_data._order.stream_lanes import LaneRequest
from xla_data._progress import progress
from xla_data._sources.protocol import Outcome, Reader, Task
from xla_data._timing import stage

Positions = dict[int, Position]
"""By lane."""

_REPLAYED_AT_ONCE = 64
# A wait ends as soon as its chunk is there. This is only how soon it notices the loader's closing.
_SLICE_SECONDS = 0.1


@dataclass
class _Submitted:
    result: PendingResult
    outcome: Outcome | None = None


class ChunkQueue:
    """Gives chunk tasks to the loader's workers, which answer in the order of submission."""

    executor: Executor

    def __init__(self) -> None:
        self._waiting: deque[_Submitted] = deque()
        self._work = Outcome()
        self._closed = False

    def submit(self, chunk: ChunkTask) -> Callable[[], Chunk]:
        # A lane stays with one worker process, which has its blocks at hand.
        turn = chunk.lane.number + sum(chunk.lane.path)
        submitted = _Submitted(self.executor.submit(Task(0, 0, turn, chunk)))
        self._waiting.append(submitted)
        return lambda: self._wait(submitted)

    def report(self, outcome: Outcome) -> None:
        """Books on a batch the work that has arrived since the one before."""
        work, self._work = self._work, Outcome()
        outcome.add_work(work.spans, work.counts)

    def describe_wait(self) -> str | None:
        return next((each.result.describe_wait() for each in self._waiting.copy()), None)

    def close(self) -> None:
        self._closed, self._waiting = True, deque()

    def _wait(self, submitted: _Submitted) -> Chunk:
        waiting = self._waiting
        while submitted.outcome is None:
            if self._closed:
                raise UsageError("The loader was closed.")
            first = waiting[0]
            with stage(None):
                first.outcome = first.result.wait(_SLICE_SECONDS)
            if first.outcome is not None:
                self._work.add_work(first.outcome.spans, first.outcome.counts)
                waiting.popleft()
        if submitted.outcome.error is not None:
            raise submitted.outcome.error
        chunk: Chunk = submitted.outcome.batch
        return chunk


class RankLanes:
    """The lanes that hold these `rows` of a global batch. Ranks that share one each read it."""

    def __init__(
        self,
        stream: EndlessStream,
        request: LaneRequest,
        rows: Indices,
        queue: ChunkQueue,
        step: int,
        saved: Positions,
        *,
        fetches: bool,
    ) -> None:
        self._stream, self._request, self._queue = stream, request, queue
        self._step, self._saved, self.size = step, saved, len(rows)
        places = np.full(request.lanes * request.width, -1)
        places[rows] = np.arange(len(rows))
        by_lane = enumerate(places.reshape(request.lanes, request.width))
        self._places = {lane: own for lane, own in by_lane if own.max() >= 0}
        self._readers = {lane: self._open(lane, saved.get(lane, {})) for lane in self._places}
        self._behind = [lane for lane in self._places if step and lane not in saved]
        self._lookahead = StreamLookahead(stream, request, self._positions()) if fetches else None
        if self._behind:
            warnings.warn(
                f"The state has no position for {len(self._behind)} of this rank's lanes, so their "
                f"first {step:,} steps are replayed. To resume at once, save all ranks' states, as "
                "loader.state_dict(all_ranks=True) gives them.",
                XlaDataWarning,
                stacklevel=1,
            )

    def take(self) -> tuple[list[Piece], Positions]:
        """The next step's rows, and the positions after them."""
        if self._behind:
            self._replay()
        readers, width = self._readers, self._request.width
        self._fill(readers.values(), width)
        pieces = [piece for lane in readers for piece in readers[lane].take(self._places[lane])]
        if len(readers) * width > self.size:
            pieces = [own for piece in pieces for own in piece.without_gaps()]
        return pieces, self._positions()

    def close(self) -> None:
        self._readers = {}
        if self._lookahead is not None:
            self._lookahead.close()

    def _positions(self) -> Positions:
        return {lane: reader.position() for lane, reader in self._readers.items()}

    def _fill(self, readers: Iterable[LaneReader], count: int) -> None:
        if self._lookahead is not None:
            self._lookahead.reached(self._positions)
        fill_all(readers, count)

    def _open(self, lane: int, position: Position) -> LaneReader:
        return self._stream._reader(Lane(lane, self._request), position, self._queue.submit, True)

    def _replay(self) -> None:
        # A lane whose position is known comes along, to show that the stream is unchanged.
        controls = {lane: self._open(lane, {}) for lane in itertools.islice(self._saved, 1)}
        readers = [*(self._readers[lane] for lane in self._behind), *controls.values()]
        total = self._step * self._request.width
        with progress("Replaying the stream", total) as advance:
            for done in range(0, total, _REPLAYED_AT_ONCE):
                count = min(_REPLAYED_AT_ONCE, total - done)
                self._fill(readers, count)
                for reader in readers:
                    reader.take(np.arange(count))
                self._queue.report(Outcome())
                advance(count)
        if any(reader.position() != self._saved[lane] for lane, reader in controls.items()):
            raise rows_would_shift(self._stream)
        self._behind = []


class Assembler(Reader):
    """Makes each batch in turn, in the loader's process."""

    def __init__(self, lanes: RankLanes, queue: ChunkQueue, maker: Reader) -> None:
        super().__init__(None, maker.collate_fn, maker.batched)
        self._lanes, self._queue = lanes, queue
        self._failure: BaseException | None = None

    def read(self, task: Task, outcome: Outcome) -> None:
        # A lane cannot go on past a chunk that failed, or its rows would depend on the failure.
        if self._failure is not None:
            raise self._failure
        try:
            pieces, outcome.progress = self._lanes.take()
        except BaseException as error:
            self._failure = error
            raise
        self._queue.report(outcome)
        outcome.samples = size = self._lanes.size
        whole = self.batched and self.collate_fn is collate
        outcome.batch = batch_of(pieces, size) if whole else self._collate(samples_of(pieces, size))
