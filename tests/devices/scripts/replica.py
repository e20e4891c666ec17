"""What each replica sees, under `torch_xla.launch` or under torchrun."""

import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch.utils.data import DataLoader, DistributedSampler

import xla_data as xd
from tests.support.fresh import report

SAMPLES = torch.arange(24)


def consume(loader):
    batches, devices = [], set()
    for batch in loader:
        # A closure runs only if the loader ends the step of this very replica.
        xm.add_step_closure(lambda value: batches.append(value.tolist()), (batch + 0,))
        devices.add(str(batch.device))
    return {"batches": batches, "devices": sorted(devices)}


def sharded(**options):
    return xd.DataLoader(SAMPLES, global_batch_size=8, shuffle=True, seed=3, **options)


def replica(rank):
    sampler = DistributedSampler(SAMPLES, 4, rank, shuffle=False)
    return {
        "direct": consume(sharded(device="xla")),
        "on host": [batch.tolist() for batch in sharded()],
        "wrapped": consume(xd.MpDeviceLoader(DataLoader(SAMPLES, 2, sampler=sampler), "xla")),
        "own sampler": consume(xd.DataLoader(SAMPLES, 2, sampler=sampler, device="xla")),
    }


def launched(rank, early, early_on_host):
    early_on_host.sampler.set_epoch(0)
    before = {
        "early": consume(early),
        "wrapped early": consume(xd.MpDeviceLoader(early_on_host, "xla")),
    }
    report(**{str(rank): replica(rank) | before | {"epoch": early.state_dict()["epoch"]}})


def one_thread_for_all_devices():
    import torch_xla.debug.metrics as met

    devices = torch_xla.devices()
    for count in (10, 3):
        loader = xd.ParallelLoader(torch.arange(count), devices)
        hands = [[batch * 2 for batch in loader.per_device_loader(device)] for device in devices]
        xm.wait_device_ops()
        executed = met.metric_data("ExecuteTime")[0]
        met.clear_all()
        seen = [[[str(batch.device), batch.item() // 2] for batch in hand] for hand in hands]
        report(**{f"dealt {count}": {"hands": seen, "executed": executed}})


def under_torchrun():
    early = [batch.tolist() for batch in sharded()]
    dist.init_process_group("gloo")
    total = torch.zeros((), dtype=torch.int64)
    for batch in sharded(device="xla"):
        part = batch.sum().cpu()
        dist.all_reduce(part)
        total += part
    rank = dist.get_rank()
    report(**{str(rank): {**replica(rank), "early": early, "total": total.item()}})
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        torch_xla.launch(launched, (sharded(device="xla"), sharded()), start_method="fork")
        one_thread_for_all_devices()
    else:
        under_torchrun()
