"""The reader for anyone's `IterableDataset`, which keeps its place from one task to the next.

Under `global_batch_size` every rank reads all the samples and keeps its slice of each batch.
"""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, graph_settings

from xla_data import _randomness
from xla_data._errors import UsageError
from xla_data._ops.rng import RngKey, rng_scope
from xla_data._ops.streams.base import stream_scope
from xla_data._progress import progress
from xla_data._sources.batching import Batching
from xla_data._sources.protocol import Outcome, Reader, Task
from xla_data._sources.state import is_stateful
from xla_data._torch_compat import hugging_face
from xla_data._torch_compat.checksums import Checksums, checksums, same_samples

_CHECKED_IN_BATCH = 4


class Progress(NamedTuple):
    """Where one copy of the dataset stands. States of release 0.1 have the first four."""

    batches: int = 0
    ended: bool = False
    dataset_state: Any = None
    iterator_state: Any = None
    checksums: Checksums = ()
    """Of a few samples in batches 1, 2, 4, 8 and so on."""
    generators: dict[str, Any] | None = None
    """Without a seed, the global generators that it drew from, as they stood before the epoch."""


class Opening(NamedTuple):
    """The keys of a worker's first task in a pass."""

    progress: Progress
    rng_key: RngKey
    """For datasets and streams of ours that it wraps."""
    seed: int | None
    """For the global generators, if the loader has a seed of its own."""
    pipe_seed: int | None
    restored: bool
    """Whether the dataset may hold a loaded state from the end of the epoch before."""


def has_own_state(dataset: Any) -> bool:
    """Some libraries' `state_dict` wants arguments that only their own loader has."""
    if not is_stateful(dataset):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except TypeError:
        return False
    return True


class IterableReader(Reader):
    has_position = True

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batching: Batching) -> None:
        super().__init__(dataset, collate_fn, batched=batching.size is not None)
        self._batching = batching
        self._own_rows = batching.share.rows(batching.global_size).tolist()
        self._job_place = (0, 1) if batching.sharded else _distributed_place()
        self._worker = 0
        self._rngs: dict[str, Any] | None = None
        """Global generators of the dataset's own, while it is read on the loop's thread."""
        self._drew = False
        self._first_rngs: dict[str, Any] = {}

    def enter_worker(self, number: int, workers: int) -> None:
        self._in_worker, self._worker = True, number
        self._first_rngs = _randomness.save()
        if isinstance(self.dataset, IterDataPipe):
            rank, world_size = self._job_place
            graph_settings.apply_sharding(
                self.dataset, workers * world_size, number * world_size + rank
            )

    @property
    def has_seeded(self) -> bool:
        return self._drew

    def open(self, opening: Opening) -> None:
        self._seeded = opening.seed is not None
        if opening.seed is None:
            if self._in_worker:
                _randomness.restore(opening.progress.generators or {})
        elif self._in_worker:
            _randomness.reseed(opening.seed)
        elif self.may_seed:
            with _randomness.borrowed():
                _randomness.reseed(opening.seed)
                self._rngs = _randomness.save()
        if opening.pipe_seed is not None:
            generator = torch.Generator().manual_seed(opening.pipe_seed)
            graph_settings.apply_random_seed(self.dataset, generator)
            if not self._in_worker:
                graph_settings.apply_sharding(self.dataset, self._job_place[1], self._job_place[0])
        self._cursor = _Cursor(self.dataset, self._batching.global_size, opening, self._worker)
        # A replay draws what the epoch drew, and leaves the training loop's generators as they are.
        with _drawing_from(None if self._in_worker else opening.progress.generators):
            self._run(self._cursor.open)

    def read(self, task: Task, outcome: Outcome) -> None:
        if task.keys is not None:
            self.open(task.keys)
        self._run(lambda: self._read(outcome))
        outcome.progress = self._cursor.progress
        if outcome.progress.ended:
            outcome.progress = outcome.progress._replace(generators=self._carried_generators())

    def _carried_generators(self) -> dict[str, Any]:
        """With which a persistent worker begins its next epoch."""
        used = () if self._seeded else _randomness.used_since(self._first_rngs)
        return {name: _randomness.GLOBAL_RNGS[name].save() for name in used}

    def _run(self, step: Callable[[], None]) -> None:
        """Keeps the dataset's draws repeatable, unless it runs beside the training loop."""
        if self._rngs is not None and self.may_seed:
            with _randomness.borrowed():
                _randomness.restore(self._rngs)
                try:
                    step()
                finally:
                    before, self._rngs = self._rngs, _randomness.save()
                    self._drew |= before != self._rngs
        elif (
            self._seeded or self._cursor.progress.batches or not (self.may_seed or self._in_worker)
        ):
            step()
        else:
            before = _randomness.save()
            step()
            self._cursor.note_draws(_randomness.used_since(before))

    def _read(self, outcome: Outcome) -> None:
        batching, rows = self._batching, self._cursor.next_rows()
        short = len(rows) < batching.global_size
        if not rows or (short and batching.drop_last):
            outcome.exhausted = True
            return
        size = len(self._own_rows)
        if size < batching.global_size and short and not batching.pad_last:
            raise batching.short_batch_error(len(rows))
        whole = size == batching.global_size
        own = rows if whole else [rows[row] for row in self._own_rows if row < len(rows)]
        outcome.samples = len(own)
        if batching.pad_last:
            batch = self._collate(own + rows[-1:] * (size - len(own)))
            outcome.batch = (batch, torch.arange(size) < len(own))
        else:
            outcome.batch = self._collate(own)


