"""A loader that frameworks take for torch_xla's own, and so leave alone."""

import sys
from collections.abc import Iterator
from typing import Any

from xla_data._errors import UsageError
from xla_data._loader.loader import DataLoader
from xla_data._torch_compat.parallel_loader import MpDeviceLoader


class StandIn:
    """Forwards to a resumable loader, and passes `isinstance` for torch_xla's MpDeviceLoader.

    Lightning wraps any other loader in that class, which hides errors and checkpoints ahead of
    the training loop; the FSDPv2 path of Transformers refuses any other.
    """

    def __init__(self, loader: Any) -> None:
        missing = [n for n in ("state_dict", "load_state_dict") if not hasattr(loader, n)]
        if missing:
            raise UsageError(
                f"{type(loader).__name__} has no {missing[0]}, so it cannot be resumed. Pass an "
                "xla_data.DataLoader."
            )
        self._loader = loader
        inner = loader._loader if isinstance(loader, MpDeviceLoader) else loader
        if isinstance(inner, DataLoader):
            inner._warn_if_unsharded("The trainer")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Inheriting would load torch_xla for jobs that do not use it. Whoever tests has loaded it.
        stock = sys.modules.get("torch_xla.distributed.parallel_loader")
        return getattr(stock, "MpDeviceLoader", type(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self._loader,)

    def __getattr__(self, name: str) -> Any:
        if name == "_parallel_loader_kwargs":
            # FSDPv2 puts its input_sharding here. A loader that uploads has one of its own.
            return getattr(self._loader, name, {})
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        # A generator, because Lightning calls `iter` before it has set the epoch.
        yield from self._loader

    def __len__(self) -> int:
        return len(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        for target in (self._loader, getattr(self._loader, "sampler", None)):
            if target is not None and hasattr(target, "set_epoch"):
                target.set_epoch(epoch)
