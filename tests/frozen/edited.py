"""The sources behind `edited-caches`. Release 0.1 wrote that folder by running this file in it."""

from pathlib import Path

import xla_data as xd

LABELS = [number % 7 for number in range(1200)]


def write_labels(labels):
    Path("labels.txt").write_bytes(bytes(labels))


class Labels:
    def __init__(self, labels):
        self.labels, self.calls = labels, []

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        self.calls.append(index)
        return self.labels[index]


def look_up(index):
    return Path("labels.txt").read_bytes()[index]


class FromFile:
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return look_up(index)


SOURCES = {
    "list": list,
    "attribute": Labels,
    "file": lambda _: FromFile(),
    "map": lambda _: xd.mix([range(len(LABELS))], [1]).map(look_up),
}

if __name__ == "__main__":
    write_labels(LABELS)
    for name, make in SOURCES.items():
        xd.CachedDataset(make(LABELS), name).warmup(num_workers=0)
    Path("labels.txt").unlink()
