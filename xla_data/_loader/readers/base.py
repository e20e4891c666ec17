"""What every reader has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xla_data._loader.task import Outcome, Task
from xla_data._timing import stage


class Planned(np.ndarray):
    """Marks indices that we made ourselves: in range, and to be shown to users as plain ints."""


class Reader(ABC):
    """With `batched` false, a task stands for one sample, which `collate_fn` gets by itself."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.batched = batched
        self.may_seed = False
        """Whether the global generators are ours while we read: never beside the training loop."""

    @abstractmethod
    def read(self, task: Task, outcome: Outcome) -> None:
        """Fills in the outcome's batch and sample count."""

    def enter_worker(self, number: int, workers: int) -> None:
        self.may_seed = True

    @property
    def has_seeded(self) -> bool:
        """Whether the dataset was found to need the global generators, which were put back."""
        return False

    def _collate(self, samples: Sequence[Any]) -> Any:
        with stage("collate"):
            return self.collate_fn(samples if self.batched else samples[0])
