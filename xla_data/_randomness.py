"""The global random generators of torch, NumPy and Python, which users' datasets draw from."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class GlobalRng(NamedTuple):
    """One generator. Its saved states compare with `==`."""

    save: Callable[[], Any]
    restore: Callable[[Any], object]


def torch_rng(generator: torch.Generator) -> GlobalRng:
    return GlobalRng(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def rng_of(generator: Any) -> GlobalRng:
    """For a generator of torch, NumPy or `random` that a sampler holds."""
    if isinstance(generator, torch.Generator):
        return torch_rng(generator)
    if isinstance(generator, random.Random):
        return GlobalRng(generator.getstate, generator.setstate)
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    # As text, since the arrays in a state do not compare with `==`.
    return GlobalRng(
        lambda: json.dumps(bits.state, default=np.ndarray.tolist),
        lambda state: setattr(bits, "state", json.loads(state)),
    )


def _save_numpy() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    if isinstance(state, dict):  # The user has replaced the Mersenne Twister.
        return (state,)
    return (state[0], state[1].tobytes(), *state[2:])


def _restore_numpy(state: Any) -> None:
    if len(state) == 1:
        np.random.set_state(state[0])
    else:
        name, key, *rest = state
        whole: Any = (name, np.frombuffer(key, np.uint32), *rest)
        np.random.set_state(whole)


GLOBAL_RNGS = {
    "torch": torch_rng(torch.default_generator),
    "numpy": GlobalRng(_save_numpy, _restore_numpy),
    "python": GlobalRng(random.getstate, random.setstate),
}
_SEEDERS: dict[str, Callable[[int], object]] = {
    "torch": torch.default_generator.manual_seed,
    "numpy": lambda seed: np.random.seed(seed >> 31),
    "python": lambda seed: random.seed(seed + 1),
}


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Takes from the generator just what torch's loader and samplers take for a seed."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def save(rngs: Mapping[str, GlobalRng] = GLOBAL_RNGS) -> dict[str, Any]:
    return {name: one.save() for name, one in rngs.items()}


def restore(states: Mapping[str, Any], rngs: Mapping[str, GlobalRng] = GLOBAL_RNGS) -> None:
    for name, state in states.items():
        rngs[name].restore(state)


def used_since(
    states: Mapping[str, Any], rngs: Mapping[str, GlobalRng] = GLOBAL_RNGS
) -> dict[str, Any]:
    """Those of the saved states that their generators have left."""
    return {name: state for name, state in states.items() if rngs[name].save() != state}


def reseed(seed: int, names: Iterable[str] = GLOBAL_RNGS) -> None:
    """Seeds the generators from 63 bits, each differently, since all three are the same twister."""
    for name in names:
        _SEEDERS[name](seed)


@contextmanager
def borrowed() -> Iterator[set[str]]:
    """Puts back on exit the global generators that were used, and adds their names to the set."""
    states = save()
    names: set[str] = set()
    try:
        yield names
    finally:
        used = used_since(states)
        restore(used)
        names.update(used)
