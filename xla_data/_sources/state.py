"""The format of `DataLoader.state_dict()`, and the checks that a saved state must pass."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_data._errors import UsageError

VERSION = 2

_FIELDS = {"epoch": int, "step": int, "seed": int, "settings": Mapping, "cursor": Mapping}
_OPTIONAL_FIELDS = {"content": str, "workers": Mapping, "progress": Mapping}
# torch.distributed.checkpoint loads only the keys that a fresh loader's state has, at any depth.
_AS_TEXT = ("cursor", "workers", "progress")


@dataclass(frozen=True)
class State:
    epoch: int
    step: int
    """Batches of this epoch that were delivered."""
    seed: int
    settings: dict[str, Any]
    """What a loader must have in common with this one to take up its position."""
    cursor: dict[str, Any]
    """Whatever else a source without a plan needs to find its place."""
    content: str | None = None
    """A digest of the data, where the dataset has one. Version 1 has none of the last three."""
    workers: dict[str, Any] = field(default_factory=dict)
    """The states of map-style datasets, and the seed and generators of persistent workers."""
    progress: dict[str, int] = field(default_factory=dict)
    """Under `steps`, the number of the "pass" and how many of its "steps" were delivered."""

    def to_dict(self) -> dict[str, Any]:
        texts = {name: json.dumps(getattr(self, name), separators=(",", ":")) for name in _AS_TEXT}
        return {"version": VERSION, **vars(self), "settings": copy.deepcopy(self.settings), **texts}

    @staticmethod
    def from_dict(saved: Any) -> "State":
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if not isinstance(version, int) or version < 1:
            raise UsageError(
                f"{saved!r:.80} is not the state of an xla_data.DataLoader. Pass what its "
                "state_dict() returned."
            )
        if version > VERSION:
            raise UsageError(
                f"This loader state has format version {version}, and this xla_data reads up to "
                f"version {VERSION}. Upgrade xla_data."
            )
        saved = dict(saved)
        for name in _AS_TEXT:
            if isinstance(saved.get(name), str):
                with contextlib.suppress(ValueError):
                    saved[name] = json.loads(saved[name])
        for name, kind in _FIELDS.items():
            value = saved.get(name)
            if not isinstance(value, kind) or (name in ("epoch", "step") and saved[name] < 0):
                raise damaged(f"its {name!r} is {value!r:.80}")
        present = [name for name in _OPTIONAL_FIELDS if saved.get(name)]
        for name in present:
            if not isinstance(saved[name], _OPTIONAL_FIELDS[name]):
                raise damaged(f"its {name!r} is {saved[name]!r:.80}")
        counts = [saved["progress"].get(key) for key in ("pass", "steps") if "progress" in present]
        if not all(isinstance(count, int) and count >= 0 for count in counts):
            raise damaged(f"its 'progress' is {saved['progress']!r:.80}")
        return State(**{name: copy.deepcopy(saved[name]) for name in [*_FIELDS, *present]})


def is_stateful(thing: Any) -> bool:
    return callable(getattr(thing, "state_dict", None)) and hasattr(thing, "load_state_dict")


def damaged(detail: str) -> UsageError:
    return UsageError(f"The loader state is damaged: {detail}. Restore an earlier checkpoint.")


def require_same(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    # The round trip turns our tuples into lists, as saving did to the other side's.
    found = list(_differences(json.loads(json.dumps(saved)), json.loads(json.dumps(ours)), ""))
    if found:
        raise UsageError(
            f"The state belongs to other data or settings: {'; '.join(found[:6])}. Build the "
            "loader as it was, or leave the state out and call set_epoch() to start afresh."
        )


def _differences(saved: Any, ours: Any, path: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(ours, dict):
        # Two kinds of thing have no details in common worth listing.
        keys = ["kind"] if saved.get("kind") != ours.get("kind") else saved | ours
        for key in keys:
            yield from _differences(saved.get(key), ours.get(key), f"{path}.{key}")
    elif saved != ours:
        yield f"{path[1:]} was {saved!r:.100} and is now {ours!r:.100}"
