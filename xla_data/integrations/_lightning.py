"""Feeds Lightning's `Trainer` and Fabric from our loaders.

`_hooks` calls `process` and `set_up_for_fabric` with Lightning's own functions as `stock`.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import wrapt
from torch.utils.data import IterableDataset

from xla_data._devices.backend import end_xla_step
from xla_data._devices.gather import gather
from xla_data._errors import UsageError
from xla_data._loader import frameworks
from xla_data._loader.frameworks import Loader
from xla_data._loader.loader import DataLoader
from xla_data._order.plan import LastBatch
from xla_data._order.share import Share
from xla_data._sources.protocol import known_length
from xla_data._sources.state import is_stateful
from xla_data.integrations._stand_in import StandIn, innermost, require_sharded

Stock = Callable[..., Any]

_LIKE_DISTRIBUTED_SAMPLER = LastBatch(spread=True, filled=True)


class LightningLoader(StandIn):
    """Wraps a resumable loader, for `Trainer.fit` or `train_dataloader()`.

    The loader follows Lightning's epoch, ends XLA's steps, and is saved in checkpoints. A `Trainer`
    wraps an `xla_data.DataLoader` in this by itself.
    """

    _passes_for_xla_loader = True
    _fit_loop: Any = None
    """Lightning's, if it trains on this loader."""
    _delivered: dict[str, Any] | None = None
    """The state after the batch in use, while Lightning holds the next."""
    _prefetched = False
    """Whether Lightning holds the first batch of a pass, and has not begun to use it."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self._loader,)

    def __iter__(self) -> Iterator[Any]:
        # Lightning leaves out the states of a checkpoint from an epoch's end. A stream needs them.
        if (loop := self._fit_loop) and (states := loop._combined_loader_states_to_load):
            stateful = filter(is_stateful, loop._combined_loader.flattened)
            for loader, state in zip(stateful, states, strict=False):
                if isinstance(loader, LightningLoader):
                    loader._load_between_epochs(state)
            loop._combined_loader_states_to_load = []
        return self._batches()

    def _load_between_epochs(self, state: dict[str, Any]) -> None:
        try:
            self.load_state_dict(state)
        except UsageError:  # A new epoch may read other data, but an endless stream has none.
            inner = innermost(self)
            if isinstance(inner, DataLoader) and inner._source().endless:
                raise

    def _batches(self) -> Iterator[Any]:
        """A generator, because Lightning calls `iter` before it has set the epoch."""
        loader = self._loader
        ends_steps = getattr(loader, "device", None) is None
        # To see the end of its loaders coming where they have no length, it keeps a batch in hand.
        fetcher = self._fit_loop and self._fit_loop._data_fetcher
        lags = getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None
        batches, self._delivered = iter(loader), None
        before = loader.state_dict() if lags else None
        for number, batch in enumerate(batches):
            if lags:
                self._delivered, before = before, loader.state_dict()
                self._prefetched = number == 0
            yield batch
            if ends_steps:
                end_xla_step()
        self._delivered, self._prefetched = None, False

    def state_dict(self) -> dict[str, Any]:
        """Lightning asks every rank and saves the first one's answer, so that holds them all."""
        state, inner = self._delivered or super().state_dict(), innermost(self)
        if self._fit_loop is None or self._fit_loop.trainer.world_size == 1:
            return state
        if isinstance(inner, DataLoader) and not frameworks.same_state_on_all_ranks(inner):
            return {**state, "ranks": gather(state)}
        return state

    def load_state_dict(self, state: Any) -> None:
        self._delivered, self._prefetched = None, False
        has_all = isinstance(innermost(self), DataLoader) and isinstance(state, dict)
        super().load_state_dict(state.get("ranks", state) if has_all else state)

    def set_epoch(self, epoch: int) -> None:
        if not self._prefetched:
            super().set_epoch(epoch)
        elif self._delivered is not None and epoch > self._delivered.get("epoch", epoch):
            super().set_epoch(epoch)
            iter(self._fit_loop._data_fetcher)  # The batch that it holds is of an earlier epoch.

    @property
    def sampler(self) -> Any:
        """The only place that hears of Lightning's epoch."""
        return _EpochListener(getattr(self._loader, "sampler", None), self.set_epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler" and known_length(self) is None:
            return None  # Lightning would tell its sampler of the epoch too, a batch too late.
        return super().__getattr__(name)


class _EpochListener(wrapt.ObjectProxy):
    def __init__(self, sampler: Any, set_epoch: Callable[[int], None]) -> None:
        super().__init__(sampler)
        self._self_set_epoch = set_epoch

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def set_epoch(self, epoch: int) -> None:
        self._self_set_epoch(epoch)


def process(stock: Stock, trainer: Any, trainer_fn: Any, stage: Any, dataloader: Any) -> Any:
    """What the `Trainer` iterates over, in place of a loader of ours."""
    loader = dataloader._loader if isinstance(dataloader, LightningLoader) else dataloader
    shards = trainer._accelerator_connector.use_distributed_sampler
    if not isinstance(loader, DataLoader) or isinstance(loader, StandIn):
        if shards and trainer.world_size > 1:
            require_sharded(loader)
    else:
        loader = frameworks.for_this_replica(loader)
        if trainer.strategy.root_device.type == "xla":
            loader = frameworks.with_device(loader, trainer.strategy.root_device)
        share, predicts = _share(trainer.strategy, loader, shards), stage == "predict"
        if frameworks.keeps_order(loader) or frameworks.shards_itself(loader):
            loader = _with_share(loader, share, predicts)
        elif not isinstance(loader.dataset, IterableDataset) and (share.count > 1 or predicts):
            rebuilt: Any = stock(trainer, trainer_fn, stage, frameworks.as_torch(loader))
            loader = frameworks.with_samplers(loader, getattr(rebuilt, "_loader", rebuilt))
        if loader._ours is None:
            stock.__globals__["_auto_add_worker_init_fn"](loader, trainer.global_rank)
    adapter = LightningLoader(loader)
    adapter._passes_for_xla_loader = isinstance(dataloader, LightningLoader)
    if stage == "train":
        adapter._fit_loop = trainer.fit_loop
    elif stage == "predict":
        _list_indices(adapter, stock.__globals__["__name__"].partition(".trainer")[0])
    if trainer_fn != "fit":
        adapter.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
    return adapter


def set_up_for_fabric(
    stock: Stock,
    fabric: Any,
    dataloader: Any,
    use_distributed_sampler: bool = True,
    move_to_device: bool = True,
) -> Any:
    loader = innermost(dataloader)
    share = _share(fabric.strategy, loader, use_distributed_sampler)
    device = fabric.device if move_to_device or fabric.device.type == "xla" else None
    loader = frameworks.with_device(loader, device)
    if frameworks.keeps_order(loader):
        return _with_share(loader, share)
    if share.count > 1 and not isinstance(loader.dataset, IterableDataset):
        rebuilt = stock(fabric, frameworks.as_torch(loader))._dataloader
        loader = frameworks.with_samplers(loader, getattr(rebuilt, "_loader", rebuilt))
    return _CountingEpochs(loader)


class _CountingEpochs(StandIn):
    """Fabric tells the sampler of each new epoch."""

    def __iter__(self) -> Iterator[Any]:
        position = self._loader._position
        if position.steps is None and not isinstance(self._loader.dataset, IterableDataset):
            self._loader.set_epoch(position.start.epoch)
        return iter(self._loader)


def _share(strategy: Any, loader: Loader, shards: bool) -> Share:
    place = getattr(strategy, "distributed_sampler_kwargs", None)
    wanted = loader._batching.sharded or (shards and not frameworks.shards_itself(loader))
    if not (place and wanted):
        return Share()
    return Share((place["rank"],), place["num_replicas"])


def _with_share(loader: Loader, share: Share, predicts: bool = False) -> Loader:
    last_batch = _LIKE_DISTRIBUTED_SAMPLER
    if predicts:  # Every sample gets one prediction.
        last_batch = LastBatch(spread=True, filled=False)
        loader = frameworks.with_arguments(loader, drop_last=False, last_batch=last_batch)
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    return frameworks.with_share(loader, share, last_batch, seed=seed)


def _list_indices(adapter: LightningLoader, package: str) -> None:
    """Prediction writers get each batch's indices from the batch sampler, once it has run."""
    kind = importlib.import_module(f"{package}.overrides.distributed")._IndexBatchSamplerWrapper
    batches, loader = getattr(adapter, "batch_sampler", None), innermost(adapter)
    if batches is None or isinstance(batches, kind) or isinstance(loader.dataset, IterableDataset):
        return
    adapter.batch_sampler = kind(batches)  # type: ignore[attr-defined]
    list(adapter.batch_sampler)
