"""How much of its own rate does a training loop keep, when its step holds the GIL?

XLA traces each step in Python, so a loader's threads and the step take turns. The loop's own rate
is that of the same step, with its step marker, on a batch that is already on the device.

- The Python step is 6 ms of CPU time in arithmetic, and gives the GIL up only when forced to.
- The traced step trains a deep, narrow MLP, so that tracing takes the time and the CPU plugin
  leaves a core free. Its data takes 0.8 of a step to load, asleep.
- The stock pair is torch's DataLoader, with one worker process, inside torch_xla's MpDeviceLoader.
- Rates include the ends of epochs. Contenders take turns, and the median round counts.

`--gil` gives CPU time and GIL handovers in place of rates. A busy machine disturbs those less.
"""

import argparse
import itertools
import statistics
import time
from contextlib import closing

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from benchmarks.gil_clock import restart_with_clock, usage_per_item
from benchmarks.harness import median_ratios, print_table, verdict, warm
from benchmarks.overlap import LOAD_SHARE, Slow, as_it_is, direct, stock
from benchmarks.readers.ours import dataset_of
from benchmarks.workloads import IMAGES, TOKENS, WIDE

STEP_SECONDS, ROUND_SECONDS, ROUNDS = 0.006, 0.3, 15
CASES = [("Tabular", WIDE, 1024), ("Tokens", TOKENS, 64), ("JPEG crops", IMAGES, 4)]


def python_step(_):
    """Timed by the thread's own clock, because a virtual core's speed swings."""
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(number * number for number in range(1000))


def traced_step(width=16, depth=24):
    layers = [torch.nn.Linear(256, width)]
    for _ in range(depth):
        layers += [torch.nn.ReLU(), torch.nn.Linear(width, width)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def resident(batch):
    while True:
        yield batch
        torch_xla.sync()


def endless(loader):
    while True:
        yield from loader


def run(batches, step, seconds):
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        step(next(batches))
        steps += 1
    xm.wait_device_ops()
    return steps


def rate(batches, step):
    # The first steps use up what was loaded ahead during the others' turns.
    run(batches, step, ROUND_SECONDS)
    start = time.perf_counter()
    return run(batches, step, ROUND_SECONDS) / (time.perf_counter() - start)


def shares(name, step, ours, theirs):
    with closing(ours), closing(endless(ours)) as mine, closing(endless(theirs)) as other:
        sources = [resident(next(mine)), mine, other]
        rounds = [[rate(source, step) for source in sources] for _ in range(ROUNDS)]
    alone = statistics.median(rates[0] for rates in rounds)
    _, share, stock_share = median_ratios(rounds)
    met = [verdict(share, at_least=goal) for goal in (0.9, 0.99)]
    return [name, f"{1e3 / alone:.1f}", f"{stock_share:.0%}", f"{share:.0%}", *met]


def loaders():
    for title, workload, size in CASES:
        warm(workload.files())
        dataset, options = dataset_of(workload), {"shuffle": True, "drop_last": True}
        theirs = stock(dataset, size, num_workers=1, persistent_workers=True, **options)
        yield f"{title}, batch {size:,}", direct(dataset, size, **options), theirs


def rates():
    step = python_step
    rows = [shares(f"{name}; Python step", step, *pair) for name, *pair in loaders()]
    step = traced_step()
    batches = resident(xm.send_cpu_data_to_device(Slow(1, 0).batch, torch_xla.device()))
    for batch in itertools.islice(batches, 4):  # It compiles.
        step(batch)
    # Of the fastest step, or loading would set the pace whenever the machine speeds up.
    dataset = Slow(10_000, LOAD_SHARE / max(rate(batches, step) for _ in range(ROUNDS)))
    pair = [make(dataset, collate_fn=as_it_is) for make in (direct, stock)]
    rows.append(shares("Loading asleep; traced step", step, *pair))
    header = ["Data; step", "Step ms", "Stock pair", "xd.DataLoader", "Target 90%", "Aim 99%"]
    print_table("Share of its own rate that the training loop keeps", header, rows)


def gil_use():
    step, rows = python_step, []
    for name, ours, _ in loaders():
        with closing(ours), closing(endless(ours)) as batches:
            run(batches, step, ROUND_SECONDS)
            used = usage_per_item(lambda batches=batches: run(batches, step, 8 * ROUND_SECONDS))
        others = 1e6 * (used.gil - used.gil_on_main_thread)
        rows.append([name, f"{others:.0f}", f"{used.handovers:.1f}"])
    header = ["Data", "Microseconds with the GIL on other threads", "Handovers"]
    print_table("For each batch", header, rows, page=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gil", action="store_true")
    if parser.parse_args().gil:
        restart_with_clock()
        gil_use()
    else:
        rates()
