"""Keeps training frameworks from rebuilding our loader as one of torch's."""

import warnings
from typing import Any, NoReturn

from xla_data._devices.backend import find_rank
from xla_data._errors import XlaDataWarning


class FrameworkGuard:
    """A base of `DataLoader`."""

    _given: dict[str, Any]
    """The loader's arguments."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Without this, Accelerate would rebuild the loader as a plain one of torch's."""
        self._warn_if_unsharded("Accelerate")
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` marks everything that it returns."""

    @property
    def dataloader(self) -> NoReturn:
        """Not an attribute. Accelerate asks for it on XLA, in order to rebuild the loader."""
        raise AttributeError(
            "skip_first_batches would rebuild this loader as one that hides errors. Resume it with "
            "load_state_dict(), or train with xla_data.integrations.transformers.Trainer."
        )

    def _warn_if_unsharded(self, framework: str) -> None:
        """For a framework that shards torch's loader by itself, and passes ours through."""
        ways = ("global_batch_size", "sampler", "batch_sampler")
        if any(self._given[name] is not None for name in ways):
            return
        if (world_size := find_rank(self._given["device"])[1]) > 1:
            warnings.warn(
                f"{framework} does not shard an xla_data.DataLoader, so all {world_size} ranks "
                "will read the whole dataset. Pass global_batch_size in place of batch_size.",
                XlaDataWarning,
                stacklevel=3,
            )
