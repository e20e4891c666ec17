"""A loader's states in a checkpoint's folder, one file for each rank.

No rank waits for another, since many programs save on the main process alone.
"""

from pathlib import Path
from typing import Any

import torch


def save(stem: Path, state: dict[str, Any], rank: int, world_size: int) -> None:
    torch.save({**state, "world_size": world_size}, f"{stem}_{rank}.pt")


def load(stem: Path, rank: int) -> list[dict[str, Any]]:
    """All ranks' states, or else this rank's, or else the first rank's, or else none."""

    def read(rank: int) -> dict[str, Any] | None:
        path = Path(f"{stem}_{rank}.pt")
        return torch.load(path, weights_only=True) if path.exists() else None

    # The first rank's comes first: a larger job may have left other files here before.
    first = read(0) or {}
    states = [read(each) for each in range(first.get("world_size", 0))]
    if not (states and all(states)):
        states = [read(rank) or first]
    return [{key: state[key] for key in state if key != "world_size"} for state in states if state]
