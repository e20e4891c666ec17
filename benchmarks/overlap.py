"""Does loading hide behind the device's work? Our loaders beside torch_xla's, on an XLA device.

The stock pair is torch's DataLoader inside torch_xla's MpDeviceLoader. Contenders take turns, and
the best of three rounds counts.

- Latency, overlap and the epoch's boundary use a dataset whose batches each take a fixed time
  asleep, as a read from storage does. Overlap is also taken with that time spent in Python, which
  competes for the GIL, in one worker process.
- The simulated step sleeps for a fixed time. The traced step is a real lazy training step of a
  small MLP; on the CPU plugin it shares the cores with the loader. The device-only rate is the
  same step on a batch that is already on the device. Loading is set to 0.8 of that step's time.
  Rates run from the first batch's arrival until the device has finished the last step.
- Throughput has no step. It is compared at equal numbers of workers, and best against best.
"""

import argparse
import time
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.utils.data import DataLoader, TensorDataset, random_split
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import xla_data as xd
from benchmarks.harness import best_rates, print_table, verdict

BATCH = 128
LOAD_SHARE = 0.8
ROUNDS = 3


def stock(dataset, batch_size=BATCH, **options):
    return MpDeviceLoader(DataLoader(dataset, batch_size, **options), torch_xla.device())


def wrapped(dataset, batch_size=BATCH, **options):
    return xd.MpDeviceLoader(DataLoader(dataset, batch_size, **options), "xla")


def direct(dataset, batch_size=BATCH, **options):
    return xd.DataLoader(dataset, batch_size, device="xla", **options)


LOADERS = {"stock pair": stock, "xd.MpDeviceLoader": wrapped, "xd.DataLoader": direct}


class Slow:
    """Each batch takes `seconds`, asleep or in Python."""

    def __init__(self, batches, seconds, *, in_python=False):
        self.batches, self.seconds, self.in_python = batches, seconds, in_python
        self.batch = torch.randn(BATCH, 256), torch.randn(BATCH, 1)

    def __len__(self):
        return self.batches * BATCH

    def __getitems__(self, indices):
        end = time.perf_counter() + self.seconds
        if not self.in_python:
            time.sleep(self.seconds)
        while time.perf_counter() < end:
            pass
        return self.batch


def as_it_is(batch):
    return batch


class Plain:
    """A typical hand-written dataset: a little Python and NumPy for each sample."""

    def __init__(self, count, shape):
        self.count = count
        self.pixels = np.random.default_rng(0).integers(256, size=(64, *shape), dtype=np.uint8)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.from_numpy(self.pixels[index % 64] / np.float32(255)), index % 10


