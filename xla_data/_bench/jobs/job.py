"""What `xla-data bench` measures, and the loader and step that it builds around a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_data._bench.jobs import training
from xla_data._cache.dataset import CachedDataset
from xla_data._devices import probe
from xla_data._devices.backend import open_backend
from xla_data._loader.loader import DataLoader
from xla_data._ops.dataset import Dataset

BATCH_SIZE = 256


@dataclass(frozen=True)
class Job:
    loader: Any
    step: Callable[[Any], object] | None
    data: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Setup:
    """How the command builds a loader over files."""

    scratch: Path
    device: str | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    cache: bool = True
    decode: bool = True


def cached(dataset: Dataset, setup: Setup, *, warm: bool) -> Dataset:
    if not setup.cache:
        return dataset
    cache = CachedDataset(dataset, setup.scratch / "cache")
    if warm:
        cache.warmup()
    return cache


def dataset_job(
    dataset: Dataset, what: str, setup: Setup, batch_size: int, loss: training.Loss
) -> Job:
    notes = []
    device = open_backend(setup.device or probe.best_device()).device
    assert device is not None
    if setup.device is None and device.type != "xla":
        notes.append(f"torch_xla is not installed, so this ran on the plain device {device}.")
    if setup.batch_size and setup.batch_size > len(dataset):
        notes.append(f"The batch size was cut to the {len(dataset):,} records that there are.")
    loader = DataLoader(
        dataset,
        batch_size=min(setup.batch_size or batch_size, len(dataset)),
        shuffle=True,
        drop_last=True,
        seed=0,
        device=device,
        num_workers=setup.num_workers,
    )
    return Job(loader, training.Trainer(device, loss), what, notes)
