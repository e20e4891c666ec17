"""Small datasets whose samples are their own numbers."""

from typing import ClassVar

import torch.distributed as dist
from torch.utils.data import IterableDataset

import xla_data as xd
from tests.streams import corpus


class Numbers(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class OwnHalf(Numbers):
    """Shards itself, and has a state."""

    at = 0

    def __iter__(self):
        own = range(dist.get_rank(), self.count, 2)
        while self.at < len(own):
            self.at += 1
            yield own[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "rank": dist.get_rank()}

    def load_state_dict(self, state):
        assert state["rank"] == dist.get_rank()
        self.at = state["at"]


class Counted(xd.Dataset):
    """`reads` is on the class, out of the state's sight."""

    reads: ClassVar = []

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def read(self, indices):
        Counted.reads.extend(map(int, indices))
        return [int(index) for index in indices]


def packed():
    return corpus.packed(corpus.texts(300))


def record_stream(folder, count=37):
    path = folder / f"rank-{dist.get_rank()}" / f"numbers-{count}.tfrecord"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with xd.TFRecordWriter(path) as writer:
            for number in range(count):
                writer.write({"input_ids": number})
    return xd.TFRecordStream(path, {"input_ids": xd.Int64(())})


def ids(batch):
    return batch["input_ids"] if isinstance(batch, dict) else batch