def traced_step():
    widths = [256, 384, 384, 384]
    layers = [(torch.nn.Linear(a, b), torch.nn.ReLU()) for a, b in pairwise(widths)]
    model = torch.nn.Sequential(*sum(layers, ()), torch.nn.Linear(widths[-1], 1)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def on_device(steps):
    batch = xm.send_cpu_data_to_device(Slow(1, 0).batch, torch_xla.device())
    for _ in range(steps):
        yield batch
        torch_xla.sync()


def step_rate(batches, step):
    start, count = None, 0
    for batch in batches:
        start = start or time.perf_counter()
        step(batch)
        count += 1
    xm.wait_device_ops()
    return count / (time.perf_counter() - start)


def waits(loader, epochs):
    """The wait for each epoch's first batch, from the end of the step before it."""
    found, asked = [], time.perf_counter()
    for _ in range(epochs):
        for number, _ in enumerate(loader):
            if number == 0:
                found.append(time.perf_counter() - asked)
            asked = time.perf_counter()
    return found


def latency(load=0.05):
    rows = []
    for workers, persistent in ((0, False), (2, True), (2, False)):
        options = {"num_workers": workers, "persistent_workers": persistent}
        label = f"{workers}, {'persistent' if persistent else 'forked anew'}" if workers else 0
        for name, make in LOADERS.items():
            loader = make(Slow(9, load), collate_fn=as_it_is, **options)
            first, *later = (seconds / load for seconds in waits(loader, 3))
            # With workers the first epoch also starts processes, so only later ones are judged.
            worst = max(min(later), 0 if workers else first)
            met = "" if make is stock else verdict(worst, at_most=1.25)
            rows.append([name, label, f"{first:.2f}", f"{min(later):.2f}", met])
    header = ["Loader", "Workers", "First batch", "Epoch boundary", "Target: about one"]
    print_table(f"Waits, in load times of {load * 1000:.0f} ms", header, rows)


def overlap(seconds):
    real = traced_step()
    step_rate(on_device(3), real)
    cases = [
        ("simulated, 20 ms", lambda _: time.sleep(0.02), "asleep"),
        ("simulated, 20 ms", lambda _: time.sleep(0.02), "in Python"),
        ("traced", real, "asleep"),
    ]
    rows = []
    for label, step, loading in cases:
        rate = max(step_rate(on_device(10), step) for _ in range(2))
        load, steps = LOAD_SHARE / rate, max(4, round(seconds * rate))
        in_python = loading == "in Python"
        dataset = Slow(steps, load, in_python=in_python)
        workers = {"num_workers": 1, "persistent_workers": True} if in_python else {}
        sources = {"alone": partial(on_device, steps)}
        for name, make in LOADERS.items():
            loader = make(dataset, collate_fn=as_it_is, **workers)
            sources[name] = partial(iter, loader)
        best = dict.fromkeys(sources, 0.0)
        for _ in range(ROUNDS):
            for name, source in sources.items():
                best[name] = max(best[name], step_rate(source(), step))
        shares = [best[name] / best["alone"] for name in LOADERS]
        met = "reported" if step is real else verdict(min(shares[1:]), at_least=0.97)
        rows.append([label, loading, f"{best['alone']:.1f}", *(f"{s:.1%}" for s in shares), met])
    header = ["Step", "Loading", "Device-only steps/s", *LOADERS, "Target: 97%"]
    print_table(
        f"Share of the device-only step rate, loading {LOAD_SHARE} of a step",
        header,
        rows,
        page=False,
    )


def throughput(samples):
    tensors = TensorDataset(torch.randn(samples, 784), torch.randint(10, (samples,)))
    rows = []
    for label, dataset, size, target in (
        ("TensorDataset, 784 floats", tensors, BATCH, 3),
        ("random_split of it", random_split(tensors, [0.9, 0.1])[0], BATCH, 3),
        ("Python, 784 floats", Plain(samples // 2, (784,)), BATCH, 1),
        ("Python, 3 x 224 x 224 floats", Plain(samples // 40, (3, 224, 224)), 32, 1),
    ):
        loaders = {
            (make, workers): make(dataset, size, num_workers=workers, shuffle=True, drop_last=True)
            for make in (stock, direct)
            for workers in (0, 2)
        }
        passes = {key: partial(count_samples, loader, size) for key, loader in loaders.items()}
        rates = best_rates(passes, ROUNDS)
        for make in (stock, direct):
            rates[make, "best"] = max(rates[make, 0], rates[make, 2])
        for workers in (0, 2, "best"):
            theirs, ours = rates[stock, workers], rates[direct, workers]
            ratio = ours / theirs
            met = f"{target}x {verdict(ratio, at_least=target)}"
            rows.append([label, workers, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ratio:.2f}", met])
    header = ["Dataset", "Workers", "Stock pair", "xd.DataLoader", "Ratio", "Target"]
    print_table("Samples/s to the device", header, rows, page=False)
    best = [[label, *rest] for label, workers, *rest in rows if workers == "best"]
    print_table("At the better of 0 and 2 workers, in samples/s", [header[0], *header[2:]], best)


def count_samples(loader, batch_size):
    return sum(batch_size for _ in loader)


if __name__ == "__main__":
    parts = {"latency": latency, "overlap": partial(overlap, 0.8)}
    parts["throughput"] = partial(throughput, 60_000)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts, action="append")
    for part in parser.parse_args().only or parts:
        parts[part]()
