"""One process drives four devices. It exits with passes under way, which must not hang or crash."""

import itertools
from unittest import mock

import torch
import torch_xla
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.utils.data import DataLoader

import xla_data as xd
from tests.devices.scripts.forking import refusal
from tests.support.fresh import report


class Samples:
    def __init__(self, length=16):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, n):
        self.read.append(n)
        return {"image": torch.full((2, 4, 4), float(n)), "label": n, "name": str(n)}


def layout(tensor):
    """The shape of each device's shard, or "whole" if every device holds all of it."""
    annotation = torch_xla._XLAC._get_xla_sharding_spec(tensor)
    if "devices" not in annotation:
        return "whole"
    shards = xs.XLAShardedTensor(tensor).local_shards
    assert len({shard.shard_device for shard in shards}) == 4
    return list(shards[0].data.shape)


def describe(batch):
    return [layout(batch["image"]), layout(batch["label"]), batch["label"].tolist(), batch["name"]]


def train(loader):
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 1).to(getattr(loader, "device", "cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in loader:
        optimizer.zero_grad()
        predicted = model(batch["image"].flatten(1))[:, 0]
        (predicted - batch["label"]).square().mean().backward()
        optimizer.step()
    return model.weight.tolist()[0]


def direct(sharding, length=16, **options):
    return xd.DataLoader(Samples(length), 8, device="xla", input_sharding=sharding, **options)


def wrapped(sharding, length=16, **options):
    inner = DataLoader(Samples(length), 8)
    return xd.MpDeviceLoader(inner, "xla", input_sharding=sharding, **options)


early = xd.DataLoader(Samples(), global_batch_size=8)
xr.use_spmd()
line = xs.Mesh(list(range(4)), (4,), ("data",))
grid = xs.Mesh(list(range(4)), (2, 2), ("data", "model"))
rows = xs.ShardingSpec(line, ("data", None))
shardings = {
    "one": rows,
    "minibatch": xs.ShardingSpec(line, ("data", None), minibatch=True),
    "grid": xs.ShardingSpec(grid, ("data", None, "model", None)),
    "both axes": xs.ShardingSpec(grid, (("data", "model"), None)),
    "dict": {"image": rows, "label": None},
}
for make in (direct, wrapped):
    seen = {name: describe(list(make(sharding))[1]) for name, sharding in shardings.items()}
    for name in ("one", "dict"):
        batch, mask = list(make(shardings[name], 11, pad_last=True))[1]
        seen[f"padded {name}"] = [layout(batch["image"]), layout(mask), mask.tolist()]
    seen["weights"] = train(make(rows))
    seen["uneven"] = refusal(lambda make=make: make(shardings["minibatch"], 11))
    seen["misspelt"] = refusal(lambda make=make: make({"imgae": rows, "label": rows}))
    permuted = xs.ShardingSpec(xs.Mesh([2, 0, 3, 1], (4,), ("data",)), ("data", None), True)
    batch = next(iter(make({"image": permuted, "label": rows})))
    seen["permuted"] = (batch["image"][:, 0, 0, 0] * 10 + batch["label"]).tolist()
    report(**{make.__name__: seen})


def error_types(module, batch, sharding):
    """The built-in classes of the error that uploading this batch raises."""
    loader = module.ParallelLoader([], [torch_xla.device()], input_sharding=sharding)
    try:
        loader.send_cpu_data_to_device([batch], torch_xla.device())
    except Exception as error:
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


x = torch.zeros(8, 2)
mistakes = [({"x": x, "y": x}, {"x": rows}), (x, {"x": rows}), (x[:3], shardings["minibatch"])]
report(errors=[[error_types(module, *mistake) for mistake in mistakes] for module in (pl, xd)])
report(cpu_weights=train(DataLoader(Samples(), 8)))


def own_shards(batch):
    """The samples that devices 2 and 3 hold of each column."""
    shards = [xs.XLAShardedTensor(batch[name]).local_shards[2:] for name in ("image", "label")]
    return [[s.data.reshape(len(s.data), -1)[:, 0].tolist() for s in each] for each in shards]


def host(sharding, samples, **options):
    options |= {"global_batch_size": 8, "device": "xla", "input_sharding": sharding}
    return xd.DataLoader(samples, **options)


def on(order, shape, *spec):
    return xs.ShardingSpec(xs.Mesh(order, shape, ("a", "b")[: len(shape)]), spec)


meshes = {
    "reversed": on([3, 2, 1, 0], (4,), "a", None),
    "scattered": on([2, 0, 3, 1], (4,), "a", None),
    "grid": on([0, 1, 2, 3], (2, 2), "a", None, "b", None),
    "second axis": on([0, 1, 2, 3], (2, 2), "b", None),
    "swapped axes": on([0, 1, 2, 3], (2, 2), ("b", "a"), None),
    "dict": {"image": rows, "label": on([0, 1, 2, 3], (2, 2), "a")},
}
one_process = {name: list(map(own_shards, host(mesh, Samples()))) for name, mesh in meshes.items()}

# The CPU plugin cannot join hosts, so this process is told that it is the second of two.
with (
    mock.patch.multiple(xr, process_index=lambda: 1, process_count=lambda: 2),
    mock.patch.object(torch_xla._XLAC, "_xla_get_runtime_devices", return_value=["CPU:2", "CPU:3"]),
):
    for name, mesh in meshes.items():
        samples = Samples(8)
        shards = list(map(own_shards, host(mesh, samples)))
        wrapped_loader = xd.MpDeviceLoader(
            xd.DataLoader(Samples(), global_batch_size=8), "xla", input_sharding=mesh
        )
        same = [shards, list(map(own_shards, wrapped_loader))]
        report(**{f"second host {name}": [sorted(samples.read), one_process[name], *same]})

    # Here torch_xla deals the rows out itself, to what it knows are four local devices.
    minibatch = xd.MpDeviceLoader(early, "xla", input_sharding=shardings["minibatch"])
    replicas = xs.ShardingSpec(grid, ("model", None), minibatch=True)
    report(
        second_host_minibatch=[batch["label"].tolist() for batch in minibatch],
        second_host_refusals=[
            refusal(lambda: wrapped(replicas)),
            refusal(lambda: host(None, Samples(), rank=1, world_size=2)),
        ],
    )

zeros = itertools.repeat(torch.zeros(8, 1024))
endless = iter(xd.MpDeviceLoader(zeros, "xla", input_sharding=rows))
unfinished = iter(direct(rows, 10_000))
next(endless), next(unfinished)
