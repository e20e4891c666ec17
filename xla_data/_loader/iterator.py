"""The iterators that users hold, and the epoch behind them: its workers, pipeline and upload."""

import itertools
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from xla_data._devices.prefetcher import Prefetcher
from xla_data._devices.protocol import Backend, inside_another_loader
from xla_data._devices.stalls import stall_seconds
from xla_data._errors import BatchTimeoutError, UsageError, XlaDataWarning
from xla_data._executors.processes import ProcessExecutor
from xla_data._executors.protocol import Executor, Graceful
from xla_data._executors.threads import InlineExecutor, ThreadExecutor
from xla_data._loader.batch_worker import BatchWorker
from xla_data._loader.pipeline import Pipeline
from xla_data._loader.position import Position, Reading
from xla_data._loader.stats import Stats
from xla_data._loader.tuner import Tuner
from xla_data._loader.watchdog import Watchdog
from xla_data._loader.workers import IdleWorkers, Workers, WorkerSettings, start_workers
from xla_data._sources.protocol import Outcome
from xla_data._torch_compat.rng_probe import RngProbe
from xla_data._torch_compat.worker_state import ORIGINAL

_DEVICE_DEPTH = 4
# A loop whose steps are quicker than this has nothing to overlap the next epoch's reading with.
_SLOW_STEP_SECONDS = 0.001


@dataclass(frozen=True)
class EpochContext:
    """What an epoch needs of its loader, which it must not keep alive."""

    position: Position
    stats: Stats
    idle: IdleWorkers
    workers: WorkerSettings
    keep_workers: Literal["never", "finished", "always"]
    """After which epochs they stay."""
    reuse_key: object
    reads_next_epoch: bool
    """Whether they may begin it early, since `reuse_key` would show any change to the dataset."""
    backend: Backend | None
    batches_per_execution: int
    timeout: float
    pin_memory: bool
    sampler_lead: int
    """How many batches of indices torch's loader would draw ahead."""
    reported_length: int | None
    """Of an iterable, if `len(loader)` has asked for it."""
    empty_error: Callable[[], Exception | None]


