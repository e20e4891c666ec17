"""What workers remember between batches: a dataset's own state, and their global generators.

Each worker process has its own copy of a map-style dataset, so a loader's state holds the state of
the original and of each copy that differs from it, as torchdata's does.
"""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from xla_data import _randomness
from xla_data._errors import UsageError
from xla_data._ops.dataset import Dataset
from xla_data._sources.jsonable import from_json, to_json
from xla_data._sources.protocol import Epoch
from xla_data._sources.state import is_stateful

ORIGINAL = -1
"""Stands for a worker's number where a thread reads the loader's own dataset ahead of the loop."""

WorkerStates = dict[int, dict[str, Any]]


def stateful_parts(dataset: Any) -> list[Any]:
    """The map-style datasets that have `state_dict`: this one, or those that it wraps."""
    if isinstance(dataset, IterableDataset):
        return []
    if is_stateful(dataset):
        return [dataset]
    inner: list[Any] = []
    if isinstance(dataset, Dataset):
        inner = [part for part in dataset._user_objects() if hasattr(part, "__len__")]
        inner = [part for part in inner if part is not dataset and not callable(part)]
    elif isinstance(dataset, Subset):
        inner = [dataset.dataset]
    elif isinstance(dataset, ConcatDataset):
        inner = dataset.datasets
    return list({id(part): part for one in inner for part in stateful_parts(one)}.values())


class StateReporter:
    """Runs in a worker. From step `rngs_from` on, it reports the global generators too.

    Persistent workers carry those into the next epoch, and they are too large for every batch.
    """

    def __init__(self, parts: list[Any], saved: WorkerStates, rngs_from: int | None) -> None:
        self._parts = parts
        self._saved = dict(saved)
        self._rngs_from = rngs_from
        self._number = ORIGINAL
        self._first_rngs: dict[str, Any] = {}

    def enter_worker(self, number: int) -> None:
        self._number, self._first_rngs = number, _randomness.save()
        saved = self._saved.get(number, {})
        _load(self._parts, saved.get("datasets"))
        _randomness.restore(saved.get("generators", {}))

    def report(self, step: int) -> tuple[int, dict[str, Any]]:
        state = snapshot(self._parts)
        if self._rngs_from is not None and step >= self._rngs_from:
            used = _randomness.used_since(self._first_rngs)
            state["generators"] = {name: _randomness.GLOBAL_RNGS[name].save() for name in used}
        return self._number, state


def begin_epoch(
    parts: list[Any],
    states: WorkerStates,
    epoch: Epoch,
    *,
    processes: int,
    reads_ahead: bool,
    persistent: bool,
    carries_generators: bool,
) -> StateReporter | None:
    """A reporter, if there will be anything to report. Drops from `states` what no longer holds.

    `carries_generators` says that a worker's random numbers go on from its batch before.
    """
    states.pop(ORIGINAL, None)
    if not processes:
        states.clear()
        if not (parts and reads_ahead):
            return None
        states[ORIGINAL] = snapshot(parts)
        return StateReporter(parts, {}, None)
    if not (persistent or epoch.start.step):
        states.clear()
    # Each worker's last batch of the epoch is among these.
    last = None if epoch.steps is None else epoch.steps - processes
    rngs_from = last if persistent and carries_generators else None
    return StateReporter(parts, states, rngs_from) if parts or rngs_from is not None else None


def snapshot(parts: list[Any]) -> dict[str, Any]:
    return {"datasets": [copy.deepcopy(part.state_dict()) for part in parts]} if parts else {}


def save_workers(parts: list[Any], states: WorkerStates, count: int) -> dict[str, Any]:
    """The JSON-safe form of `count` workers' states. Empty if there is nothing to remember."""
    saved = to_json(states.get(ORIGINAL) or snapshot(parts))
    copies = {}
    for number in sorted(states.keys() - {ORIGINAL}):
        state = to_json(states[number])
        if own := {key: value for key, value in state.items() if value and value != saved.get(key)}:
            copies[str(number)] = own
    return {**saved, "count": count, "copies": copies} if copies else saved


def saved_copies(parts: list[Any], saved: dict[str, Any], count: int) -> WorkerStates:
    """The states for `count` workers to start from, or an error if they do not fit."""
    if len(saved.get("datasets", parts)) != len(parts):
        raise UsageError(
            f"The state holds the states of {len(saved['datasets'])} datasets, and this loader has "
            f"{len(parts)} with a state_dict(). Build the dataset as it was."
        )
    copies = {int(number): from_json(state) for number, state in saved.get("copies", {}).items()}
    if saved.get("count", count) == count:
        return copies
    if any("datasets" in state for state in copies.values()):
        raise UsageError(
            f"The state holds a state of {type(parts[0]).__name__} for each of {saved['count']} "
            f"worker processes, and this loader has {count}. Pass num_workers={saved['count']}."
        )
    return {}


def restore_original(parts: list[Any], saved: dict[str, Any]) -> None:
    _load(parts, from_json(saved.get("datasets")))


def _load(parts: list[Any], states: list[Any] | None) -> None:
    if states is not None:
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
