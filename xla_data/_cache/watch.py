"""Notices a source whose attributes were assigned after the cache took its key."""

from typing import Any

from xla_data._errors import StaleCacheError
from xla_data._fingerprint.keys import survey
from xla_data._ops.contract import BaseDataset
from xla_data._ops.mutation import effects_of_reading


class SourceWatch:
    """Taking the key again may be slow, so it does so only once an attribute is another object."""

    def __init__(self, dataset: BaseDataset | None = None, code_digest: str = "") -> None:
        self._dataset, self._code_digest = dataset, code_digest
        self._attributes = self._snapshot()

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceWatch, ()  # The process that made the cache does the watching.

    def check(self) -> None:
        for owner, name, value in self._attributes:
            if vars(owner).get(name) is not value and self._dataset is not None:
                if survey(self._dataset._fingerprint).code_digest != self._code_digest:
                    raise StaleCacheError(
                        f"{type(owner).__name__}.{name} was changed after its CachedDataset was "
                        "made, so stored and new samples would differ. Make the CachedDataset "
                        "after the change, or apply what varies with cached.map(fn)."
                    )
                self._attributes = self._snapshot()
                return

    def _snapshot(self) -> list[tuple[Any, str, Any]]:
        owners = self._dataset._user_objects() if self._dataset is not None else []
        return [
            (owner, name, value)
            for owner in owners
            for working_state in [effects_of_reading(type(owner)).assigned]
            for name, value in getattr(owner, "__dict__", {}).items()
            if name not in working_state
        ]
