"""Feeds the Transformers `Trainer` from one of our loaders."""

from pathlib import Path
from typing import Any

import torch
import transformers

from xla_data._errors import NotFoundError, UsageError
from xla_data._torch_compat.parallel_loader import MpDeviceLoader
from xla_data.integrations._stand_in import StandIn


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with `train_loader` in place of `train_dataset`.

    Each checkpoint holds the loader's state, so resuming reads no skipped batch. Shard the loader
    yourself, with `global_batch_size`. To extend another trainer, list this class first among
    your bases.
    """

    def __init__(self, *args: Any, train_loader: Any, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise UsageError(
                f"transformers {transformers.__version__} gives a loader no way to resume by "
                "itself. Upgrade it to 5.27 or newer."
            )
        super().__init__(*args, **kwargs)
        if getattr(train_loader, "device", None) is None and self.args.device.type == "xla":
            # On XLA the Trainer relies on its loader to end each step.
            train_loader = MpDeviceLoader(train_loader, self.args.device)
        self._train_loader = StandIn(train_loader)

    def get_train_dataloader(self) -> Any:
        return self._train_loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader as it is: its state has moved it past those batches."""
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        # Every rank passes here, before the file that marks the checkpoint as whole is written.
        super()._save_rng_state(output_dir)
        path = _state_file(output_dir, self.args.process_index)
        torch.save(self._train_loader.state_dict(), path)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self.args.ignore_data_skip:
            return
        # A job that has grown has ranks without a file; the loader says if rank 0's will not do.
        for rank in (self.args.process_index, 0):
            if (path := _state_file(checkpoint, rank)).exists():
                self._train_loader.load_state_dict(torch.load(path, weights_only=True))
                return
        raise NotFoundError(
            f"{checkpoint} holds no state of the loader: another trainer wrote it, or "
            "save_only_model was set. Pass ignore_data_skip=True to start its epoch over."
        )


def _state_file(folder: str, rank: int) -> Path:
    return Path(folder) / f"xla_data_state_{rank}.pt"
