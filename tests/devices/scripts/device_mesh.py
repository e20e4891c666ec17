"""Four gloo processes on a mesh of two data-parallel pairs."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import xla_data as xd
from tests.devices.scripts.forking import refusal, run_job
from tests.support.fresh import report
from xla_data._devices.runtimes import TorchRuntime
from xla_data._doctor.trial import findings

FOLDER = sys.argv[1]
OPTIONS = {"global_batch_size": 8, "shuffle": True, "seed": 5, "num_workers": 0}


def lists(batches):
    return [(batch["n"] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def main(rank, count, address):
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=count)

    def mesh(*names):
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)

    def loader(device, **options):
        return xd.DataLoader(torch.arange(32), **OPTIONS, device=device, **options)

    grid = mesh("dp", "tp")
    seen = {
        "whole mesh": lists(loader(grid)),
        "data axis": lists(loader("cpu", input_sharding=grid["dp"])),
        "second axis": lists(loader(mesh("tp", "dp"))),
        "two data axes": lists(loader(mesh("dp_replicate", "dp_shard"))),
        "refusal": refusal(lambda: loader(mesh("x", "y"))),
    }

    features = {"n": xd.Int64()}
    datasets = {
        "dataset": xd.TFRecordDataset(f"{FOLDER}/part-*", features),
        "stream": xd.TFRecordStream(f"{FOLDER}/part-*", features),
        "stream by files": xd.TFRecordStream(f"{FOLDER}/part-*", features, steps_per_epoch=4),
    }
    for name, dataset in datasets.items():
        first, second = (
            xd.DataLoader(dataset, **OPTIONS, drop_last=True, device=grid) for _ in range(2)
        )
        batches = iter(first)
        before = lists([next(batches)])
        dcp.save({"loader": first}, checkpoint_id=f"{FOLDER}/{name}")
        dcp.load({"loader": second}, checkpoint_id=f"{FOLDER}/{name}")
        seen[name] = {"before": before, "after": lists(batches), "resumed": lists(second)}

    weight = distribute_tensor(torch.arange(8.0), grid, [Shard(0), Shard(0)])
    xd.save({"weight": torch.nn.Parameter(weight)}, f"{FOLDER}/saved.pt")
    dist.barrier()
    seen["saved"] = xd.load(f"{FOLDER}/saved.pt")["weight"].tolist()

    os.mkdir(f"{FOLDER}/{rank}")
    seen["doctor"] = next(
        found for found in findings(TorchRuntime(), f"{FOLDER}/{rank}") if "samples" in found
    )
    report(**{str(rank): seen})
    dist.destroy_process_group()


for part in range(4):
    with xd.TFRecordWriter(f"{FOLDER}/part-{part}") as writer:
        for n in range(8 * part, 8 * part + 8):
            writer.write({"n": n})
run_job(main, 4)
