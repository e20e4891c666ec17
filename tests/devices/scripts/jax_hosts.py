"""JAX on four CPU devices: held by two processes, then by four, then by one."""

import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xla_data as xd
from tests.devices.scripts.forking import refusal, run_job
from tests.support.fresh import report
from xla_data._devices.runtimes import JaxRuntime
from xla_data._doctor.trial import findings

FOLDER = Path(sys.argv[1])
OPTIONS = {"global_batch_size": 8, "shuffle": True, "seed": 5}


class Samples(xd.Dataset):
    def __init__(self, length=32):
        self.length, self.seen = length, []

    def __len__(self):
        return self.length

    def read(self, indices):
        self.seen += indices.tolist()
        return {"id": np.array(indices), "x": np.add.outer(indices * 10.0, np.arange(4))}


class Rows(torch.utils.data.IterableDataset):
    same_on_all_ranks = True

    def __iter__(self):
        return ({"id": n, "x": np.arange(4) + n * 10.0} for n in range(32))


def shardings():
    def on(order, shape, names, *spec):
        return NamedSharding(Mesh(np.array(jax.devices())[order].reshape(shape), names), P(*spec))

    plain, grid = [0, 1, 2, 3], ("data", "model")
    return {
        "line": on(plain, 4, "data", "data"),
        "reversed": on(plain[::-1], 4, "data", "data"),
        "scattered": on([2, 0, 3, 1], 4, "data", "data"),
        "grid": on(plain, (2, 2), grid, "data", "model"),
        "second axis": on(plain, (2, 2), grid[::-1], "data"),
        "swapped axes": on(plain, (2, 2), grid, grid[::-1]),
        "replicated": on(plain, 4, "data"),
        "dict": {"id": on(plain, (2, 2), grid, "data"), "x": on(plain, (2, 2), grid, grid)},
        "dict with None": {"id": None, "x": on(plain, 4, "data", "data")},
    }


def ids(batches):
    """Each global batch's ids, having checked that its other column belongs to them."""
    found = [process_allgather(batch, tiled=True) for batch in batches]
    for batch in found:
        np.testing.assert_array_equal(batch["x"], np.add.outer(batch["id"] * 10.0, np.arange(4)))
    return [batch["id"].tolist() for batch in found]


def join(rank, count, address):
    jax.config.update("jax_num_cpu_devices", 4 // count)
    if count > 1:
        jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)


def checkpointer():
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def first_run(rank, count, address):
    join(rank, count, address)
    seen, all_shardings = {}, shardings()
    line, scattered = all_shardings["line"], all_shardings["scattered"]
    for name, sharding in all_shardings.items():
        samples = Samples()
        batches = list(xd.DataLoader(samples, **OPTIONS, executor="thread", device=sharding))
        wanted = sharding["x"] if isinstance(sharding, dict) else sharding
        assert batches[0]["x"].sharding == wanted
        seen[name] = {"batches": ids(batches), "read": sorted(set(samples.seen))}

    here = {"num_workers": 0, "device": scattered}
    inner = xd.DataLoader(Samples(), **OPTIONS, num_workers=0)
    seen["wrapped"] = ids(xd.MpDeviceLoader(inner, all_shardings["second axis"]))
    seen["foreign"] = ids(xd.DataLoader(list(Rows()), **OPTIONS, **here))
    seen["iterable"] = ids(xd.DataLoader(Rows(), global_batch_size=8, **here))
    records = xd.TFRecordStream(FOLDER / "records", {"id": xd.Int64(), "x": xd.Float((4,))})
    seen["records"] = ids(xd.DataLoader(records, global_batch_size=8, drop_last=True, **here))
    stream = xd.DataLoader(Samples(256).stream(), **OPTIONS, **here, steps=4)
    seen["stream"] = ids(islice(stream, 2))
    stream_states = stream.state_dict(all_ranks=True)
    global_ids = next(iter(xd.DataLoader(Samples(), **OPTIONS, **here)))["id"]
    xd.save({"id": global_ids, "data": stream_states}, FOLDER / "saved.pt")
    if jax.process_index() == 0:
        report(saved=xd.load(FOLDER / "saved.pt")["id"].tolist())
    own = torch.utils.data.DataLoader(list(Rows())[rank::2], 4)
    seen["own rows"] = ids(xd.MpDeviceLoader(own, line))
    seen["on host"] = [b["id"].tolist() for b in xd.DataLoader(Samples(), **OPTIONS, num_workers=0)]
    padded = xd.DataLoader(Samples(11), global_batch_size=8, pad_last=True, **here)
    last, mask = process_allgather(list(padded)[-1], tiled=True)
    seen["padded"] = [last["id"][mask].tolist(), mask.tolist()]

    measured = []
    for loader in (
        xd.DataLoader(Samples(), **OPTIONS, **here),
        xd.MpDeviceLoader(xd.DataLoader(Samples(), **OPTIONS), all_shardings["second axis"]),
    ):
        xd.benchmark(loader, measured.append, steps=2)
    seen["benchmarked"] = ids(measured)

    def with_total(samples):
        return {"id": torch.tensor([s["id"] for s in samples]), "total": torch.tensor(len(samples))}

    seen["refusals"] = [
        refusal(lambda: xd.DataLoader(Samples(), 8, **here)),
        refusal(lambda: xd.MpDeviceLoader(own, all_shardings["second axis"])),
        refusal(lambda: xd.DataLoader(Samples(), **OPTIONS, **here, collate_fn=with_total)),
        refusal(lambda: xd.DataLoader(Samples(), global_batch_size=6, drop_last=True, **here)),
    ]

    loader = xd.DataLoader(Samples(), **OPTIONS, **here)
    batches = iter(loader)
    next(batches)
    state = ocp.args.Composite(
        loader=ocp.args.JsonSave(loader.state_dict()), stream=ocp.args.JsonSave(stream_states)
    )
    checkpointer().save(FOLDER / "checkpoint", state)
    (FOLDER / str(rank)).mkdir()
    seen["doctor"] = list(
        islice(findings(JaxRuntime(), str(FOLDER / str(rank))), 4)
    )  # not the rate
    report(**{f"host {rank}": seen})


def second_run(rank, count, address):
    join(rank, count, address)
    wanted = ocp.args.Composite(loader=ocp.args.JsonRestore(), stream=ocp.args.JsonRestore())
    saved = checkpointer().restore(FOLDER / "checkpoint", wanted)
    seen = {}
    for name in ("scattered", "second axis"):
        loader = xd.DataLoader(Samples(), **OPTIONS, num_workers=0, device=shardings()[name])
        loader.load_state_dict(saved.loader)
        seen[name] = ids(loader)
    options = {**OPTIONS, "num_workers": 0, "steps": 4}
    stream = xd.DataLoader(Samples(256).stream(), **options, device=shardings()["reversed"])
    stream.load_state_dict(saved.stream)
    seen["stream"] = ids(stream)
    seen["stream alone"] = [
        batch["id"].tolist()
        for batch in xd.DataLoader(Samples(256).stream(), **options, rank=0, world_size=1)
    ]
    report(**{f"resumed {rank} of {count}": seen})


with xd.TFRecordWriter(FOLDER / "records") as writer:
    for row in Rows():
        writer.write(row)
run_job(first_run, 2)
run_job(second_run, 4)
run_job(second_run, 1)
