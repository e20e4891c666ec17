"""Tasks from a torch sampler, drawn as torch's loader draws them.

A sampler may use the global generators, as may the training loop. So it runs on the user's thread,
and each index is drawn within the same call as under torch's loader.
"""

import copy
import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from xla_data import _randomness
from xla_data._devices.backend import find_rank
from xla_data._errors import UsageError
from xla_data._ops.dataset import Dataset
from xla_data._order.permutation import derive_seed
from xla_data._sources.batching import Batching
from xla_data._sources.content import content_of
from xla_data._sources.jsonable import from_json, to_json
from xla_data._sources.planned import DatasetReader, identity
from xla_data._sources.protocol import (
    Collate,
    Epoch,
    Outcome,
    Reader,
    Source,
    Start,
    Task,
    WorkerLayout,
    known_length,
)
from xla_data._sources.state import State, require_same
from xla_data._torch_compat.readers import reader_for
from xla_data._torch_compat.samplers import Samplers
from xla_data._torch_compat.saved_generators import SavedGenerators


class SampledSource(Source):
    def __init__(
        self, dataset: Any, samplers: Samplers, batching: Batching, *, seeded: bool
    ) -> None:
        super().__init__(dataset, batching)
        self._samplers = samplers
        self._seeded = seeded
        self._epoch_at_load: int | None = None
        self._seeds = samplers.initial_seeds()
        is_mixture = isinstance(dataset, Dataset) and dataset._identity().get("kind") == "mix"
        self._rotates = is_mixture and samplers.ignores_samples
        self._globals = SavedGenerators()
        if samplers.seeds_itself:
            self._globals.names.add("torch")

    def reader(self, collate_fn: Collate) -> Reader:
        batched, rank = self._samplers.batched, self._samplers.rank or 0
        reader = reader_for(self._dataset, batched, rank, collate_fn, seeded=self._seeded)
        if isinstance(reader, DatasetReader):
            reader.rotates = self._rotates
        return reader

    def open(self, start: Start, workers: WorkerLayout) -> Epoch:
        if isinstance(self._dataset, Dataset) and self._dataset._is_scheduled:
            raise UsageError(
                "The dataset is a mixture with a schedule, which a sampler would not follow. "
                "Leave the sampler out, and pass shuffle and global_batch_size."
            )
        saved_epochs = (start.cursor or {}).get("sampler_epoch"), self._epoch_at_load
        if start.cursor and self._samplers.epoch not in saved_epochs:
            # The user has moved the sampler on, and so has left the state's epoch.
            start = Start(start.seed, start.epoch + (start.step > 0))
        if workers.num_workers and not (self._seeded or self._samplers.generator):
            self._globals.names.add("torch")  # It seeds the workers.
        return _SampledEpoch(start, workers, self._samplers, self._batching, self._globals)

    def steps(self) -> int:
        return len(self._samplers.outer)

    def settings(self) -> dict[str, Any]:
        samplers, batching = self._samplers, self._batching
        return {
            "kind": "sampler",
            "dataset": identity(self._dataset),
            "batch_size": batching.size or samplers.attribute("batch_size"),
            "shuffle": batching.shuffle,
            "drop_last": batching.drop_last,
            "pad_last": batching.pad_last,
            "sampler": samplers.settings(),
            **({"rotates": True} if self._rotates else {}),
        }

    def content_digest(self) -> str | None:
        return content_of(self._dataset)

    def set_epoch(self, epoch: int) -> None:
        self._samplers.set_epoch(epoch)
        super().set_epoch(epoch)

    def owner(self) -> dict[str, Any]:
        rank, world_size = find_rank()
        shards_itself = self._samplers.rank is not None
        return {} if world_size == 1 or shards_itself else {"rank": rank, "seeds": self._seeds}

    def check(self, state: State) -> None:
        # A state of release 0.1 keeps its order, which does not rotate.
        require_same({**state.settings, "rotates": None}, {**self.settings(), "rotates": None})
        ours, saved = self.owner(), state.cursor
        theirs = state.workers.get("owner", ours)
        own_order = any(map(saved.get, ("generators", "at_open", "at_first", "sampler_state")))
        if ours and own_order and all(theirs[key] != ours[key] for key in ours):
            raise UsageError(
                f"This is the state of rank {theirs['rank']}, whose sampler was seeded apart from "
                f"that of rank {ours['rank']}, so both would now draw the same samples. Load each "
                "rank's own state, or a list of all ranks' states."
            )

    def merge(self, states: Sequence[State]) -> State:
        """Each rank's sampler is its own, so each takes the state that it saved."""
        if len(states) == 1:
            return states[0]
        rank, world_size = self._samplers.rank, self._samplers.world_size
        if rank is None or world_size is None or len(states) == find_rank()[1]:
            rank, world_size = find_rank()
        if len(states) != world_size:
            raise UsageError(
                f"These are the states of {len(states)} ranks, and the job has {world_size}. A "
                "sampler resumes only on as many ranks as before; global_batch_size has no such "
                "limit."
            )
        return states[rank]

    def empty_error(self, required: bool) -> UsageError | None:
        # A sampler may well leave one rank without samples.
        dataset, batching = self._dataset, self._batching
        too_small = isinstance(dataset, Dataset) and (batching.drop_last or not len(dataset))
        return super().empty_error(required or too_small)

    def idle_cursor(self) -> dict[str, Any]:
        samplers = self._samplers
        cursor = {
            "sampler_epoch": samplers.epoch,
            "generators": _randomness.save(samplers.own_rngs()),
            "global": self._globals.states(),
        }
        if samplers.stateful is not None:
            cursor["sampler_state"] = samplers.stateful.state_dict()
        return to_json(cursor)

    def restore(self, state: State) -> None:
        """Leaves the samplers as the interrupted pass did, since the user may go on from there."""
        samplers, saved = self._samplers, from_json(state.cursor)
        if (epoch := saved.get("sampler_epoch")) is not None:
            samplers.set_epoch(epoch)
        ended = _has_ended(samplers, saved, state.step)
        if "sampler_state" in saved:
            samplers.load_state(saved["sampler_state"], at_end=ended or not state.step)
        _randomness.restore(saved.get("generators", {}), samplers.own_rngs())
        if ended and samplers.stateful is None:
            # A sampler may draw, or count the epoch, as it runs out.
            with _reopened(samplers, saved) as keys:
                deque(keys, maxlen=0)
        self._globals.load(saved.get("global", {}))
        self._epoch_at_load = samplers.epoch
        self._rotates = state.settings.get("rotates", False)


