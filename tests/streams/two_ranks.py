"""Two real processes in a gloo group, for test_foreign.py."""

import random
import sys
import warnings

import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import IterableDataset

import xla_data as xd
from tests.streams.corpus import loader, packed, take, texts
from tests.support.fresh import report


class Numbers(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def attempt(values):
    try:
        return [
            x
            for batch in take(xd.DataLoader(Numbers(values), global_batch_size=8), 9)
            for x in batch
        ]
    except xd.XlaDataError as error:
        return str(error)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warnings.simplefilter("error", xd.XlaDataWarning)
    found = {
        "same": attempt(range(32)),
        "sharded": attempt(range(rank, 64, 2)),
        "shuffled": attempt(random.Random(rank).sample(range(32), 32)),
    }
    stream = packed(texts(300))
    sharded, alone = loader(stream, None, None), loader(stream)
    take(sharded, 5)
    alone.load_state_dict(sharded.state_dict(all_ranks=True))
    found.update(resumed=take(alone, 2), uninterrupted=take(loader(stream), 7)[5:])
    report(**{f"{case} {rank}": value for case, value in found.items()})
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
