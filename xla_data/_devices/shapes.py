"""Notices the first batch that a compiling device will need a new program for."""

from operator import attrgetter

import torch

from xla_data._devices.trees import Flat, Path, field_name

_Layout = dict[Path, tuple[torch.Size, torch.dtype]]

shape_and_type = attrgetter("shape", "dtype")


class ShapeMonitor:
    """Compares batches with the first one, until it has reported one change."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._first: _Layout | None = None

    def change_in(self, flat: Flat) -> str | None:
        """A warning's text if this batch differs. The caller warns, and clears `enabled`."""
        if not self.enabled:
            return None
        layout = dict(zip(flat.paths, map(shape_and_type, flat.tensors), strict=True))
        if self._first is None:
            self._first = layout
        first = self._first
        if layout == first:
            return None
        changed = [path for path in first | layout if first.get(path) != layout.get(path)]
        changes = [
            f"{field_name(path)} changed from {_describe(first, path)} to {_describe(layout, path)}"
            for path in changed[:3]
        ]
        if len(changed) > 3:
            changes.append(f"{len(changed) - 3} more fields changed")
        return (
            f"{'; '.join(changes)}. The device will recompile the step for each new shape. For a "
            "short last batch pass drop_last=True or pad_last=True; pad, pack or bucket a field "
            "whose length varies."
        )


def _describe(layout: _Layout, path: Path) -> str:
    if path not in layout:
        return "absent"
    shape, dtype = layout[path]
    return f"shape {tuple(shape)} of {str(dtype).removeprefix('torch.')}"
