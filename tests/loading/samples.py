"""Small datasets and samplers for the loader's tests. They import, so spawned workers find them."""

import json
import multiprocessing
import random
import threading

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from xla_data._ops import dataset as base


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def roll():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def worker_facts():
    info = get_worker_info()
    if info is None:
        return [-1, -1, -1, -1]
    return [info.id, info.num_workers, info.seed, getattr(info.dataset, "mark", -1)]


def mark_dataset(worker):
    get_worker_info().dataset.mark = 100 * worker + random.randrange(100)


def noisy_collate(samples):
    return {"samples": samples, "noise": torch.rand(2)}


def plain(value):
    """A batch as lists and numbers that compare with ==, keeping every type and dtype."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return (str(value.dtype), value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (type(value).__name__, [plain(item) for item in value])
    return value


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def loader_threads():
    return {t for t in threading.enumerate() if t.name.startswith("xla_data-")}


def helpers():
    """Every loader thread and child process that is alive."""
    return loader_threads() | set(multiprocessing.active_children())


class Numbers(Dataset):
    """Sample i is i. It notes what this process has read, and calls `on_read(i)` first."""

    def __init__(self, length, on_read=None):
        self.length = length
        self.on_read = on_read
        self.read = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.on_read is not None:
            self.on_read(index)
        self.read.append(index)
        return index


class Noisy(Numbers):
    def __getitem__(self, index):
        return {"index": index, "noise": torch.tensor(roll()), "name": f"n{index}"}


class Curious(Numbers):
    def __getitem__(self, index):
        return index, np.array(roll()), worker_facts()


class Bulk(Numbers):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


class Flow(IterableDataset):
    """Workers get unequal shares, and the first draw happens in `__iter__` itself."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = worker_facts()
        first = random.random()
        count = self.length * (2 + worker[0]) // 3
        return ((number, first, np.array(roll()), worker) for number in range(count))


class Counting(IterableDataset):
    def __init__(self, length):
        self.length = length
        self.read = []

    def share(self):
        info = get_worker_info()
        if info is None:
            return range(self.length)
        return range(info.id, self.length - 5 * info.id, info.num_workers)

    def __iter__(self):
        for number in self.share():
            self.read.append(number)
            yield number


class Bookmarked(Counting):
    done = 0

    def __iter__(self):
        for number in self.share()[self.done :]:
            self.read.append(number)
            self.done += 1
            yield number
        self.done = 0

    def state_dict(self):
        return {"done": (torch.tensor(self.done), b"\xff")}

    def load_state_dict(self, state):
        self.done = int(state["done"][0])


class LazySampler:
    """Draws from the global generators for every index, so the moment of each draw shows."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        shift = random.randrange(100)
        return ((shift + int(torch.randint(100, ()))) % self.length for _ in range(self.length))


class Ours(base.Dataset):
    """The least that implements our contract. A sample holds its index and its draw."""

    _is_random = True
    _runs_python = False

    def __init__(self, length, *, runs_python=False, on_read=None, name="ours"):
        self.length = length
        self._runs_python = runs_python
        self.on_read = on_read
        self.name = name
        self.read = []

    def __len__(self):
        return self.length

    def _samples(self, indices, rng_key):
        for index in indices.tolist():
            if self.on_read is not None:
                self.on_read(index)
            self.read.append(index)
        return [
            {"index": i, "seed": rng_key.seed, "epoch": rng_key.epoch} for i in indices.tolist()
        ]

    def _identity(self):
        return {"name": self.name}

    def _fingerprint(self):
        return self.name
