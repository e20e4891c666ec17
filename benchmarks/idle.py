"""Is the reported idle time true? And what does `loader.stats()` cost?

Idle time. One worker sleeps for each batch and the step takes S, for load/step ratios from 0 to 4.
On the XLA device (the CPU plugin, with our loader and with the stock pair) the step is a sort,
which runs on one thread. So the kernel knows the truth without torch_xla's metrics: the device was
busy for the CPU time charged to XLA's threads during the measured steps, and idle for the rest of
their wall time. That needs an otherwise idle machine.

"Model" is max(0, 1 - S/L), where the dataset notes that it is read every L. It is the truth for the
simulated device, whose S is given. For XLA it is a cross-check, and a rough one near a ratio of 1,
where the stock pair's queue of 24 batches absorbs the difference. The last column is the share of
time in `next()`, which is often mistaken for idle time.

Statistics. They cannot be turned off, and 10 microseconds would drown in a whole batch's noise. So
all that the loader does for them on a batch's behalf is timed by itself: the trace, every stage's
span, the counters, the totals, and a `stats()` call every 100 batches. Worker processes also pickle
the spans and counters. The best of 300 rounds is shown, since noise only adds time.
"""

import argparse
import os
import pickle
import statistics
import threading
import time
import timeit

from tests.support.loopback import stay_on_loopback

stay_on_loopback()

import torch  # noqa: E402
import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
from torch_xla.distributed.parallel_loader import MpDeviceLoader  # noqa: E402

import xla_data as xd  # noqa: E402
from benchmarks.harness import print_table, verdict  # noqa: E402
from xla_data._loader.stats import Stats  # noqa: E402
from xla_data._profiler import annotate, annotator  # noqa: E402
from xla_data._sources.protocol import Outcome  # noqa: E402
from xla_data._timing import Span, Trace, count, stage  # noqa: E402

RATIOS = (0, 0.5, 1, 1.5, 2, 4)
SIMULATED_SECONDS = 0.01


class Sleeper(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds, self.began = seconds, []

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        self.began.append(time.perf_counter())
        time.sleep(self.seconds)
        return torch.full((4,), float(index))


class SortStep:
    def __init__(self, size=60_000):
        self.state = torch.randn(size).to(torch_xla.device())
        self.began = []
        resident = torch.ones(1, 4).to(torch_xla.device())
        self._threads = []
        for _ in range(4):
            start = time.perf_counter()
            self(resident)
            torch_xla.sync()
            xm.wait_device_ops()
            self.nominal_seconds = time.perf_counter() - start
        python = {thread.native_id for thread in threading.enumerate()}
        self._threads = [
            tid for tid in map(int, os.listdir("/proc/self/task")) if tid not in python
        ]

    def __call__(self, batch):
        self.began.append(self.executed_seconds())
        self.state = (self.state * 1000 + batch.mean()).sin().sort().values

    def executed_seconds(self):
        # Linux derives the id of a thread's CPU clock from the thread's own id.
        return sum(time.clock_gettime(~tid << 3 | 6) for tid in self._threads)


def loader_for(kind, dataset):
    if kind == "XLA, stock pair":
        return MpDeviceLoader(torch.utils.data.DataLoader(dataset), torch_xla.device())
    device = None if kind == "simulated" else "xla"
    return xd.DataLoader(dataset, num_workers=1, executor="thread", device=device)


def idle_row(kind, ratio, step, steps):
    real = kind != "simulated"
    dataset = Sleeper(ratio * (step.nominal_seconds if real else SIMULATED_SECONDS))
    arguments = {"step": step} if real else {"step_ms": 1e3 * SIMULATED_SECONDS}
    data = xd.benchmark(loader_for(kind, dataset), steps=steps, **arguments).to_dict()
    steps = data["steps"]  # rounded up to whole bursts
    # The joint run comes last, and begins with the device at rest.
    seconds = (step.executed_seconds() - step.began[-steps]) / steps if real else SIMULATED_SECONDS
    load = (dataset.began[-1] - dataset.began[-1 - steps]) / steps
    truth = model = max(0.0, 1 - seconds / load)
    if real:
        truth = max(0.0, 1 - steps * seconds / data["runs"]["together"]["seconds"])
        step.nominal_seconds = seconds  # the machine's speed drifts
    error = 100 * abs(data["device_idle_fraction"] - truth)
    in_next = data["waits_ms"]["step_for_batch"] / data["runs"]["together"]["ms_per_step"]
    return [
        kind,
        f"{dataset.seconds / seconds:.2f}",
        f"{1e3 * seconds:.1f}",
        f"{truth:.1%}",
        f"{data['device_idle_fraction']:.1%}",
        f"{error:.1f}",
        verdict(error, at_most=5),
        f"{model:.1%}",
        f"{in_next:.0%}",
    ]


def stats_seconds(batches=200):
    stats, outcome, start = Stats(), Outcome(samples=64, nbytes=4096), time.perf_counter()
    for number in range(batches):
        asked = time.monotonic()
        with Trace(annotator()) as trace:
            trace.switch("read")
            count("bytes_read", 4096)
            count("cache_hits", 64)
            for name in ("transform", "collate"):
                with stage(name):
                    pass
            trace.switch(None)
        with annotate("upload"):
            trace.spans.append(Span("upload", time.monotonic(), time.monotonic()))
        outcome.spans, outcome.counts = trace.spans, trace.counts
        stats.add(outcome, asked, asked, time.monotonic(), 1)
        if number % 100 == 0:
            stats.summary()
    seconds = (time.perf_counter() - start) / batches
    # A worker process sends its spans and counts in a message that it would send anyway.
    sending = pickling_seconds(trace.spans[:-1], trace.counts) - pickling_seconds([], {})
    return seconds, sending


def pickling_seconds(*message, times=200):
    rounds = timeit.repeat(lambda: pickle.loads(pickle.dumps(message, 5)), number=times, repeat=3)
    return min(rounds) / times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=36)
    steps = parser.parse_args().steps
    step = SortStep()
    kinds = ("XLA, xd.DataLoader", "XLA, stock pair", "simulated")
    header = ["Device", "Load/step", "Step ms", "Truth", "Reported", "Points off"]
    header += ["Target: at most 5", "Model", "next()"]
    rows = {kind: [idle_row(kind, ratio, step, steps) for ratio in RATIOS] for kind in kinds}
    print_table(
        "Device idle time", header, [row for each in rows.values() for row in each], page=False
    )
    worst = [[kind, max((row[5] for row in each), key=float)] for kind, each in rows.items()]
    print_table("Over loads of 0 to 4 steps", ["Device", "Largest error, percentage points"], worst)
    keeping, sending = zip(*(stats_seconds() for _ in range(300)), strict=True)
    shares = [min(keeping) / 1e-3, (min(keeping) + statistics.median(sending)) / 1e-3]
    print_table(
        "Cost of the loader's statistics",
        ["Workers", "Microseconds a batch", "Of a 1 ms batch", "Target: under 1%"],
        [
            [workers, f"{1e3 * share:.1f}", f"{share:.2%}", verdict(share, at_most=0.01)]
            for workers, share in zip(("threads", "processes"), shares, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
