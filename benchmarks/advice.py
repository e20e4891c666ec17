"""Is the advice of `xd.benchmark` true? Each case plants a cause, then does what the report says.

A case counts only if the report's fix holds the expected words. Both rates are the report's own
samples a second, from short runs. Unless a case has a step, a simulated device takes 0.2 ms.
Slow storage is simulated by sleeping.
"""

import argparse
import io
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch_xla
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, default_collate

import xla_data as xd
from benchmarks.harness import CORES, print_table, verdict
from benchmarks.readers.ours import dataset_of
from benchmarks.workloads import IMAGES, WIDE
from xla_data._bench.loaders.recognise import open_adapter
from xla_data._bench.measuring.measure import Options
from xla_data._bench.run import report_on
from xla_data.vision import RandomResizedCrop

RUN_SECONDS = 0.5


@dataclass
class Case:
    cause: str
    advice: str
    """Words that the fix must hold."""
    loader: object
    follow: Callable[[str], object]
    """Makes the new loader, given the fix."""
    step: Callable | None = None


def compute(value=None, count=40_000):
    """A millisecond or two of Python."""
    sum(number * number for number in range(count))
    return value


class Samples:
    def __init__(self, make, length=4096):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def waiting(index):
    time.sleep(0.002)
    return index


def scaled(row):
    return {name: value * 2 for name, value in row.items()}


def cached(dataset, folder, *, warm=True):
    cache = xd.CachedDataset(dataset, tempfile.mkdtemp(dir=folder))
    if warm:
        cache.warmup()
    return cache


def shrunk(records, folder):
    with xd.TFRecordWriter(folder / "small.tfrecord") as writer:
        for sample in records.__getitems__(range(256)):
            image = Image.open(io.BytesIO(sample["image"])).resize((300, 225))
            image.save(file := io.BytesIO(), "JPEG", quality=90)
            writer.write({"image": file.getvalue()})
    return xd.TFRecordDataset([folder / "small.tfrecord"], {"image": xd.Bytes()})


def workers_in(fix):
    return int(re.search(r"num_workers=(\d+)", fix)[1])


def sample_cases(folder):
    wide, load = dataset_of(WIDE), partial(xd.DataLoader, batch_size=256)
    batched = wide.map(scaled, batched=True)
    yield Case(
        "`collate_fn` on 40 columns",
        "map(fn, batched=True)",
        load(wide, collate_fn=lambda rows: scaled(default_collate(rows))),
        lambda _: load(batched),
    )
    yield Case(
        "`map` of samples on 40 columns",
        "map(fn, batched=True)",
        load(wide.map(scaled)),
        lambda _: load(batched),
    )
    yield Case(
        "torch's loader on 40 columns",
        "use xd.DataLoader",
        DataLoader(wide, 256),
        lambda _: load(wide),
    )
    few = dict(list(WIDE.features().items())[:4])
    used = xd.TFRecordDataset(WIDE.files(), few)

    def rewritten(_):
        xd.write(used, f"{folder}/few/part@4")
        return load(xd.TFRecordDataset(folder / "few", few), batch_size=4096)

    yield Case(
        "36 unused features",
        "store only what the step uses",
        load(used, batch_size=4096),
        rewritten,
    )
    row = torch.ones(40)
    yield Case(
        "Samples of 40 fields",
        "a few large arrays",
        load([dict(enumerate(row))] * 4096),
        lambda _: load([row] * 4096),
    )
    yield Case(
        "Slow `collate_fn`",
        "Make collate_fn cheaper",
        load(range(2**16), collate_fn=lambda rows: compute(torch.tensor(rows), 200_000)),
        lambda _: load(range(2**16), collate_fn=torch.tensor),
    )


