"""JAX and torchax in one process. Like many scripts, it has no `__main__` guard."""

import dataclasses
import itertools
import os
import sqlite3
import tempfile
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xla_data as xd
from tests.devices.scripts import forking
from tests.devices.scripts.forking import refusal
from tests.support.fresh import report

jax.config.update("jax_num_cpu_devices", 2)
device = jax.devices()[1]
rows = NamedSharding(jax.make_mesh((2,), ("data",)), P("data"))


def upload(batch, where=device):
    return next(iter(xd.MpDeviceLoader([batch], where)))


batch = {
    "half": torch.tensor([1.5, -2], dtype=torch.bfloat16),
    "double": np.array([0.5, np.inf]),
    "long": torch.tensor([-(2**31), 2**31 - 1]),
    "strided": torch.arange(4, dtype=torch.int16)[::2],
    "scalar": torch.tensor(True),
    "made by jax": jnp.arange(2, dtype=jnp.bfloat16),
}
report(
    values={
        n: [str(a.dtype), a.tolist(), len(a.devices())] for n, a in upload(batch, rows).items()
    },
    on_device=upload({"x": np.ones(3), "name": "a"})["x"].devices() == {device},
    refusals=[
        refusal(lambda: upload({"id": torch.tensor([0, 2**31])})),
        refusal(lambda: upload({"id": torch.tensor([[0, -(2**31) - 1], [1, 2]]).T})),
        refusal(lambda: upload({"id": np.array([2**32], np.uint64)})),
        refusal(lambda: upload({"x": np.array([1e300])})),
        refusal(lambda: upload({"x": np.ones(3)}, rows)),
        refusal(lambda: upload({"x": [np.ones(2), np.ones(3)]}, rows)),
        refusal(lambda: upload({"x": np.ones(2), "label": np.ones(2)}, {"x": rows, "lable": rows})),
        refusal(lambda: upload({"x": np.ones(2)}, rows.mesh)),
    ],
)
jax.config.update("jax_enable_x64", True)
report(x64=upload(torch.tensor([2**40])).tolist())
jax.config.update("jax_enable_x64", False)
with jax.enable_x64(True):
    report(x64_here=upload(torch.tensor([2**40])).tolist())

half = jnp.arange(2, dtype=jnp.bfloat16)
samples = [{"z": half + n, "host": np.asarray(half), "n": jnp.int32(n)} for n in range(2)]
collated = [
    next(iter(xd.DataLoader(d, 2, num_workers=0))) for d in (samples, xd.as_dataset(samples))
]
report(collated=[[[n, str(t.dtype), t.tolist()] for n, t in b.items()] for b in collated])


def saved(value):
    with tempfile.TemporaryDirectory() as folder:
        xd.save(value, f"{folder}/saved.pt")
        return xd.load(f"{folder}/saved.pt")


arrays = [half, np.asarray(half), jnp.bool_(True), jnp.zeros((0, 2)), upload(np.eye(2), rows)]
report(
    saved=[
        [str(a.dtype), a.shape, np.array_equal(a, b)]
        for a, b in zip(saved(arrays), arrays, strict=True)
    ],
    saved_key=refusal(lambda: saved([jax.random.key(0)])),
)


def refilled(buffer):
    return (buffer.fill_(n) for n in range(12))


# torch aligns its memory as JAX likes it, and so JAX would take it over.
kept = [list(xd.MpDeviceLoader(refilled(torch.empty(2, 2**16)), to)) for to in (device, rows)]
report(refilled=[[np.unique(batch).tolist() for batch in batches] for batches in kept])

with tempfile.TemporaryDirectory() as folder:
    with xd.TFRecordWriter(f"{folder}/records") as writer:
        for n in range(256):
            writer.write({"x": np.full(4096, n, np.float32)})
    records = xd.TFRecordDataset(f"{folder}/records", {"x": xd.Float((4096,))})
    kept = list(xd.DataLoader(records, 8, device=rows))
    report(pooled=np.unique(np.concatenate([b["x"] for b in kept]), axis=1).ravel().tolist())


@dataclasses.dataclass
class Collated:
    values: torch.Tensor
    pid: int

    def stage(self):
        return stage


class MyError(Exception):
    pass


class Foreign:
    def __init__(self, held=None, bad=None):
        self.lock, self.held, self.bad = threading.Lock(), held, bad

    def __len__(self):
        return 8

    def __getitem__(self, n):
        if n == self.bad:
            raise MyError(n)
        return n * int(os.environ["FACTOR"]) + forking.offset