class EpochIterator:
    """Starts an epoch's workers, delivers its batches, and moves the position as it does so."""

    def __init__(self, context: EpochContext, reading: Reading, job: BatchWorker) -> None:
        self._since = monotonic()
        self._context = context
        self._reading = reading
        self._epoch = reading.epoch
        self._job = job
        self._pid = os.getpid()
        self._asks = 0
        self._lead = context.sampler_lead
        self._unreported = context.reported_length
        self._finished = self._closed = False
        self._pins = context.pin_memory and torch.accelerator.is_available()
        self._pipeline = Pipeline(self._epoch, context.timeout)
        self._workers = Workers(InlineExecutor(job), 0)
        self._assembler: Executor | None = None
        self._upload: Prefetcher[Outcome] | None = None
        self._probe: RngProbe | None = None
        self._watchdog: Watchdog | None = None
        try:
            self._start()
        except BaseException:
            self.close(discard=True)
            raise

    def __len__(self) -> int:
        if self._epoch.steps is None:
            raise TypeError("the length of this pass is not known")
        return self._epoch.steps

    def next(self) -> Any:
        if self._closed:
            if self._finished:
                raise StopIteration
            raise UsageError(
                "This pass over the loader was closed before its end, by close(), Ctrl-C or an "
                "earlier failure. Iterate over the loader again."
            )
        context, upload = self._context, self._upload
        self._asks += 1
        asked = self._pipeline.asked = monotonic()
        try:
            self._epoch.draw(self._asks + self._lead)
            if self._probe is None or self._probe.done:
                batch, outcome = self._take()
            else:
                batch, outcome = self._probe.watch(self._take, self._read_ahead_after_probe)
        except StopIteration:
            self._finish()
            return self.next()
        except BaseException as error:
            stuck = self._pipeline.broken or isinstance(error, BatchTimeoutError)
            if stuck or not isinstance(error, Exception):
                self.close(discard=True)
            raise
        finally:
            self._pipeline.asked = None
        if self._asks > 1:
            self._pipeline.slow_steps += 1 if asked - self._since > _SLOW_STEP_SECONDS else -1
        now, ready = monotonic(), 0
        if upload is not None:
            outcome.spans.append(upload.last_upload)
            ready = upload.waiting
            if self._asks > 1:  # Ending the step before is not waiting for data.
                asked = now - upload.last_wait
        elif self._pins:
            batch = pin_memory(batch)
        self._adopt(outcome)
        context.stats.add(outcome, self._since, asked, now, ready)
        self._since = now
        return batch

    def close(self, discard: bool = False) -> None:
        """Ends all that the epoch started, except for workers that are to stay."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        context, workers = self._context, self._workers
        context.position.close(self._reading)
        keep = context.keep_workers == "always" or (
            context.keep_workers == "finished" and self._finished
        )
        self._pipeline.stop()
        if discard and isinstance(workers.executor, Graceful):
            workers.executor.shorten_grace()
        try:
            if self._assembler is not None:
                self._epoch.close()  # It stops the assembler's waiting for the workers.
                self._assembler.close()
            if self._watchdog is not None:
                self._watchdog.close()
            if self._upload is not None:
                self._upload.close()
            keep = keep and not (discard or self._pipeline.broken)
            if keep:
                self._pipeline.flush()
                keep = self._worth_keeping()
        except BaseException:
            keep = False
            raise
        finally:
            try:
                if keep:
                    context.idle.keep(context.reuse_key, workers)
                else:
                    workers.executor.close()
            finally:
                if discard:
                    context.idle.base_seed = None
                self._epoch.close()
                self._pipeline.drop()
                self._upload = None

    def _take(self) -> tuple[Any, Outcome]:
        return next(self._pipeline if self._upload is None else self._upload)

    def _adopt(self, outcome: Outcome) -> None:
        """Makes the position that of a batch which is about to be delivered."""
        context, reader = self._context, self._job.reader
        context.position.deliver(self._reading, outcome.step, outcome.progress)
        if outcome.worker_state is not None:
            number, context.idle.states[number] = outcome.worker_state
        if self._asks == 1 and inside_another_loader() and not reader.has_seeded:
            # From now on the loop runs beside us, and its draws would pass for the dataset's.
            reader.may_seed = False
        if self._unreported is not None:
            self._unreported -= outcome.samples
            if self._unreported < 0:
                self._unreported = None
                warnings.warn(
                    f"Length of IterableDataset {type(reader.dataset).__name__} was reported to "
                    f"be {context.reported_length}, but more samples have been fetched. Each "
                    "worker reads its own copy, so let __iter__ take its share by "
                    "get_worker_info(), or correct __len__.",
                    XlaDataWarning,
                    stacklevel=4,
                )

    def _finish(self) -> None:
        if self._closed:
            return
        context = self._context
        if not self._reading.step and self._asks == 1 and (error := context.empty_error()):
            self.close()
            raise error from None
        self._finished = True
        context.position.finish(self._reading)
        context.idle.states.pop(ORIGINAL, None)
        if context.keep_workers != "always":
            context.idle.states.clear()
        self.close()

    def _start(self) -> None:
        context, job = self._context, self._job
        settings, backend = context.workers, context.backend
        patience = stall_seconds()
        kept = context.idle.take(context.reuse_key)
        inline = settings.kind == "inline"
        if not inline:
            self._workers = kept or start_workers(settings, job)
        job.reader.may_seed = inline
        self._watchdog = Watchdog(self._pipeline, patience)
        if not inline:
            self._read_ahead(settings.kind)
        elif context.timeout or (backend is not None and job.reader.native):
            self._read_ahead_on_one_thread()
        else:
            self._epoch.draw(self._lead)
            tuner = context.idle.tuner(settings, 0)
            self._pipeline.use(self._assembling(ahead=False) or self._workers, tuner)
            context.stats.describe("inline", tuner)
            if backend is not None:
                on_xla = getattr(backend.device, "type", None) == "xla"
                self._probe = RngProbe(job.reader, on_xla)
        if backend is not None:
            self._upload = Prefetcher(
                self._pipeline,
                backend,
                depth=_DEVICE_DEPTH,
                batches_per_execution=context.batches_per_execution,
                interrupt=self._pipeline.stop,
                source_reports_stalls=True,
                timeout=context.timeout,
                ahead=self._probe is None,
                has_ready=self._pipeline.has_ready if job.reader.native else None,
            )

    def _read_ahead(self, kind: str) -> None:
        context, workers = self._context, self._workers
        tuner = context.idle.tuner(context.workers, workers.count)
        workers.resize(tuner.workers)
        self._epoch.draw(self._lead)
        # Without workers, torch's loader leaves its sampler alone until the first batch is wanted.
        self._lead = self._lead or max(tuner.prefetch, _DEVICE_DEPTH)
        executor, on_last_task = workers.executor, None
        if context.keep_workers == "never" and isinstance(executor, ProcessExecutor):
            on_last_task = executor.wind_down
        into_next_epoch = context.keep_workers != "never" and context.reads_next_epoch
        if (assembling := self._assembling(ahead=True)) is not None:
            self._pipeline.use(assembling, Tuner(1, _DEVICE_DEPTH))
        else:
            self._pipeline.use(workers, tuner, on_last_task, into_next_epoch=into_next_epoch)
        context.stats.describe(kind, tuner)

    def _assembling(self, *, ahead: bool) -> Workers | None:
        """What makes the batches, if the workers make only their parts."""
        if (reader := self._epoch.assembler(self._workers.executor, self._job.reader)) is None:
            return None
        job = BatchWorker(reader, 0, None, None)
        self._assembler = ThreadExecutor(job, 1) if ahead else InlineExecutor(job)
        return Workers(self._assembler, 1)

    def _read_ahead_on_one_thread(self) -> None:
        self._job.reader.may_seed = False
        # A native read is over sooner than a thread wakes, so the uploading thread does it.
        if self._context.timeout or not self._job.reader.native:
            self._workers = Workers(ThreadExecutor(self._job, 1), 1)
        self._read_ahead("thread")

    def _read_ahead_after_probe(self) -> None:
        self._read_ahead_on_one_thread()
        self._epoch.draw(self._asks + self._lead)
        if self._upload is not None:
            self._upload.read_ahead()

    def _worth_keeping(self) -> bool:
        """Threads start at once, so they stay only for the next epoch's batches."""
        if self._context.workers.kind != "thread":
            return True
        read_ahead = self._workers.read_ahead
        if not self._job.reader.native:
            # They share the user's objects, which may now be changed for a while, to evaluate.
            done = itertools.takewhile(lambda item: item[1].wait(0), read_ahead.items())
            self._workers.read_ahead = dict(done)
        return bool(self._workers.read_ahead)


