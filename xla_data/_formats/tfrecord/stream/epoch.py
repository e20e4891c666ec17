"""One reader's epoch of a stream: its groups, and the position after each."""

import itertools
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._errors import UsageError, XlaDataWarning
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.stream.ahead import OneAhead
from xla_data._formats.tfrecord.stream.interleave import Interleaver, RecordFiles
from xla_data._formats.tfrecord.stream.rows import RecordGroup, Rows
from xla_data._formats.tfrecord.stream.shares import Part, share_of
from xla_data._formats.tfrecord.stream.windows import Window, windows
from xla_data._order.permutation import permute
from xla_data._order.share import Share
from xla_data._timing import stage

STATE_VERSION = 1

_FILE_ORDER, _WINDOW_ORDER, _SHARE_ORDER = range(3)


@dataclass(frozen=True)
class StreamEpoch:
    source: RecordFiles
    parser: Parser
    seed: int
    epoch: int
    batch_size: int
    shuffle: bool
    shuffle_buffer: int | None
    interleave: int
    rank: int
    world_size: int
    split: str = "files"
    steps: int | None = None
    drop_last: bool = False
    pad_last: bool = False
    scattered: Share | None = None
    worker: int = 0
    workers: int = 1
    variant: int = 0
    """Other than 0, it reorders this rank's share. Ranks need not agree on it; workers must."""

    def groups(self, state: dict[str, Any] | None = None) -> Generator[RecordGroup, None, None]:
        replayed = 0
        if state is not None:
            self._check(state)
            if state["reader"] != self._reader[0]:
                # Jobs often save one rank's state for all. It still says how many steps were taken.
                warnings.warn(
                    f"Rank {self.rank} was given the stream state of rank {state['reader']}, so "
                    f"it reads its first {state['steps']} batches again to find its place. Save "
                    "each rank's own state to resume at once.",
                    XlaDataWarning,
                    stacklevel=1,
                )
                replayed, state = state["steps"], None
        with ExitStack() as readers:
            yield from itertools.islice(self._groups(readers, state), replayed, None)

    @property
    def _reader(self) -> tuple[int, int]:
        """Which share of the files this rank reads, and of how many."""
        return (0, 1) if self.split == "records" else (self.rank, self.world_size)

    @property
    def _step(self) -> int:
        """Records drawn for each batch."""
        slices = len(self.scattered.parts) if self.scattered else 1
        return self.batch_size // slices * (self.world_size if self.split == "records" else 1)

    def _settings(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "world_size": self._reader[1],
            "batch_size": self._step,
            "shuffle": self.shuffle,
            "seed": self.seed if self.shuffle else None,
            "shuffle_buffer": self.shuffle_buffer if self.shuffle else None,
            "interleave": self.interleave,
        }

    def _check(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise UsageError(
                f"The stream's state has version {state.get('version')}, but this xla_data reads "
                f"version {STATE_VERSION}. Upgrade xla_data."
            )
        settings = self._settings()
        if settings["world_size"] == state["settings"]["world_size"] == 1:
            del settings["split"]  # A single reader reads everything either way.
        for name, now in settings.items():
            if state["settings"][name] != now:
                raise UsageError(
                    f"The stream's state was saved with {name}={state['settings'][name]!r}, but "
                    f"it is {now!r} now, which would repeat or lose records. Restore the setting, "
                    "or start the next epoch with set_epoch()."
                )

    def _parts(self) -> list[Part]:
        files = np.flatnonzero([file.size for file in self.source.files])
        if self.shuffle and len(files):
            positions = np.arange(len(files))
            files = files[permute(positions, len(files), self.seed, self.epoch, _FILE_ORDER)]
        # Ranks first, so that they need not agree on a number of workers.
        share = share_of([Part(file) for file in files.tolist()], *self._reader)
        if self.shuffle and self.variant and share:
            order = permute(np.arange(len(share)), len(share), self.variant, _SHARE_ORDER)
            share = [share[index] for index in order]
        return share_of(share, self.worker, self.workers)

    def _windows(self, readers: ExitStack, state: dict[str, Any]) -> Iterator[Window]:
        key = [self.seed, self.epoch, _WINDOW_ORDER, self._reader[0], self.worker]
        key += [self.variant] if self.variant else []
        records = Interleaver(self.source, self._parts(), self.interleave, state["cursor"])
        filled = windows(
            readers.enter_context(closing(records)),
            step=self._step,
            size=self.shuffle_buffer if self.shuffle else self._step,
            key=tuple(key) if self.shuffle else None,
            first=state["window"],
            endless=self.steps is not None and not self.pad_last,
        )
        # One window is filled while the last is used. Without a shuffle the files' lead is enough.
        return readers.enter_context(closing(OneAhead(filled))) if self.shuffle else filled

    def _groups(self, readers: ExitStack, state: dict[str, Any] | None) -> Iterator[RecordGroup]:
        state = state or {
            "version": STATE_VERSION,
            "settings": self._settings(),
            "reader": self._reader[0],
            "steps": 0,
            "window": 0,
            "cursor": None,
            "taken": 0,
        }
        drawn = self._steps(self._windows(readers, state), state["taken"])
        skipped = 0
        while self.steps is None or state["steps"] < self.steps:
            with stage("read"):
                item = next(drawn, None)
            if item is None:
                break
            rows, position, newly_skipped = item
            skipped += newly_skipped
            if not len(rows) or (len(rows) < self._step and self.drop_last):
                continue
            state = {**state, **position, "steps": state["steps"] + 1}
            yield self._group(rows, state, skipped)
            skipped = 0
        if self.steps is not None and self.pad_last:
            if any(len(rows) for rows, _, _ in drawn):
                warnings.warn(
                    f"Rank {self.rank} has records left after steps_per_epoch={self.steps}. "
                    "Raise it to see them all: pad_last masks any steps too many.",
                    XlaDataWarning,
                    stacklevel=1,
                )
            yield from self._masked(readers, state, self.steps)

    def _steps(
        self, source: Iterator[Window], taken: int
    ) -> Iterator[tuple[Rows, dict[str, Any], int]]:
        """Each step's rows, the position after them, and the damage skipped before them."""
        step = self._step
        for window in source:
            for start in range(taken, max(len(window.rows), 1), step):
                if start + step < len(window.rows):
                    position = {"window": window.number, "cursor": window.before}
                    position["taken"] = start + step
                else:
                    position = {"window": window.number + 1, "cursor": window.after, "taken": 0}
                yield window.rows.cut(start, start + step), position, 0 if start else window.skipped
            taken = 0

    def _group(self, rows: Rows, state: dict[str, Any], skipped: int) -> RecordGroup:
        start = self.rank * self.batch_size if self.split == "records" else 0
        if self.scattered is None:
            own = rows.cut(start, start + self.batch_size)
        else:
            wanted = self.scattered.rows(self._step)
            own = rows.take(wanted[wanted < len(rows)])
        size = len(own)
        if size < self.batch_size and self.pad_last:
            own = (own if size else rows).take(np.arange(self.batch_size) % (size or len(rows)))
        group = RecordGroup(own, self.parser, size, state, skipped if start == 0 else 0)
        if self.parser._names_in_data is not None:
            group.check_names()
        return group

    def _masked(
        self, readers: ExitStack, state: dict[str, Any], steps: int
    ) -> Iterator[RecordGroup]:
        """Batches without a real row, which let this rank keep step with the others."""
        if state["steps"] >= steps:
            return
        parts = [Part(file) for file in range(len(self.source.files))]
        filler = readers.enter_context(closing(Interleaver(self.source, parts, 1))).take(1)
        if not len(filler):
            return  # The stream is empty, so no rank takes a step.
        rows = filler.compacted().take(np.zeros(self.batch_size, np.int64))
        for step in range(state["steps"], steps):
            yield RecordGroup(rows, self.parser, 0, {**state, "steps": step + 1})