def from_workers(dataset):
    def collate(samples):
        return Collated(torch.tensor(samples), os.getpid())

    batches = list(xd.DataLoader(dataset, 4, num_workers=2, collate_fn=collate, device=rows))
    assert all(type(batch) is Collated and batch.pid != os.getpid() for batch in batches)
    return [batch.values.tolist() for batch in batches]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Holding:
    """What a fork would give a worker, and a plain pickle would refuse, copy or inflate."""

    def __init__(self, path):
        np.save(path, np.arange(8).reshape(2, 4))
        self.mapped = np.load(path, mmap_mode="r+")[1, ::-1]
        self.file = open(path, "rb")  # noqa: SIM115
        self.shared = torch.zeros(4, dtype=torch.int32).share_memory_()[2:]
        self.windows = torch.arange(2**20).unfold(0, 2**19, 1)  # 2 TB as a copy
        self.strided = np.lib.stride_tricks.sliding_window_view(np.arange(2**20), 2**19)
        self.local = Forwarding(threading.local())
        self.local.inner.value = 3

    def __len__(self):
        return 2

    def __getitem__(self, n):
        self.shared[n] = self.mapped[n] = int(self.mapped[n]) + 10
        magic = os.pread(self.file.fileno(), 1, 1)[0]
        return np.array([self.windows[n, 5], self.strided[n, 6], self.local.value, magic])


stage, forks, workers = "before", [], []
forking.offset = 0  # A worker that imported the module anew would not find this.
os.register_at_fork(before=lambda: forks.append(1))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for os.environ["FACTOR"] in ("1", "2"):
        workers.append(from_workers(Foreign()))
    odd = xd.as_dataset(list(range(8))).filter(lambda n: n % 2)
    workers.append([odd[n] for n in range(len(odd))])
    try:
        from_workers(Foreign(bad=5))
    except MyError as error:
        workers.append(error.args)
    with tempfile.TemporaryDirectory() as folder:
        holding = Holding(f"{folder}/values.npy")
        (seen,) = xd.DataLoader(holding, 2, num_workers=1)
        report(held=[seen.tolist(), holding.shared.tolist(), holding.mapped.tolist()])
stage = "after"
report(stage=Collated(torch.zeros(0), 0).stage())
report(workers=workers, forks=len(forks), warnings=[str(warning.message) for warning in caught])
report(unpicklable=from_workers(Foreign(sqlite3.connect(":memory:"))))

weights = jnp.full((512, 512), 1 / 512)
update = jax.jit(
    lambda w, x: jax.lax.fori_loop(0, 4, lambda _, w: w @ w, w) + 0 * x.sum(), donate_argnums=0
)


def step(batch):
    global weights
    weights = update(weights, batch)


def measure(batches):
    data = xd.benchmark(xd.MpDeviceLoader(batches, jax.devices()[0]), step, steps=8).to_dict()
    return {name: data[name] for name in ("device_idle_fraction", "recompiles", "changing_fields")}


class Batches:
    def __init__(self, sizes, pause=0.0):
        self.sizes, self.pause = sizes, pause

    def __iter__(self):
        for size in self.sizes:
            time.sleep(self.pause)
            yield np.ones(size, np.float32)


fed = measure(Batches([4] * 1000))
start = time.monotonic()
step(upload(np.ones(4, np.float32), jax.devices()[0]))
weights.block_until_ready()
starved = measure(Batches([4] * 1000, pause=5 * (time.monotonic() - start)))
report(fed=fed, starved=starved, ragged=measure(Batches(itertools.count(1))))

if "dim_Dimname" not in torch.ops.aten.prod.overloads():  # torchax 0.0.13 cannot import without it.
    raise SystemExit

import torchax  # noqa: E402

torchax.enable_globally()
samples = [{"x": torch.full((3,), float(n))} for n in range(8)]
model = torch.nn.Linear(3, 1, bias=False).to("jax")
model.weight.data = torch.ones(1, 3).to("jax")
loader = xd.DataLoader(samples, 4, device="jax")
sharded = next(iter(xd.DataLoader(samples, 4, device="jax", input_sharding=rows)))["x"]
report(
    torchax=[model(batch["x"]).jax().ravel().tolist() for batch in loader],
    torchax_sharded=[isinstance(sharded, torchax.tensor.Tensor), sharded.jax().sharding == rows],
    torchax_saved=saved(model.state_dict())["weight"].tolist(),
    torchax_device=xd.benchmark(loader, lambda b: model(b["x"]), steps=2).to_dict()["device"],
)
