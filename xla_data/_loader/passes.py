"""One pass over a loader, from hiring its workers to letting them go."""

import os
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from xla_data import _randomness
from xla_data._devices.prefetcher import Prefetcher
from xla_data._devices.protocol import Backend, inside_another_loader
from xla_data._devices.stalls import stall_seconds
from xla_data._errors import BatchTimeoutError, UsageError
from xla_data._executors.processes import ProcessExecutor
from xla_data._executors.protocol import Executor, Graceful
from xla_data._executors.threads import InlineExecutor, ThreadExecutor
from xla_data._loader.job import Job
from xla_data._loader.pipeline import Loaded, Pipeline
from xla_data._loader.position import Position
from xla_data._loader.readers.tensors import TensorReader
from xla_data._loader.sources.base import Schedule
from xla_data._loader.staffing import Reserve, Staffing, hire
from xla_data._loader.stats import Stats
from xla_data._loader.watchdog import Watchdog

_DEVICE_DEPTH = 4


@dataclass(frozen=True)
class Setting:
    """What a pass needs of its loader, which it must not keep alive."""

    position: Position
    stats: Stats
    reserve: Reserve
    backend: Backend | None
    batches_per_execution: int
    timeout: float
    pin_memory: bool
    context: Any
    sampler_lead: int
    """How many batches of indices torch's loader would draw ahead."""
    terms: object
    """Workers that were kept on other terms cannot do this pass."""