def worker_cases(folder):
    storage, busy, load = Samples(waiting), Samples(compute), partial(xd.DataLoader, batch_size=8)
    for cause, dataset in ("Slow storage, no workers", storage), ("Python, no workers", busy):
        yield Case(
            cause,
            "Set num_workers=",
            load(dataset),
            lambda fix, dataset=dataset: load(dataset, num_workers=workers_in(fix)),
        )
    yield Case(
        "Python on threads",
        'executor="process"',
        load(busy, num_workers=CORES, executor="thread"),
        lambda _: load(busy, num_workers=CORES, executor="process"),
    )
    yield Case(
        "Python beside a Python step",
        'executor="process"',
        load(busy, batch_size=3, num_workers=1, executor="thread"),
        lambda _: load(busy, batch_size=3, num_workers=1, executor="process"),
        step=partial(compute, count=200_000),
    )
    photos = dataset_of(IMAGES)
    yield Case(
        "JPEGs on one thread",
        "Leave num_workers unset",
        load(photos, num_workers=1),
        lambda _: load(photos),
    )
    yield Case(
        "Large JPEGs",
        "Store smaller images",
        load(photos),
        lambda _: load(
            shrunk(xd.TFRecordDataset(IMAGES.files(), IMAGES.features()), folder).map(
                RandomResizedCrop(IMAGES.size), random=True
            )
        ),
    )
    yield Case(
        "Workers forked for short epochs",
        "persistent_workers=True",
        DataLoader(range(32), 8, num_workers=1),
        lambda _: DataLoader(range(32), 8, num_workers=1, persistent_workers=True),
    )


def cache_cases(folder):
    load = partial(xd.DataLoader, batch_size=8, num_workers=CORES)
    busy, mapped = Samples(compute, 512), xd.as_dataset(range(512)).map(compute)
    yield Case(
        "Costly `__getitem__`",
        "xd.CachedDataset(dataset, path)",
        load(busy),
        lambda _: load(cached(busy, folder)),
    )
    yield Case(
        "Costly transform",
        "xd.CachedDataset(dataset.map(fn), path)",
        load(mapped),
        lambda _: load(cached(mapped, folder)),
    )
    filling = cached(Samples(waiting), folder, warm=False)

    def warmed(_):
        filling.warmup(executor="thread", num_workers=16)
        return load(filling)

    yield Case("A cache that is filling", "call warmup()", load(filling), warmed)


def device_cases():
    pixels = torch.zeros(4, 3, 224, 224, dtype=torch.uint8)
    yield Case(
        "Images as float32",
        "keep images uint8",
        xd.DataLoader([pixels.float()] * 512, None, device="xla"),
        lambda _: xd.DataLoader([pixels] * 512, None, device="xla"),
    )
    lengths = [torch.ones(8, length) for length in range(1, 512)]
    yield Case(
        "Batches of changing shape",
        "one shape",
        xd.MpDeviceLoader(lengths, "xla"),
        lambda _: xd.MpDeviceLoader([torch.ones(8, 512)] * 512, "xla"),
        step=lambda batch: batch.cos().sum(1),
    )
    rows = TensorDataset(torch.ones(2**15, 16))
    network = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(24)))
    network.to(torch_xla.device())
    yield Case(
        "Much tracing, little work",
        "raise batch_size",
        xd.DataLoader(rows, 16, device="xla"),
        lambda _: xd.DataLoader(rows, 64, device="xla"),
        step=lambda batch: network(batch[0]),
    )


def measure(loader, step):
    options = Options(step, step_ms=None if step else 0.2, seconds=RUN_SECONDS)
    with open_adapter(loader) as adapter:
        return report_on(adapter, options).to_dict()


def run(case):
    before = measure(case.loader, case.step)
    fix = before["verdict"]["fix"]
    if case.advice not in fix:
        return [case.cause, before["bottleneck"], f"Not the expected advice: {fix}", "", "MISSED"]
    gain = measure(case.follow(fix), case.step)["samples_per_second"] / before["samples_per_second"]
    advice = case.advice + (str(workers_in(fix)) if case.advice.endswith("=") else "")
    shown = f"`{advice}`" if set(advice) & set("(=") else advice
    return [case.cause, before["bottleneck"], shown, f"{gain:.1f}x", verdict(gain, at_least=1.1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern that the cause must match")
    only = parser.parse_args().only
    warnings.simplefilter("ignore")  # The planted faults draw warnings.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        groups = sample_cases(folder), worker_cases(folder), cache_cases(folder), device_cases()
        rows = [run(case) for cases in groups for case in cases if re.search(only, case.cause)]
    header = ["Planted cause", "Verdict", "Advice", "Gain", "Target 1.1x"]
    print_table("The gain from following the report's advice", header, rows)


if __name__ == "__main__":
    main()
