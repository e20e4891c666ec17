"""What the loader itself costs for each batch: `python -m benchmarks.loader_overhead`.

The dataset does a fixed amount of native work without the GIL (a checksum of a buffer) and returns
three ready tensors, as a record dataset would. The peer is that same work on as many bare threads,
with no order, queue or statistics. The difference in CPU time is the loader's: planning, shuffling,
queueing, waking threads and keeping `stats()`.
"""

import threading
import time
import zlib

import torch

import xla_data as xd
from benchmarks.harness import print_table
from xla_data._loader.workers import usable_cores
from xla_data._ops.dataset import Dataset

BATCHES = 2000


class Checksums(Dataset):
    def __init__(self, batch_size: int, microseconds: float) -> None:
        probe = bytes(2**20)
        fastest = min(_seconds(lambda: zlib.crc32(probe))[0] for _ in range(20))
        self._buffer = bytes(int(len(probe) * microseconds * 1e-6 / fastest))
        self._length = batch_size * BATCHES
        self._ready = {name: torch.zeros(batch_size, 8) for name in "abc"}

    def __len__(self):
        return self._length

    def _batch(self, indices, draw):
        zlib.crc32(self._buffer)
        return dict(self._ready)

    def _samples(self, indices, draw):
        raise NotImplementedError("only whole batches are measured")

    def _identity(self):
        return {}

    def _fingerprint(self):
        return ""


def _seconds(run) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - wall, time.process_time() - cpu


def bare_threads(dataset: Checksums, count: int) -> None:
    def work():
        for _ in range(BATCHES // count):
            dataset._batch(None, None)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def drain(loader) -> None:
    for _ in loader:
        pass


def measure(batch_size: int, microseconds: float, workers: int) -> list[object]:
    dataset = Checksums(batch_size, microseconds)
    loader = xd.DataLoader(dataset, batch_size, shuffle=True, seed=0, num_workers=workers)
    bare, ours = [], []
    for _ in range(3):
        bare.append(_seconds(lambda: bare_threads(dataset, max(1, workers))))
        ours.append(_seconds(lambda: drain(loader)))
    added = (min(cpu for _, cpu in ours) - min(cpu for _, cpu in bare)) / BATCHES * 1e6
    return [batch_size, microseconds, workers, f"{added:.0f}", f"{min(bare)[0] / min(ours)[0]:.0%}"]


def main() -> None:
    cores = min(4, usable_cores())
    cases = [(64, 200, 0), (1024, 200, 0), (64, 200, cores), (1024, 200, cores), (1024, 700, cores)]
    print_table(
        "The loader's own cost, over a dataset whose work is fixed and native",
        ["batch size", "work, µs", "threads", "CPU added, µs a batch", "rate against bare threads"],
        [measure(*case) for case in cases],
    )


if __name__ == "__main__":
    main()
