"""Datasets and steps with one slow part. Sleeps dwarf the rest even on a loaded machine."""

import time

import torch
from torch.utils.data import default_collate

import xla_data as xd

SLOW = 0.06
BATCH = 2


class Numbers(torch.utils.data.Dataset):
    def __init__(self, length=200, batch_seconds=0.0):
        self.length, self.batch_seconds = length, batch_seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.batch_seconds:
            time.sleep(self.batch_seconds / BATCH)
        return {"x": torch.full((4,), float(index))}


def wide_records(folder, count=256):
    """40 features of one number each."""
    names = [f"column{number}" for number in range(40)]
    with xd.TFRecordWriter(folder / "wide.tfrecord") as writer:
        for number in range(count):
            writer.write(dict.fromkeys(names, number))
    return xd.TFRecordDataset(folder / "wide.tfrecord", dict.fromkeys(names, xd.Int64()))


def slow_collate(samples):
    time.sleep(SLOW)
    return default_collate(samples)


def slow_transform(sample):
    time.sleep(SLOW / BATCH)
    return sample


def slow_step(batch):
    time.sleep(SLOW)


def quick_step(batch):
    return batch["x"].sum()


class HeavyStep:
    """Little to trace and much to execute."""

    def __init__(self, device, size=640):
        self.state = torch.randn(size, size).to(device)

    def __call__(self, batch):
        for _ in range(4):
            self.state = (self.state @ self.state + batch["x"].mean()).sin()


def stock_loader(batch_seconds=0.0, **arguments):
    return torch.utils.data.DataLoader(Numbers(200, batch_seconds), BATCH, **arguments)


def slow_reader():
    """For the command. It prints, as users' code does."""
    print("building the loader")
    return stock_loader(SLOW / 2), quick_step
