"""Accelerate with our loader and with torch's. `two_ranks` runs these."""

import itertools
from functools import partial

import torch
import torch.utils.data as tud
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.utils import set_seed

import xla_data as xd
from tests.integrations.data import Counted, Numbers, ids, packed, record_stream

DATA = list(range(37))
CONFIGS = {
    "default": {},
    "split": {"split_batches": True},
    "dispatch": {"dispatch_batches": True},
    "no dispatch": {"dispatch_batches": False},
    "split dispatch": {"dispatch_batches": True, "split_batches": True},
    "seedable": {"use_seedable_sampler": True, "data_seed": 3},
    "uneven": {"even_batches": False},
    "stateful": {"use_stateful_dataloader": True},
}
# Each takes the loader's class.
LOADERS = {
    "plain": lambda kind: kind(DATA, 4),
    "shuffle": lambda kind: kind(DATA, 4, shuffle=True),
    "drop_last": lambda kind: kind(DATA, 4, shuffle=True, drop_last=True),
    "sampler": lambda kind: kind(DATA, 4, sampler=tud.RandomSampler(DATA)),
    "batch_sampler": lambda kind: kind(DATA, batch_sampler=tud.BatchSampler(DATA, 4, False)),
    "batches as lists": lambda kind: kind(DATA, batch_sampler=[DATA[n : n + 2] for n in (0, 4, 8)]),
    "our dataset": lambda kind: kind(Counted(37), 4, num_workers=0),
    "joined": lambda kind: kind(Counted(37), 4, num_workers=0),
    "tiny": lambda kind: kind(Counted(3), 4, num_workers=0),
    "iterable": lambda kind: kind(Numbers(37), 4),
    "workers": lambda kind: kind(DATA, 4, shuffle=True, num_workers=1),
}
AS_STOCK = [
    *((name, "default") for name in LOADERS),
    *itertools.product(["shuffle", "our dataset", "iterable"], ["split", "dispatch"]),
    *itertools.product(["shuffle", "our dataset"], ["seedable", "uneven"]),
    ("iterable", "no dispatch"),
    ("iterable", "split dispatch"),
]
# Each takes a folder.
OURS = {
    "shuffle": lambda _: LOADERS["shuffle"](xd.DataLoader),
    "iterable": lambda _: LOADERS["iterable"](xd.DataLoader),
    "no seed": lambda _: xd.DataLoader(Counted(37), 4, shuffle=True, num_workers=0),
    "global": lambda _: xd.DataLoader(range(40), global_batch_size=8, shuffle=True),
    "steps": lambda _: xd.DataLoader(Counted(12), 4, shuffle=True, seed=1, steps=5, num_workers=0),
    "records": lambda folder: xd.DataLoader(record_stream(folder), 4, shuffle=True, seed=1),
    "packed": lambda _: xd.DataLoader(packed(), 4, shuffle=True, seed=1, steps=5, num_workers=0),
}
RESUMED = [
    *((name, "default") for name in OURS),
    *itertools.product(["shuffle"], ["seedable", "dispatch", "stateful"]),
    ("iterable", "no dispatch"),
    ("packed", "stateful"),
]
STOPS = [2, 5, 7]


def accelerator(config="default"):
    settings = DataLoaderConfiguration(**CONFIGS[config])
    return Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=settings)


def trace(name, config):
    """Under each loader, all that a loop can see of two epochs and of the rest of a third."""
    results = {}
    for label, kind in {"stock": tud.DataLoader, "ours": xd.DataLoader}.items():
        set_seed(0, device_specific=False)
        acc = accelerator(config)
        loader = acc.prepare(LOADERS[name](kind))
        steps = results[label] = [isinstance(loader, kind)]
        passes = [loader, loader]
        if name == "joined":  # As `join_uneven_inputs` does, which needs GPUs.
            loader.batch_sampler.even_batches = False
        # Accelerate's own skips too few when it dispatches the batches of a sampler.
        if name == "iterable" or "dispatch" not in config:
            passes.append(skip_first_batches(loader, 1))
        for epoch, batches in enumerate(passes):
            batches.set_epoch(epoch)
            steps.append(None if name == "iterable" else len(batches))
            for batch in batches:
                with acc.accumulate():
                    whole = (
                        []
                        if config == "uneven" or name == "joined"
                        else acc.gather_for_metrics(batch).tolist()
                    )
                    steps.append([batch.tolist(), whole, acc.sync_gradients])
    return results


def resume(folder, name, config):
    """Two epochs straight through, and from each checkpoint. The ranks are seeded apart."""

    def run(start):
        acc = accelerator(config)
        set_seed(start, device_specific=True)
        loader = acc.prepare(OURS[name](folder))
        if config != "stateful":
            acc.register_for_checkpointing(loader)
        if start:
            acc.load_state(folder / f"{name}-{config}-{start}")
        seen, first = [], start // 5 if config == "stateful" else max(0, start - 1) // 5
        for epoch in range(first, 2):
            # As Accelerate's examples do, although the state has moved the loader already.
            skips = start - 5 * epoch if start == 7 else 0
            for batch in skip_first_batches(loader, skips) if skips else loader:
                seen.append(ids(batch).tolist())
                if not start and len(seen) in STOPS:
                    acc.save_state(folder / f"{name}-{config}-{len(seen)}")
        acc.wait_for_everyone()
        return seen

    return [run(start) for start in [0, *STOPS]]


def gathered(folder):
    """What `gather_for_metrics` gives over an epoch, where torch's loader has no counterpart."""
    acc, results = accelerator(), {}
    set_seed(0, device_specific=True)
    sampler = tud.DistributedSampler(range(40))
    loaders = {name: OURS[name](folder) for name in ("no seed", "global", "records")}
    loaders["distributed sampler"] = xd.DataLoader(range(40), 4, sampler=sampler)
    loaders["pad_last"] = xd.DataLoader(DATA, global_batch_size=8, pad_last=True)
    for name, loader in loaders.items():
        next(iter(loader))  # A look at the data must not cost a batch.
        batches = (batch[0] if name == "pad_last" else ids(batch) for batch in acc.prepare(loader))
        results[name] = sorted(
            n for batch in batches for n in acc.gather_for_metrics(batch).tolist()
        )
    return results


def reads_after_skipping():
    acc, results = accelerator(), []
    for options in [{"seed": 1}, {"sampler": range(40)}, {"seed": 1, "steps": 5}]:
        loader = acc.prepare(xd.DataLoader(Counted(40), 4, num_workers=0, **options))
        Counted.reads.clear()
        seen = torch.cat(list(acc.skip_first_batches(loader, 3))).tolist()
        results.append([seen, list(Counted.reads), loader.stats()["samples"]])
    return results


def saved_by_the_main_process_alone(folder):
    acc = accelerator()
    loader = acc.prepare(xd.DataLoader(DATA, 4, shuffle=True))
    acc.register_for_checkpointing(loader)
    batches = iter(loader)
    next(batches)
    if acc.is_main_process:
        acc.save_state(folder / "alone")
    rest = [batch.tolist() for batch in batches]
    acc.wait_for_everyone()
    acc.load_state(folder / "alone")
    return [rest, [batch.tolist() for batch in loader]]


def cases(folder):
    for name, config in AS_STOCK:
        yield f"accelerate trace {name}, {config}", partial(trace, name, config)
    for name, config in RESUMED:
        yield f"accelerate resume {name}, {config}", partial(resume, folder, name, config)
    yield "accelerate gathered", partial(gathered, folder)
    yield "accelerate skipping", reads_after_skipping
    yield "accelerate alone", partial(saved_by_the_main_process_alone, folder)
