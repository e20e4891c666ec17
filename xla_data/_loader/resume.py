"""Makes a loader's state, and puts a loader where a state says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import RandomSampler, SequentialSampler

from xla_data._sources.content import require_same_content
from xla_data._sources.protocol import Start
from xla_data._sources.state import State, require_same
from xla_data._torch_compat import worker_state


@dataclass(frozen=True)
class Loaded:
    """What a loader remembers of the last states that it was given."""

    states: list[State]
    own: State
    """This rank's, made from those."""
    start: Start


def save(loader: Any) -> State:
    source, position, idle = loader._source(), loader._position, loader._idle
    here = position.here()
    workers = worker_state.save_workers(loader._stateful_parts(), idle.states, loader.num_workers)
    if idle.base_seed is not None:
        workers["seed"] = idle.base_seed
    if owner := source.owner():
        workers["owner"] = owner
    progress = {"pass": position.pass_number, "steps": position.pass_steps}
    return State(
        here.epoch,
        here.step,
        here.seed,
        source.settings(),
        here.cursor or {},
        loader._content,
        workers,
        {} if position.steps is None else progress,
    )


def load(loader: Any, given: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
    several = isinstance(given, list | tuple) and len(given) > 0
    states = [State.from_dict(each) for each in (given if several else [given])]
    is_wrapper = loader._ours is not None and loader._ours is not loader.dataset
    if is_wrapper and states[0].settings.get("kind") == "sampler":
        _shuffle_as_torch(loader)
    loader._source()
    _restore(loader, states)


def follow_rank(loader: Any) -> None:
    """All ranks' states may have been loaded before the job was launched, and the rank known."""
    loaded = loader._loaded
    if loaded and len(loaded.states) > 1 and loader._position.start is loaded.start:
        _restore(loader, loaded.states)


def _restore(loader: Any, states: list[State]) -> None:
    """Checks all that it can before it changes anything."""
    position, parts = loader._position, loader._stateful_parts()
    source = position.source
    saved = source.merge(states)
    if loader._given["seed"] is not None:
        require_same({"seed": saved.seed}, {"seed": position.start.seed})
    source.check(saved)
    vars(loader).pop("_content", None)
    require_same_content(saved.content, loader._content)
    copies = worker_state.saved_copies(parts, saved.workers, loader.num_workers)

    source.restore(saved)
    worker_state.restore_original(parts, saved.workers)
    if loader.persistent_workers or parts:
        loader.close()  # What the workers remember belongs to the position that was left.
    loader._idle.states, loader._idle.base_seed = copies, saved.workers.get("seed")
    start = Start(saved.seed, saved.epoch, saved.step, saved.cursor)
    loader._loaded = Loaded(states, saved, start)
    if saved.progress or position.steps is None:
        done = saved.progress.get("steps", 0)
    else:
        done = source.steps_before(start)
    position.jump(start, saved.progress.get("pass", 0), done)


def _shuffle_as_torch(loader: Any) -> None:
    """For a state of release 0.1, which read a `Subset` of our datasets by torch's samplers."""
    if loader.sampler is loader._epoch_sampler and not loader._batching.sharded:
        shuffled = RandomSampler(loader.dataset, generator=loader.generator)
        in_order = SequentialSampler(loader.dataset)
        loader._install_sampler(shuffled if loader._batching.shuffle else in_order)
