"""Feeds the Transformers `Trainer` from our loaders."""

import functools
from pathlib import Path
from typing import Any

import torch.utils.data
import transformers
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import IterableDataset, SequentialSampler

from xla_data._devices.backend import find_rank
from xla_data._errors import NotFoundError, UsageError
from xla_data._loader import frameworks
from xla_data._loader.frameworks import Loader
from xla_data._loader.loader import DataLoader
from xla_data._ops.hugging_face import is_hugging_face
from xla_data._order.plan import LastBatch
from xla_data._order.share import Share
from xla_data._sources.protocol import known_length
from xla_data._torch_compat.parallel_loader import MpDeviceLoader
from xla_data.integrations import _rank_files
from xla_data.integrations._evaluation import EvaluationLoader
from xla_data.integrations._stand_in import StandIn, innermost, require_sharded

_STATE = "xla_data_state"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with `train_loader` in place of `train_dataset`.

    Each checkpoint holds the loader's state, so resuming reads no skipped batch. `eval_loader`, or
    a dict of them, stands in for `eval_dataset`; `evaluate` and `predict` take a loader or a
    dataset. To extend another trainer, list this class first among your bases.
    """

    def __init__(
        self, *args: Any, train_loader: Any = None, eval_loader: Any = None, **kwargs: Any
    ) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise UsageError(
                f"transformers {transformers.__version__} gives a loader no way to resume by "
                "itself. Upgrade it to 5.27 or newer."
            )
        if eval_loader is not None:
            if kwargs.get("eval_dataset") is not None:
                raise UsageError("eval_loader stands in for eval_dataset. Pass only one of them.")
            kwargs["eval_dataset"] = eval_loader
        super().__init__(*args, **kwargs)
        if isinstance(train_loader, DataLoader):
            self._train_loader = _TrainLoader(self._prepare_loader(train_loader, training=True))
        elif train_loader is not None:
            require_sharded(train_loader)
            if getattr(train_loader, "device", None) is None and self.args.device.type == "xla":
                # On XLA the Trainer relies on its loader to end each step.
                train_loader = MpDeviceLoader(train_loader, self.args.device)
            self._train_loader = _TrainLoader(train_loader)

    def get_train_dataloader(self) -> Any:
        if not hasattr(self, "_train_loader"):
            raise UsageError("Training needs a train_loader. Pass an xla_data.DataLoader as that.")
        return self._train_loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader as it is: its state has moved it past those batches."""
        return dataloader

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        as_objects = self.args.eval_use_gather_object
        self.gather_function = functools.partial(dataloader.gather, as_objects=as_objects)
        own_step = vars(self).get("prediction_step")
        vars(self)["prediction_step"] = dataloader.weigh_loss(self.prediction_step, self.args)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[arg-type]
        finally:
            del vars(self)["prediction_step"]
            if own_step is not None:
                vars(self)["prediction_step"] = own_step
        return output._replace(num_samples=dataloader.samples)

    def _get_dataloader(  # type: ignore[override]
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, **_: Any
    ) -> Any:
        """For evaluation and prediction."""
        loader = innermost(dataset)
        if not isinstance(loader, DataLoader):
            if isinstance(loader, torch.utils.data.DataLoader):
                raise UsageError(
                    f"{description} got torch's DataLoader, whose samples cannot be counted once "
                    "each. Pass an xla_data.DataLoader with the same arguments, or the dataset."
                )
            loader = self._loader_over(dataset, description, batch_size, sampler_fn)
        elif isinstance(dataset, MpDeviceLoader):
            sharding = dataset._parallel_loader_kwargs.get("input_sharding")
            loader = frameworks.with_arguments(
                loader, device=dataset.device, input_sharding=sharding
            )
        if loader._source().endless and loader._position.steps is None:
            raise UsageError(f"{description} over an endless stream would never end. Pass steps=.")
        accelerator = self.accelerator
        peers = self.get_tp_size() * self.get_cp_size()
        share = Share((accelerator.process_index // peers,), accelerator.num_processes // peers)
        loader = _without_repeats(frameworks.with_device(loader, accelerator.device), share)
        loader = self._prepare_loader(loader, training=False)
        if (batching := innermost(loader)._batching).sharded:
            peers = max(1, accelerator.num_processes // batching.world_size)
        return EvaluationLoader(loader, accelerator, counts=accelerator.process_index % peers == 0)

    def _loader_over(self, dataset: Any, description: str, size: int, sampler_fn: Any) -> Loader:
        """Collates, and removes unused columns, as the stock loader does."""
        args, collator = self.args, self.data_collator
        if is_hugging_face(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=description)
        indexed = not isinstance(dataset, IterableDataset)
        sampler = sampler_fn(dataset) if indexed and sampler_fn is not None else None
        if self.accelerator.split_batches:
            size //= self.accelerator.num_processes
        return DataLoader(
            dataset,
            size,
            sampler=None if type(sampler) is SequentialSampler else sampler,
            num_workers=args.dataloader_num_workers or None,
            collate_fn=collator,
            drop_last=indexed and args.dataloader_drop_last,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
        )

    def _prepare_loader(self, loader: Loader, *, training: bool) -> Any:
        """As Accelerate would, but with the loader's own sampler, whose order its states hold."""
        accelerator = self.accelerator
        return prepare_data_loader(
            loader,
            accelerator.device,
            split_batches=training and accelerator.split_batches,
            put_on_device=accelerator.device.type != "xla",
            rng_types=accelerator.rng_types,
            dispatch_batches=accelerator.dispatch_batches if training else False,
            even_batches=training,
            data_seed=self.args.data_seed,
            torch_device_mesh=accelerator._prepare_device_mesh(),
        )

    def _save_rng_state(self, output_dir: str) -> None:
        # Every rank passes here, before the file that marks the checkpoint as whole is written.
        super()._save_rng_state(output_dir)
        _rank_files.save(Path(output_dir) / _STATE, self._train_loader.state_dict(), *find_rank())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self.args.ignore_data_skip:
            return
        rank = find_rank()[0]
        states = _rank_files.load(Path(checkpoint) / _STATE, rank)
        if not states:
            raise NotFoundError(
                f"{checkpoint} holds no state of the loader: another trainer wrote it, or "
                "save_only_model was set. Pass ignore_data_skip=True to start its epoch over."
            )
        is_ours = isinstance(innermost(self._train_loader), DataLoader)
        self._train_loader.load_state_dict(states if is_ours else states[rank % len(states)])


class _TrainLoader(StandIn):
    _passes_for_xla_loader = True

    def set_epoch(self, epoch: int) -> None:
        # Without a length, the Trainer counts epochs from 0 again when it resumes.
        if known_length(self) is not None or not isinstance(innermost(self), DataLoader):
            super().set_epoch(epoch)


def _without_repeats(loader: Loader, share: Share) -> Loader:
    """A copy that fills up no batch except with a mask."""
    batching, last_batch = loader._batching, LastBatch(spread=True, filled=False)
    loader = frameworks.with_arguments(loader, last_batch=last_batch)
    if frameworks.has_sampler(loader) or batching.size is None or frameworks.shards_itself(loader):
        return loader
    length = None if isinstance(loader.dataset, IterableDataset) else len(loader.dataset)  # type: ignore[arg-type]
    # Hosts that fill one array between them need equal shares, and every rank needs a batch.
    hosts = find_rank()[1]
    if hosts > 1 and not batching.drop_last and (hosts != share.count or (length or 0) < hosts):
        loader = frameworks.with_arguments(loader, pad_last=True)
    return frameworks.with_share(loader, share, last_batch)