class _Cursor:
    """One copy's epoch: it finds the saved place, and describes the place after each batch."""

    def __init__(self, dataset: Any, size: int, opening: Opening, worker: int) -> None:
        self.progress = opening.progress
        self._dataset, self._size, self._worker = dataset, size, worker
        self._key, self._streams = opening.rng_key, stream_scope(opening.rng_key)
        self._restored = opening.restored and not opening.progress.batches
        self._samples: Any = iter(())
        self._must_replay = hugging_face.state_loses_rows(dataset)
        self._saves_dataset = has_own_state(dataset) and not self._must_replay
        self._saves_iterator = False

    def open(self) -> None:
        dataset, saved = self._dataset, self.progress
        has_state = saved.dataset_state is not None or saved.iterator_state is not None
        if saved.batches and not saved.ended and (self._must_replay or not has_state):
            self._replay(saved, saved.batches)
            return
        if saved.batches and not saved.ended and hugging_face.is_stream(dataset):
            self._replay(saved, 1)  # Its state does not say which data it belongs to.
        if saved.dataset_state is not None:
            dataset.load_state_dict(copy.deepcopy(saved.dataset_state))
        if self._restored:
            hugging_face.forget_loaded_state(dataset)
        if saved.ended:
            return
        self._iterate()
        if self._samples is dataset and saved.batches and saved.dataset_state is not None:
            dataset.load_state_dict(saved.dataset_state)  # Its `__iter__` may have rewound it.
        if saved.iterator_state is not None:
            self._samples.load_state_dict(saved.iterator_state)

    def next_rows(self) -> list[Any]:
        """The samples of a global batch, which are fewer only at the end."""
        before = self.progress
        if before.ended:
            return []
        rows = self._take(before.batches)
        if not rows and self._restored and self._saves_dataset:
            # It has resumed at the end of the last epoch, and begins this one only now.
            self._iterate()
            rows = self._take(before.batches)
        self._restored = False
        self.progress = Progress(
            before.batches + 1,
            len(rows) < self._size,
            copy.deepcopy(self._dataset.state_dict()) if self._saves_dataset else None,
            copy.deepcopy(self._samples.state_dict()) if self._saves_iterator else None,
            _with_checksums(before.checksums, before.batches + 1, rows),
            before.generators,
        )
        return rows

    def note_draws(self, generators: dict[str, Any]) -> None:
        if generators and not (self._saves_dataset or self._saves_iterator):
            known = self.progress.generators or {}
            self.progress = self.progress._replace(generators=generators | known)

    def _iterate(self) -> None:
        with self._streams, rng_scope(self._key):
            self._samples = iter(self._dataset)
        is_other = self._samples is not self._dataset
        self._saves_iterator = is_other and not self._must_replay and has_own_state(self._samples)

    def _take(self, batch: int) -> list[Any]:
        with self._streams, rng_scope(self._key.derive(self._worker, batch)):
            # Unlike `islice`, this does not call `__iter__`, which may rewind a dataset.
            return list(map(next, itertools.repeat(self._samples, self._size)))

    def _replay(self, saved: Progress, batches: int) -> None:
        """Reads the first batches again, and refuses other samples than they held before."""
        name = type(self._dataset).__name__
        found: Sequence[Sequence[int]] = ()
        hugging_face.forget_loaded_state(self._dataset)
        with progress(f"Replaying {name}", batches) as advance:
            self._iterate()
            for batch in range(batches):
                if len(rows := self._take(batch)) < self._size:
                    raise UsageError(
                        f"The state stands after {saved.batches * self._size} samples of {name}, "
                        f"which now has only {batch * self._size + len(rows)}. Restore the data, "
                        "or leave the state out."
                    )
                found = _with_checksums(found, batch + 1, rows)
                advance(1)
        if saved.checksums and not same_samples(saved.checksums[: len(found)], found):
            raise UsageError(
                f"{name} gives other samples than when the state was saved, so resuming would "
                "repeat some and lose others. Restore its data. If it shuffles, pass the loader a "
                "seed, or give the dataset state_dict() and load_state_dict()."
            )


def _with_checksums(earlier: Checksums, batch: int, rows: list[Any]) -> Checksums:
    # After a state that had none, later ones could not be told from the first.
    if batch.bit_count() != 1 or (batch > 1 and not earlier):
        return earlier
    return (*earlier, *map(checksums, rows[:: -(-len(rows) // _CHECKED_IN_BATCH) or 1]))


@contextlib.contextmanager
def _drawing_from(generators: dict[str, Any] | None) -> Iterator[None]:
    if not generators:
        yield
        return
    with _randomness.borrowed():
        _randomness.restore(generators)
        yield


def _distributed_place() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1
