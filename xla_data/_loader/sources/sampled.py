"""Tasks from a torch sampler, drawn as torch's loader draws them.

A sampler may use the global generators, as may the training loop. So it runs on the user's thread,
and each index is drawn within the same call as under torch's loader.
"""

import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from xla_data import _randomness
from xla_data._errors import UsageError
from xla_data._loader.arguments import Batching
from xla_data._loader.jsonable import from_json, to_json
from xla_data._loader.sources.base import Crew, Schedule, Start, TaskQueue, known_length
from xla_data._loader.sources.indexed import IndexedSource
from xla_data._loader.sources.samplers import Samplers
from xla_data._loader.state import State
from xla_data._loader.task import Outcome, Task
from xla_data._order.permutation import derive_seed


class SampledSource(IndexedSource):
    def __init__(self, dataset: Any, samplers: Samplers, batching: Batching, seeded: bool) -> None:
        rank = samplers.attribute("rank") or 0
        super().__init__(dataset, batched=samplers.batched, rank=rank, seeded=seeded)
        self._samplers = samplers
        self._batching = batching

    def open(self, start: Start, crew: Crew) -> Schedule:
        samplers = self._samplers
        if start.cursor and start.cursor.get("sampler_epoch") != samplers.epoch:
            start = Start(start.seed, start.epoch)  # The user has moved the sampler on.
        return _SampledSchedule(start, crew, samplers, self._batching)

    def settings(self) -> dict[str, Any]:
        samplers, batching = self._samplers, self._batching
        return {
            "kind": "sampler",
            "dataset": self._identity(),
            "batch_size": batching.size or samplers.attribute("batch_size"),
            "shuffle": batching.shuffle,
            "drop_last": batching.drop_last,
            "pad_last": batching.pad_last,
            "sampler": {
                "type": type(samplers.all[-1]).__name__,
                "num_replicas": samplers.attribute("num_replicas"),
                "generators": list(samplers.own_rngs()),
            },
        }

    def idle_cursor(self) -> dict[str, Any]:
        samplers = self._samplers
        cursor = {
            "sampler_epoch": samplers.epoch,
            "generators": _randomness.save(samplers.own_rngs()),
        }
        if samplers.stateful is not None:
            cursor["sampler_state"] = samplers.stateful.state_dict()
        return to_json(cursor)

    def restore(self, state: State) -> None:
        super().restore(state)
        if (epoch := state.cursor.get("sampler_epoch")) is not None:
            self._samplers.set_epoch(epoch)
        cursor = from_json(state.cursor)
        _randomness.restore(cursor.get("generators", {}), self._samplers.own_rngs())
        if "base_seed" not in cursor and "sampler_state" in cursor:
            self._samplers.stateful.load_state_dict(cursor["sampler_state"])


