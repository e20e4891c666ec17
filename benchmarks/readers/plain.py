"""What needs no data library: a file for each sample, and a bare gather as the limit."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.readers.torch_loading import worker_counts
from benchmarks.workloads import Photos

PACKAGES = ["torchvision", "pillow"]


class Jpegs:
    def __init__(self, workload):
        self.paths = workload.jpegs()
        steps = transforms.RandomResizedCrop(workload.size), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*steps, transforms.PILToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"image": self.transform(Image.open(self.paths[index])), "label": index}


class Saved:
    def __init__(self, workload):
        self.folder, self.length = workload.stored("torch", self._write), workload.records

    @staticmethod
    def _write(folder, rows):
        for index, row in enumerate(rows):
            torch.save(torch.tensor(row), f"{folder}/{index}.pt")

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.load(f"{self.folder}/{index}.pt", weights_only=True)


def gather(rows, batch_size):
    # One buffer, since faulting in a fresh one for each batch costs more than the copy. NumPy
    # writes straight into it only when it need not check the indices.
    out = np.empty_like(rows[:batch_size])
    while True:
        for indices in np.random.permutation(len(rows)).reshape(-1, batch_size):
            yield torch.from_numpy(rows.take(indices, axis=0, out=out, mode="clip"))


def readers(workload):
    def loading(dataset):
        return worker_counts(partial(DataLoader, dataset, shuffle=True), workload)

    if isinstance(workload, Photos):
        return {"torchvision": loading(Jpegs(workload))}
    bare = partial(gather, workload.rows(), workload.batch_size)
    return {
        "torch.save files": loading(Saved(workload)),
        "memmap gather": {"1 thread, a reused buffer": bare},
    }