class Pass:
    def __init__(self, setting: Setting, schedule: Schedule, job: Job, staffing: Staffing) -> None:
        self._since = monotonic()
        self._setting = setting
        self._schedule = schedule
        self._job = job
        self._staffing = staffing
        self._pid = os.getpid()
        self._asks = 0
        self._lead = setting.sampler_lead
        self._finished = self._closed = self._on_trial = False
        self._pins = setting.pin_memory and torch.accelerator.is_available()
        self._pipeline = Pipeline(schedule, setting.timeout)
        self._executor: Executor = InlineExecutor(job)
        self._workers = 0
        self._upload: Prefetcher[Any] | None = None
        self._left_by_dataset: dict[str, Any] = {}
        self._watchdog: Watchdog | None = None
        self._era = setting.position.begin(schedule)
        try:
            self._start()
        except BaseException:
            self.close(discard=True)
            raise

    def __len__(self) -> int:
        if self._schedule.steps is None:
            raise TypeError("the length of this pass is not known")
        return self._schedule.steps

    def next(self) -> Any:
        if self._closed:
            if self._finished:
                raise StopIteration
            raise UsageError(
                "This pass over the loader was closed before its end, by close(), Ctrl-C or an "
                "earlier failure. Iterate over the loader again."
            )
        pipeline, schedule, setting = self._pipeline, self._schedule, self._setting
        self._asks += 1
        asked = pipeline.asked = monotonic()
        try:
            schedule.draw(self._asks + self._lead)
            upload = self._upload
            if upload is not None and self._on_trial:
                batch, (task, outcome) = self._next_on_trial(upload)
            else:
                batch, (task, outcome) = next(pipeline if upload is None else upload)
        except StopIteration:
            if not self._closed:
                self._finished = True
                setting.position.finish(self._era)
                self.close()
            return self.next()
        except BaseException as error:
            stuck = pipeline.broken or isinstance(error, BatchTimeoutError)
            if stuck or not isinstance(error, Exception):
                self.close(discard=True)
            raise
        finally:
            pipeline.asked = None
        now, ready = monotonic(), 0
        if upload is not None:
            outcome.spans.append(upload.last_upload)
            ready = upload.waiting
            if self._asks > 1:  # Ending the step before is not waiting for data.
                asked = now - upload.last_wait
        elif self._pins:
            batch = pin_memory(batch)
        if self._asks == 1 and inside_another_loader() and not self._job.reader.has_seeded:
            # From now on the loop runs beside us, and its draws would pass for the dataset's.
            self._job.reader.may_seed = False
        schedule.handed(task, outcome)
        setting.position.advance(schedule, self._era)
        setting.stats.add(outcome, self._since, asked, now, ready)
        self._since = now
        return batch

    def close(self, discard: bool = False) -> None:
        """Ends all that the pass started, except for workers that are to persist."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        persist, reserve = self._staffing.persist, self._setting.reserve
        keep = persist == "always" or (persist == "finished" and self._finished)
        self._pipeline.stop()
        if discard and isinstance(self._executor, Graceful):
            self._executor.shorten_grace()
        try:
            if self._watchdog is not None:
                self._watchdog.close()
            if self._upload is not None:
                self._upload.close()
            keep = keep and not (discard or self._pipeline.broken)
            if keep and not self._finished:
                self._pipeline.flush()
        except BaseException:
            keep = False
            raise
        finally:
            try:
                if keep:
                    reserve.keep(self._setting.terms, self._executor, self._workers)
                else:
                    self._executor.close()
            finally:
                if discard:
                    reserve.base_seed = None
                self._schedule.close()
                self._pipeline.drop()
                self._upload = None

    def _start(self) -> None:
        setting, staffing, job = self._setting, self._staffing, self._job
        patience = stall_seconds()
        kept = setting.reserve.recall(setting.terms)
        inline = staffing.kind == "inline"
        if not inline:
            self._executor, self._workers = kept or hire(staffing, job, setting.context)
        job.reader.may_seed = inline
        self._watchdog = Watchdog(self._pipeline, patience)
        self._schedule.begin(job.reader if inline and not setting.timeout else None)
        if not inline:
            self._load_ahead(staffing.kind)
        elif setting.timeout or (setting.backend is not None and staffing.harmless):
            self._leave_users_thread()
        else:
            self._schedule.draw(self._lead)
            self._pipeline.use(self._executor, 0, 0)
            setting.stats.describe("inline", 0, 0)
            self._on_trial = setting.backend is not None
        if setting.backend is not None:
            self._upload = Prefetcher(
                self._pipeline,
                setting.backend,
                depth=_DEVICE_DEPTH,
                batches_per_execution=setting.batches_per_execution,
                interrupt=self._pipeline.stop,
                source_reports_stalls=True,
                timeout=setting.timeout,
                ahead=not self._on_trial,
            )

    def _load_ahead(self, kind: str) -> None:
        executor, prefetch = self._executor, self._workers * self._staffing.prefetch_factor
        self._schedule.draw(self._lead)
        # Without workers, torch's loader leaves its sampler alone until the first batch is wanted.
        self._lead = self._lead or max(prefetch, _DEVICE_DEPTH)
        last_use = isinstance(executor, ProcessExecutor) and self._staffing.persist == "never"
        wind_down = getattr(executor, "wind_down", None) if last_use else None
        self._pipeline.use(executor, self._workers, prefetch, wind_down)
        self._setting.stats.describe(kind, self._workers, prefetch)

    def _leave_users_thread(self) -> None:
        self._job.reader.may_seed = False
        # A gather is over sooner than a thread wakes, so the uploading thread does it.
        if self._setting.timeout or not isinstance(self._job.reader, TensorReader):
            self._executor, self._workers = ThreadExecutor(self._job, 1), 1
        self._load_ahead("thread")

    def _next_on_trial(self, upload: Prefetcher[Any]) -> Loaded:
        """Reads on the loop's thread until the two are seen not to share a global generator."""
        if self._left_by_dataset:
            self._end_trial(upload, ahead=not _randomness.used_since(self._left_by_dataset))
            return next(upload)
        before = _randomness.save()
        first = next(upload)
        used, seeded = _randomness.used_since(before), self._job.reader.has_seeded
        device = self._setting.backend and self._setting.backend.device
        if used and not seeded and device and device.type == "xla":
            # torch_xla's loader would read on regardless, so keep up with it unless the first step
            # draws from the same generators. Elsewhere we stand in for torch's, which never races.
            self._left_by_dataset = {name: _randomness.GLOBAL_RNGS[name].save() for name in used}
        else:
            self._end_trial(upload, ahead=not (used or seeded))
        return first

    def _end_trial(self, upload: Prefetcher[Any], *, ahead: bool) -> None:
        self._on_trial = False
        if ahead:
            self._leave_users_thread()
            self._schedule.draw(self._asks + self._lead)
            upload.read_ahead()


class Batches:
    """The iterator that users hold. No thread refers to it, so dropping it closes its pass."""

    def __init__(self, one_pass: Pass) -> None:
        self._adopt(one_pass)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        one_pass = self._pass
        del self  # An exception's traceback keeps this frame, and would keep the workers with it.
        return one_pass.next()

    def __len__(self) -> int:
        return len(self._pass)

    def close(self) -> None:
        self._finalizer()

    def _adopt(self, one_pass: Pass) -> None:
        self._pass = one_pass
        self._finalizer = weakref.finalize(self, one_pass.close)