class _SampledSchedule(Schedule):
    def __init__(self, start: Start, crew: Crew, samplers: Samplers, batching: Batching) -> None:
        super().__init__(start, 0, known_length(samplers.outer))
        self._samplers = samplers
        self._pad_to = batching.size if batching.pad_last else None
        self._from_shuffle = batching.shuffle
        self._rngs = {**_randomness.GLOBAL_RNGS, **samplers.own_rngs()}
        self._epoch = samplers.epoch
        self._tasks = TaskQueue()
        self._drawn = 0
        self._ended = False
        self._states: dict[int, Any] = {}
        self._last: Task | None = None
        self._saved = from_json(start.cursor or {})
        # The generators that the sampler used as it was opened and as it gave its first indices,
        # as they were before that.
        self._at_open: dict[str, Any] = self._saved.get("at_open", {})
        self._at_first: dict[str, Any] | None = self._saved.get("at_first")
        if "base_seed" in self._saved:
            self.base_seed = self._saved["base_seed"]
            if start.step:  # Or the workers would repeat the epoch's first random numbers.
                self.base_seed = derive_seed(self.base_seed, start.step) >> 1
            self._keys = self._resume()
        else:
            self._keys = self._open(crew)

    def draw(self, ahead: int) -> None:
        while self._drawn < ahead and not self._ended:
            try:
                self._tasks.put(self._task(self._next_keys()))
            except Exception as error:
                self._ended = True
                self._tasks.end(error)
            self._drawn += 1

    def take(self, seconds: float) -> Task | None:
        return self._tasks.take(seconds)

    def wake(self) -> None:
        self._tasks.wake()

    def handed(self, task: Task, outcome: Outcome) -> None:
        self.step = task.step + 1
        self._last = task
        self._states.pop(task.step, None)

    def cursor(self) -> dict[str, Any]:
        if self._last is None and "base_seed" in self._saved:
            return to_json(self._saved)
        samplers = self._samplers
        cursor: dict[str, Any] = {"sampler_epoch": self._epoch, "base_seed": self.base_seed}
        cursor |= {"at_open": self._at_open, "at_first": self._origin()}
        if samplers.stateful is not None:
            cursor["sampler_state"] = self._states[self.step]
        elif self._last is not None:
            keys, mask = self._last.keys, self._last.mask
            real = keys if mask is None else keys[: np.count_nonzero(mask)]
            cursor["check"] = [samplers.attribute("rank"), _checksum(real)]
        return to_json(cursor)

    def close(self) -> None:
        self._ended = True
        self._keys = iter(())

    def _open(self, crew: Crew) -> Iterator[Any]:
        samplers = self._samplers
        if samplers.stateful is not None:
            self._states[0] = copy.deepcopy(samplers.stateful.state_dict())
        if crew.seed is None and crew.num_workers:
            iter(samplers.outer)  # With workers torch opens it twice, and a sampler can tell.
            self.base_seed = _randomness.draw_seed(samplers.generator)
        self._epoch = samplers.epoch
        before = _randomness.save(self._rngs)
        keys = samplers.open(self._from_shuffle)
        self._at_open = _randomness.used_since(before, self._rngs)
        if crew.seed is not None:
            self.base_seed = crew.seed
        elif not crew.num_workers:
            self.base_seed = _randomness.draw_seed(samplers.generator)
        return keys

    def _next_keys(self) -> Any:
        if self._drawn or self.start.step:
            return next(self._keys)
        before = _randomness.save(self._rngs)
        try:
            keys = next(self._keys)
        except StopIteration:
            if "sampler_state" not in self._saved:
                raise
            # The state was taken between passes, and this sampler still stood at the end.
            self._keys = iter(self._samplers.outer)
            keys = next(self._keys)
        if self._at_first is None:
            own = {name: before[name] for name in before.keys() - _randomness.GLOBAL_RNGS.keys()}
            self._at_first = _randomness.used_since(before, self._rngs) | own
        return keys

    def _task(self, keys: Any) -> Task:
        start, samplers = self.start, self._samplers
        step = start.step + self._drawn
        if samplers.stateful is not None:
            self._states[step + 1] = copy.deepcopy(samplers.stateful.state_dict())
        if not samplers.batched:
            keys = [keys]
        elif type(samplers.outer) is not BatchSampler and isinstance(keys, list | np.ndarray):
            keys = keys.copy()  # The sampler may refill it before a worker has looked.
        mask = None
        if self._pad_to is not None:
            mask = np.arange(self._pad_to) < len(keys)
            if missing := self._pad_to - len(keys):
                keys = keys if isinstance(keys, list) else keys.tolist()
                keys = keys + keys[-1:] * missing
        return Task(start.seed, start.epoch, step, keys, mask)

    def _origin(self) -> dict[str, Any]:
        """What the first draw starts from, with torch's whole generator cut down to one seed."""
        origin = self._at_first
        if origin is None:
            origin = _randomness.save(self._samplers.own_rngs())
            if self._samplers.seeds_itself:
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
        if self.steps is not None and step >= self.steps and samplers.stateful is not None:
            samplers.stateful.load_state_dict(saved["sampler_state"])
            return iter(())
        origin = dict(self._at_first or {})
        sampler = samplers.seeded_with(origin.pop("seed")) if "seed" in origin else samplers.outer
        if samplers.stateful is not None:
            samplers.stateful.load_state_dict(saved["sampler_state"])
            self._states[step] = saved["sampler_state"]
        skip = 0 if samplers.stateful is not None else step
        with _randomness.borrowed():
            _randomness.restore(self._at_open, self._rngs)
            keys = iter(sampler)
            _randomness.restore(origin, self._rngs)
            last = None
            for _ in range(skip):
                last = next(keys, None)
            if not skip:
                keys = _started(keys)
        rank, checksum = saved.get("check", (None, None))
        if skip and rank == samplers.attribute("rank"):
            self._verify(last, checksum)
        return keys

    def _verify(self, last: Any, checksum: int | None) -> None:
        if last is None or checksum != _checksum(last if self._samplers.batched else [last]):
            raise UsageError(
                f"{type(self._samplers.all[-1]).__name__} does not repeat the order that the state "
                f"was saved from: its batch {self.start.step - 1} differs. Seed it as before, or "
                "give it state_dict() and load_state_dict(), or replace it with shuffle and seed."
            )


def _started(keys: Iterator[Any]) -> Iterator[Any]:
    """The same keys, the first of them drawn now."""
    return itertools.chain(list(itertools.islice(keys, 1)), keys)


def _checksum(keys: Any) -> int | None:
    """None for keys that are neither numbers nor text, whose form may differ from run to run."""
    try:
        array = np.asarray(keys)
    except (TypeError, ValueError):
        return None
    return zlib.crc32(array.tobytes()) if array.dtype.kind in "iuUS" else None
