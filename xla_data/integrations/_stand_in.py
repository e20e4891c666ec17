"""The base of what the adapters give a framework in place of a loader."""

import sys
from collections.abc import Iterator
from typing import Any

from xla_data._devices.backend import find_rank
from xla_data._errors import UsageError
from xla_data._loader import frameworks
from xla_data._loader.loader import DataLoader
from xla_data._torch_compat.parallel_loader import MpDeviceLoader


class StandIn:
    """Forwards to a resumable loader, and passes `isinstance` for its class."""

    _passes_for_xla_loader = False
    """For torch_xla's MpDeviceLoader instead. Lightning wraps any other loader in that class, which
    hides errors and reads ahead of the state; the FSDPv2 path of Transformers refuses any other."""

    def __init__(self, loader: Any) -> None:
        missing = [n for n in ("state_dict", "load_state_dict") if not hasattr(loader, n)]
        if missing:
            raise UsageError(
                f"{type(loader).__name__} has no {missing[0]}, so it cannot be resumed. Pass an "
                "xla_data.DataLoader."
            )
        self._loader = loader

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not self._passes_for_xla_loader:
            return self._loader.__class__
        # Inheriting would load torch_xla for jobs that do not use it. Whoever tests has loaded it.
        stock = sys.modules.get("torch_xla.distributed.parallel_loader")
        return getattr(stock, "MpDeviceLoader", type(self))

    @property
    def _parallel_loader_kwargs(self) -> dict[str, Any]:
        """FSDPv2 puts its `input_sharding` here. A loader that was given one keeps that."""
        if isinstance(self._loader, MpDeviceLoader):
            return self._loader._parallel_loader_kwargs
        given = getattr(innermost(self), "_given", {})
        return given if given.get("input_sharding") is None else dict(given)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        for target in (self._loader, getattr(self._loader, "sampler", None)):
            if hasattr(target, "set_epoch"):
                target.set_epoch(epoch)  # type: ignore[union-attr]
                return


def innermost(loader: Any) -> Any:
    while isinstance(loader, StandIn | MpDeviceLoader):
        loader = loader._loader
    return frameworks.for_this_replica(loader) if isinstance(loader, DataLoader) else loader


def require_sharded(loader: Any) -> None:
    """For a loader that no adapter can shard, because it is wrapped."""
    inner, ranks = innermost(loader), find_rank()[1]
    if ranks == 1 or not isinstance(inner, DataLoader):
        return
    if not (inner._batching.sharded or frameworks.shards_itself(inner)):
        raise UsageError(
            f"All {ranks} ranks would read the same samples, since a loader inside "
            f"{type(loader).__name__} cannot be sharded for them. Pass the DataLoader itself, with "
            "a device, or give it global_batch_size."
        )