class Batches:
    """The iterator that users hold. No thread refers to it, so dropping it closes its epoch."""

    def __init__(self, epoch: EpochIterator) -> None:
        self._hold(epoch)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        epoch = self._epoch
        del self  # An exception's traceback keeps this frame, and would keep the workers with it.
        return epoch.next()

    def __len__(self) -> int:
        return len(self._epoch)

    def close(self) -> None:
        self._finalizer()

    def _hold(self, epoch: EpochIterator) -> None:
        self._epoch = epoch
        self._finalizer = weakref.finalize(self, epoch.close)


class CountedBatches(Batches):
    """For a loader with `steps`: goes from epoch to epoch until that many batches are delivered."""

    def __init__(
        self, open_epoch: Callable[[], EpochIterator], position: Position, backend: Backend | None
    ) -> None:
        self._open_epoch = open_epoch
        self._position = position
        self._backend = backend
        self._total = position.steps or 0
        self._left = self._total - position.pass_steps
        self._ended = False
        super().__init__(open_epoch())

    def __next__(self) -> Any:
        while self._left > 0:
            try:
                batch = self._epoch.next()
            except StopIteration:
                self._finalizer.detach()
                self._hold(self._open_epoch())
                continue
            self._left -= 1
            return batch
        if not self._ended:
            self._ended = True
            self._position.end_pass()
            if self._backend is not None:
                self._backend.end_step()
            self.close()
        raise StopIteration

    def __len__(self) -> int:
        return self._total