class _SampledEpoch(Epoch):
    def __init__(
        self,
        start: Start,
        workers: WorkerLayout,
        samplers: Samplers,
        batching: Batching,
        global_rngs: SavedGenerators,
    ) -> None:
        super().__init__(start, 0, known_length(samplers.outer))
        self._samplers = samplers
        self._pad_to = batching.size if batching.pad_last else None
        self._from_shuffle = batching.shuffle
        self._globals = global_rngs
        self._own_rngs = samplers.own_rngs()
        self._rngs = {**_randomness.GLOBAL_RNGS, **self._own_rngs}
        self._sampler_epoch = samplers.epoch
        self._period = samplers.period() if self.steps is None else None
        # A task with the sampler's state after it, then the sampler's error or None for its end.
        self._drawn: SimpleQueue[tuple[Task, Any] | Exception | None] = SimpleQueue()
        self._in_flight: deque[tuple[Task, Any]] = deque()
        self._step = start.step
        self._ended = False
        self._saved = saved = from_json(start.cursor or {})
        # The generators that the sampler used as it was opened and as it gave its first indices,
        # as they were before that.
        self._at_open: dict[str, Any] = saved.get("at_open", {})
        self._at_first: dict[str, Any] | None = saved.get("at_first")
        self._first: tuple[Task | None, Any] = None, saved.get("sampler_state")
        if "base_seed" in saved:
            self.base_seed = saved["base_seed"]
            if start.step:  # Or the workers would repeat the epoch's first random numbers.
                self.base_seed = derive_seed(self.base_seed, start.step) >> 1
            self._sampler_epoch = saved["sampler_epoch"]
            self._keys = self._resume()
        else:
            self._first = None, samplers.state()
            with global_rngs.in_place():
                self._keys, self._step = self._open(workers), 0
            for _ in range(start.step):  # A framework skips these.
                self._first = self._draw_one() or self._first
            self._step = start.step

    def draw(self, count: int) -> None:
        while self._step < self.start.step + count and not self._ended:
            try:
                drawn: Any = self._draw_one()
            except Exception as error:
                drawn = error
            self._ended = not isinstance(drawn, tuple)
            self._drawn.put(drawn)

    def next_task(self, seconds: float) -> Task | None:
        if not seconds and self._drawn.empty():
            return None
        try:
            drawn = self._drawn.get(timeout=seconds or None)
        except Empty:
            return None
        if not isinstance(drawn, tuple):
            raise drawn or StopIteration
        self._in_flight.append(drawn)
        return drawn[0]

    def collect(self, task: Task, outcome: Outcome) -> None:
        outcome.progress = self._in_flight.popleft()

    def cursor(self, progress: Any) -> dict[str, Any]:
        if progress is None and "base_seed" in self._saved:
            return to_json(self._saved)
        samplers, (task, sampler_state) = self._samplers, progress or self._first
        cursor: dict[str, Any] = {
            "sampler_epoch": self._sampler_epoch,
            "base_seed": self.base_seed,
            "at_open": self._at_open,
            "at_first": self._origin(),
            "generators": _randomness.save(self._own_rngs),
            "global": self._globals.states(),
        }
        if samplers.stateful is not None:
            cursor["sampler_state"] = sampler_state
        if task is not None:
            keys = task.keys if task.mask is None else task.keys[: np.count_nonzero(task.mask)]
            if samplers.stateful is None:
                cursor["check"] = [samplers.rank, _checksum(keys)]
            elif type(samplers.outer) is BatchSampler and len(keys) < samplers.outer.batch_size:
                cursor["ended"] = True  # Its state may already be that of the next epoch.
        return to_json(cursor)

    def epochs_begun(self, step: int) -> int:
        return max(1, -(-step // self._period)) if self._period else 1

    def close(self) -> None:
        self._ended = True
        self._keys = iter(())

    def _open(self, workers: WorkerLayout) -> Iterator[Any]:
        samplers = self._samplers
        if workers.seed is None and workers.num_workers:
            iter(samplers.outer)  # With workers torch opens it twice, and a sampler can tell.
            self.base_seed = _randomness.draw_seed(samplers.generator)
        self._sampler_epoch = samplers.epoch
        before = _randomness.save(self._rngs)
        keys = samplers.open(self._from_shuffle)
        self._at_open = _randomness.used_since(before, self._rngs)
        if workers.seed is not None:
            self.base_seed = workers.seed
        elif not workers.num_workers:
            self.base_seed = _randomness.draw_seed(samplers.generator)
        return keys

    def _draw_one(self) -> tuple[Task, Any] | None:
        samplers, step, end = self._samplers, self._step, object()
        keys: Any
        if step:
            keys = next(self._keys, end)
        else:
            with self._globals.in_place():
                before = _randomness.save(self._rngs)
                keys = next(self._keys, end)
                if self._at_first is None:
                    own = {name: before[name] for name in self._own_rngs}
                    self._at_first = _randomness.used_since(before, self._rngs) | own
            used = {*self._at_open, *self._at_first}
            self._globals.names.update(used.intersection(_randomness.GLOBAL_RNGS))
        if keys is end:
            return None
        if not samplers.batched:
            keys = [keys]
        elif type(samplers.outer) is not BatchSampler and isinstance(keys, list | np.ndarray):
            keys = keys.copy()  # The sampler may refill it before a worker has looked.
        mask = None
        if self._pad_to is not None:
            mask = np.arange(max(self._pad_to, len(keys))) < len(keys)
            if missing := len(mask) - len(keys):
                keys = keys if isinstance(keys, list) else keys.tolist()
                keys = keys + keys[-1:] * missing
        self._step += 1
        # One pass over a sampler that repeats for ever spans many epochs of random transforms.
        epoch = self.start.epoch + (step // self._period if self._period else 0)
        return Task(self.start.seed, epoch, step, keys, mask), samplers.state()

    def _origin(self) -> dict[str, Any]:
        """What the first draw starts from, with torch's whole generator cut down to one seed."""
        origin = self._at_first
        if origin is None:
            origin = _randomness.save(self._own_rngs)
            if self._samplers.seeds_itself:
                with self._globals.in_place():
                    origin["torch"] = _randomness.GLOBAL_RNGS["torch"].save()
        if not (self._samplers.seeds_itself and "torch" in origin):
            return origin
        generator = torch.Generator()
        _randomness.torch_rng(generator).restore(origin["torch"])
        rest = {name: state for name, state in origin.items() if name != "torch"}
        return {**rest, "seed": _randomness.draw_seed(generator)}

    def _resume(self) -> Iterator[Any]:
        """Draws the epoch's first indices again, reading nothing and sparing the generators."""
        samplers, saved, step = self._samplers, self._saved, self.start.step
        if _has_ended(samplers, saved, step):
            return iter(())
        if samplers.stateful is not None and step:
            samplers.stateful.load_state_dict(copy.deepcopy(saved["sampler_state"]))
        skip = 0 if samplers.stateful is not None else step
        with _reopened(samplers, saved) as keys:
            if not skip:
                return itertools.chain(list(itertools.islice(keys, 1)), keys)
            last = next(itertools.islice(keys, skip - 1, None), None)
        rank, checksum = saved.get("check", (None, None))
        repeats = last is not None and checksum == _checksum(last if samplers.batched else [last])
        if rank == samplers.rank and not repeats:
            raise UsageError(
                f"{type(samplers.all[-1]).__name__} does not repeat the order that the state "
                f"was saved from: its batch {step - 1} differs. Seed it as before, or "
                "give it state_dict() and load_state_dict(), or replace it with shuffle and seed."
            )
        return keys


def _has_ended(samplers: Samplers, saved: dict[str, Any], step: int) -> bool:
    """Whether a state was saved inside the loop, after the epoch's last batch."""
    return "base_seed" in saved and ("ended" in saved or step == known_length(samplers.outer))


@contextmanager
def _reopened(samplers: Samplers, saved: dict[str, Any]) -> Iterator[Iterator[Any]]:
    """The saved epoch's keys from the top, with the generators as they were then."""
    rngs = {**_randomness.GLOBAL_RNGS, **samplers.own_rngs()}
    origin = dict(saved["at_first"])
    sampler = samplers.seeded_with(origin.pop("seed")) if "seed" in origin else samplers.outer
    with _randomness.borrowed():
        _randomness.restore(saved["at_open"], rngs)
        keys = iter(sampler)
        _randomness.restore(origin, rngs)
        yield keys


def _checksum(keys: Any) -> int | None:
    """None for keys that are neither numbers nor text, whose form may differ from run to run."""
    try:
        array = np.asarray(keys)
    except (TypeError, ValueError):
        return None
    return zlib.crc32(array.tobytes()) if array.dtype.kind in "iuUS" else None
