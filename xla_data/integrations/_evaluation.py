"""Makes the evaluation loop of Transformers count each sample once, on any number of ranks.

That loop needs every rank to take every step, and by itself would score the rows that fill the
last one. Here a batch loses its padding before the model sees it, and a rank that has run out
repeats a batch whose results are thrown away.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import find_batch_size, gather_object, recursively_apply
from torch.utils.data import DistributedSampler

from xla_data._devices.trees import Flat
from xla_data._errors import UsageError, WorkerError
from xla_data._sources.protocol import known_length
from xla_data.integrations._stand_in import StandIn, innermost

_ENDED, _FAILED = -1, -2


class EvaluationLoader(StandIn):
    """`counts` is false for a rank that gets the same samples as another, which counts them."""

    _passes_for_xla_loader = True
    end_of_dataloader = False
    remainder = -1

    def __init__(self, loader: Any, accelerator: Any, *, counts: bool) -> None:
        super().__init__(loader)
        self._accelerator, self._counts = accelerator, counts
        self._rows = 0
        """How many of the current batch's count."""
        self._is_even = True
        """Whether that is so on every rank."""
        self.samples = 0
        """How many all ranks have given."""

    def __iter__(self) -> Iterator[Any]:
        batches, gradient_state = self._unpadded(), self._accelerator.gradient_state
        self.samples, batch = 0, None
        coming, rows = self._take(batches)
        gradient_state._add_dataloader(self)
        try:
            while max(rows) != _ENDED:
                batch = batch if coming is None else coming
                if not self.samples and _ENDED in rows:
                    raise UsageError(
                        f"Rank {rows.index(_ENDED)} has no batch to evaluate, and must take part "
                        "in every step. Leave the sampler out, or lower its batch size."
                    )
                self._rows = max(0, rows[self._accelerator.process_index])
                self._is_even = min(rows) == max(rows)
                self.samples += sum(count for count in rows if count > 0)
                coming, rows = self._take(batches)
                self.end_of_dataloader = max(rows) == _ENDED  # For `batch_eval_metrics`.
                yield batch
        finally:
            gradient_state._remove_dataloader(self)

    def weigh_loss(self, prediction_step: Callable[..., Any], settings: Any) -> Callable[..., Any]:
        """The loop repeats a batch's loss by the batch size in its `settings`, not by the rows."""

        def step(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            # Dividing by all ranks' tokens is right only where their losses weigh the same.
            averages = settings.average_tokens_across_devices
            settings.average_tokens_across_devices = averages and self._is_even
            try:
                loss, *rest = prediction_step(*args, **kwargs)
            finally:
                settings.average_tokens_across_devices = averages
            if loss is None:
                return None, *rest
            return SimpleNamespace(repeat=lambda _: loss.mean().repeat(self._rows)), *rest

        return step

    def gather(self, values: Any, as_objects: bool = False) -> Any:
        if self._accelerator.num_processes == 1:
            return values if self._rows else recursively_apply(lambda t: t[:0], values)
        if as_objects and not isinstance(values, torch.Tensor):
            return gather_object(values if self._rows else [])
        return recursively_apply(self._gather_rows, values, error_on_other_type=True)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)[: None if self._rows else 0]
        sizes = self._from_all_ranks(len(tensor))
        most = max(1, *sizes)
        padded = torch.cat([tensor, tensor.new_zeros((most - len(tensor), *tensor.shape[1:]))])
        parts = self._accelerator.gather(padded).split(most)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def _take(self, batches: Iterator[tuple[Any, int]]) -> tuple[Any, list[int]]:
        """The next batch, and each rank's real rows. One rank's error stops them all."""
        try:
            batch, rows = next(batches, (None, _ENDED))
        except Exception:
            self._from_all_ranks(_FAILED)
            raise
        everyone = self._from_all_ranks(rows)
        if _FAILED in everyone:
            raise WorkerError(
                f"Rank {everyone.index(_FAILED)} could not load its next batch, so the evaluation "
                "is incomplete. See that rank's error."
            )
        return batch, everyone

    def _from_all_ranks(self, number: int) -> list[int]:
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return [number]
        return accelerator.gather(torch.tensor([number], device=accelerator.device)).tolist()

    def _unpadded(self) -> Iterator[tuple[Any, int]]:
        """Each batch without its padding, unless that is all it has, and its real rows."""
        loader = innermost(self)
        sampler = getattr(loader.batch_sampler, "sampler", None)
        left = known_length(sampler) if isinstance(sampler, DistributedSampler) else None
        if left is not None and known_length(sampler.dataset) == known_length(loader.dataset):  # type: ignore[union-attr]
            # It fills up the last ranks with one repeat each.
            left = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))  # type: ignore[union-attr]
        for item in self._loader:
            batch, mask = item if loader._batching.pad_last else (item, None)
            size = (find_batch_size(batch) or 0) if mask is None else len(mask)
            real = torch.arange(size) if mask is None else mask.cpu().nonzero()[:, 0]
            if left is not None:
                real, left = real[:left], max(0, left - size)
            if 0 < len(real) < size:
                flat = Flat(batch)
                batch = flat.rebuild(
                    [t[real] if t.shape[:1] == (size,) else t for t in flat.tensors]
                )
            yield batch, len(real) * self._counts
