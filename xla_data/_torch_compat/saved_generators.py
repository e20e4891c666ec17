"""Keeps later epochs exact for a sampler that draws from the global generators.

Those belong to the user, so loading a state does not set them. The sampler gets the saved states in
their place, until the program itself draws from them, seeds them or restores them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xla_data import _randomness
from xla_data._devices.backend import find_rank


class SavedGenerators:
    def __init__(self) -> None:
        self.names: set[str] = set()
        """Of the global generators on which the loader's batches depend."""
        self._saved: dict[str, Any] = {}
        self._users: dict[str, Any] = {}

    def load(self, saved: dict[str, Any]) -> None:
        self.names.update(saved)
        self._users = {name: _randomness.GLOBAL_RNGS[name].save() for name in saved}
        self._saved = {name: state for name, state in saved.items() if state != self._users[name]}

    def states(self) -> dict[str, Any]:
        with self.in_place():
            names = sorted(self.names) if _is_alone() else []
            return {name: _randomness.GLOBAL_RNGS[name].save() for name in names}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        users = {name: self._users[name] for name in self._saved if _is_alone()}
        for name in _randomness.used_since(users):
            del users[name]
        _randomness.restore({name: self._saved[name] for name in users})
        try:
            yield
        finally:
            self._saved = {name: _randomness.GLOBAL_RNGS[name].save() for name in users}
            _randomness.restore(users)


def _is_alone() -> bool:
    """Ranks may need one order, and would part if only some of them touched their generators."""
    return find_rank()[1] == 1
