"""Measures `xla_data.DataLoader`, through an independent copy at the same position."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.data

from xla_data._bench.loaders.base import Adapter, Batches, Work
from xla_data._bench.loaders.stock import TorchAdapter
from xla_data._bench.loaders.traits import traits
from xla_data._bench.loaders.variant import variant_of
from xla_data._bench.loaders.wrapped import WrappedAdapter
from xla_data._errors import UsageError
from xla_data._loader.loader import DataLoader
from xla_data._loader.stats import Handover
from xla_data._order.share import Share

_COPIED = ("sampler", "batch_sampler", "drop_last", "worker_init_fn", "pin_memory")


class OurAdapter(Adapter):
    name = "xla_data.DataLoader"
    ours = True

    def __init__(self, loader: DataLoader, **changes: Any) -> None:
        self._original = loader
        self._loader = variant_of(loader, **changes)
        self.batches_per_execution = loader._given["batches_per_execution"]

    def epoch(self) -> Batches:
        handed: list[Handover] = []
        self._loader._stats.observer = handed.append
        with closing(iter(self._loader)) as batches:
            for number, batch in enumerate(batches):
                last = handed.pop()
                # Before an epoch's first batch, starting the workers is part of the wait.
                waited = last.delivered - last.asked if number else None
                work = Work(last.spans, last.samples, last.nbytes, last.worker, last.counts, waited)
                yield batch, work

    def settings(self) -> dict[str, Any]:
        loader, stats = self._loader, self._loader.stats()
        reader = loader._source().reader(loader.collate_fn)
        return {
            **{name: stats[name] for name in ("executor", "workers", "prefetch")},
            **traits(loader),
            "native": reader.native,
            "tunes_workers": loader._choose_workers(reader).tunes_count,
        }

    def variant(self, **arguments: Any) -> Adapter:
        return OurAdapter(self._original, **arguments)

    def share_under(self, outer: Share | None) -> Share | None:
        if outer is not None:  # The mesh overrules the rank that the copy was given.
            self._loader._given |= {n: self._original._given[n] for n in ("rank", "world_size")}
        return self._loader._share_under(outer)

    def host_side(self) -> tuple[Adapter, Any]:
        serial = self.variant(num_workers=0, executor="auto", timeout=0, device=None)
        return serial, self._original._given["input_sharding"]

    def stock_pair(self) -> Adapter:
        loader, given = self._original, self._original._given
        if loader.device is not None and getattr(loader.device, "type", "") not in ("xla", "cpu"):
            raise UsageError(
                f"torch has no loader that uploads to {loader.device}. Measure your old loader "
                "with --json, and compare with that file."
            )
        arguments = {name: given[name] for name in _COPIED}
        if given["batch_sampler"] is None:
            arguments["batch_size"] = loader.batch_size
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            arguments["shuffle"] = given["shuffle"]
        if loader.num_workers:  # at its best: it does not restart them for each epoch
            arguments.update(persistent_workers=True, prefetch_factor=given["prefetch_factor"])
            arguments.update(multiprocessing_context=given["multiprocessing_context"])
        collate: Callable[[Any], Any] = loader.collate_fn
        if given["pad_last"]:
            collate, arguments["drop_last"] = _WithMask(collate), True
        stock = TorchAdapter(
            torch.utils.data.DataLoader(
                loader.dataset, num_workers=loader.num_workers, collate_fn=collate, **arguments
            )
        )
        if loader.device is None or loader.device.type == "cpu":
            return stock
        uploading = {name: given[name] for name in ("input_sharding", "batches_per_execution")}
        return WrappedAdapter(stock, loader.device, uploading, stock=True)

    def close(self) -> None:
        self._loader.close()


@dataclass
class _WithMask:
    """Gives the stock loader's batches the form that a step written for `pad_last` expects."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.collate(samples), torch.ones(len(samples), dtype=torch.bool)
