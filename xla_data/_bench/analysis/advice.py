"""What to change in a loader. A remedy is named only where the figures say that it can help.

benchmarks/advice.py plants each cause, follows the advice and measures the gain.
"""

import math

from xla_data._bench.wording import Data, counted

_HOST_STAGES = ("read", "transform", "collate")
_SATURATED = 0.85
"""The share of the cores from which more workers only take turns."""
_MOST_WORKERS = 64
# Upper estimates of what reading from a CachedDataset costs.
_CACHE_MS_PER_SAMPLE, _CACHE_MS_PER_MEGABYTE = 0.02, 1.0


def for_stage(data: Data, name: str) -> str:
    """For a loader that sets the pace, with `name` as its slowest stage."""
    loader = data["loader"]
    if any(finding["kind"] == "overhead" for finding in data["findings"]):
        fix = "Most of the loader's time is outside its stages: use larger batches or epochs"
        processes = loader.get("executor") == "process"
        return fix + ", and set persistent_workers=True" * processes + "."
    if name == "upload":
        return (
            "Send fewer bytes: keep images uint8 and convert them on the device, give features a "
            "narrower dtype=, and drop the fields that the step does not use."
        )
    if "workers" not in loader:
        return (
            "All time inside this loader counts as reading. Wrap its dataset in xd.DataLoader "
            "with num_workers= to prepare batches in parallel and see each stage."
        )
    alone, step = data["runs"]["loader"], data["runs"]["step"]
    keeps_up_alone = alone and step and alone["ms_per_step"] < step["ms_per_step"]
    if keeps_up_alone and (process_fix := for_training_thread(data)):
        return process_fix
    less_work = {"read": _read, "transform": _transform, "collate": _collate}[name](data)
    # Building samples costs far more than any number of workers can make up for.
    if name == "collate" and loader["columnar"] and _builds_samples(loader):
        return less_work
    return f"{_workers(data)} {less_work}".strip()


def for_training_thread(data: Data) -> str | None:
    """For a loader whose Python takes much of the step's time, if worker processes avoid that."""
    loader, kept = data["loader"], data["training_thread"]["share_kept"]
    in_process = loader.get("executor") in ("thread", "inline") and not loader["native"]
    if kept is None or kept > 0.8 or not in_process or data["usable_cores"] < 2:
        return None
    fix = 'executor="process"' if loader["workers"] else "num_workers=1"
    return f"The loader's Python takes {1 - kept:.0%} of the training thread's time: set {fix}."


def _builds_samples(loader: Data) -> bool:
    return loader["own_collate_fn"] or loader["maps_samples"] or not loader["batched_reads"]


def _collate(data: Data) -> str:
    loader = data["loader"]
    if not loader["columnar"]:
        if loader["own_collate_fn"]:
            return "Make collate_fn cheaper."
        return "Stacking costs the same for each field: return a few large arrays in each sample."
    if not _builds_samples(loader):
        return "Read fewer features, and give each a spec of one shape, with pad_to= if need be."
    changes = {
        "drop collate_fn and do its work in dataset.map(fn, batched=True)": "own_collate_fn",
        "give map a function of the whole batch, with map(fn, batched=True)": "maps_samples",
    }
    steps = [change for change, cause in changes.items() if loader[cause]]
    if not loader["batched_reads"]:
        steps.insert(0, "use xd.DataLoader")
    return (
        "The time goes to building single samples and stacking them again. The dataset can give "
        f"whole batches: {', and '.join(steps)}."
    )


def _transform(data: Data) -> str:
    loader = data["loader"]
    fixes = []
    if loader["maps_samples"]:
        fixes.append("If the function can take a whole batch, use map(fn, batched=True).")
    if loader["native"] and loader["random"]:
        fixes.append("Store smaller images, which decode faster.")
    elif _cache_pays(data, "transform"):
        part = "its deterministic part" if loader["random"] else "its results"
        fixes.append(f"Store {part} with xd.CachedDataset(dataset.map(fn), path).")
    return " ".join(fixes) or "Make the transform cheaper, or move it to the device."


def _read(data: Data) -> str:
    cache = data["cache"]
    if cache["samples"]["misses"]:
        return "The CachedDataset is still filling: call warmup(), or measure a later epoch."
    if cache["files"]["misses"] or cache["bytes_downloaded"]:
        return (
            "Files are being downloaded. If that goes on after the first epoch, give xd.FileCache "
            "a larger limit=."
        )
    if not data["loader"]["cached"] and _cache_pays(data, "read"):
        return "Keep the samples on a local disk with xd.CachedDataset(dataset, path)."
    return "Read fewer bytes: store only what the step uses, or pass columns= for a table."


def _cache_pays(data: Data, name: str) -> bool:
    """Whether the stage costs several times what reading its results back would."""
    run = data["runs"]["loader"] or data["runs"]["together"]
    megabytes = run["megabytes_per_second"] * run["ms_per_step"] / 1e3
    cached_ms = data["batch_size"] * _CACHE_MS_PER_SAMPLE + megabytes * _CACHE_MS_PER_MEGABYTE
    return not data["loader"]["iterable"] and data["stages"][name]["ms_per_batch"] > 3 * cached_ms


def _workers(data: Data) -> str:
    loader, runs, cores = data["loader"], data["runs"], data["usable_cores"]
    workers, alone = loader["workers"] or 0, runs["loader"] or runs["together"]
    used = max(run["cpu_cores"] for run in (alone, runs["together"]) if run)
    threads = loader["executor"] == "thread" and not loader["native"]
    if threads and min(workers, cores) > 1 and 0.8 < alone["cpu_cores"] < 1.2:
        return f'Its {workers} threads share the GIL: set executor="process".'

    work_ms = sum(data["stages"][name]["ms_per_batch"] for name in _HOST_STAGES)
    # A worker that computes needs a core. One that waits for storage needs only part of one.
    cores_each = max(alone["cpu_cores"] / max(workers, 1), 0.01)
    most = cores if cores_each > 0.5 else math.floor(_SATURATED * cores / cores_each)
    if used > _SATURATED * cores or most <= workers:
        needs = data["host_needs"]
        short = needs and needs["cores"] > cores
        wanted = f", and this step needs about {math.ceil(needs['cores'])}" if short else ""
        return f"More workers will not help: it has {counted(cores, 'core')}{wanted}."
    enough = math.ceil(1.2 * work_ms / runs["step"]["ms_per_step"]) if runs["step"] else most
    # Each worker adds costs that these runs did not see, so go up by a limited factor.
    count = min(max(enough, workers + 1), most, max(4 * cores, 2 * workers), _MOST_WORKERS)
    if count <= workers or (loader["tunes_workers"] and count <= cores):
        return ""  # A loader that tunes its threads goes up to the cores by itself.
    if loader["native"] and loader["dataset"] == "ours" and count <= cores:
        return f"Leave num_workers unset (now {workers}), so that the loader chooses."
    fix = f"Set num_workers={count} (now {workers})"
    if threads and cores_each > 0.5:
        fix += ' and executor="process"'
    if loader["iterable"] and loader["dataset"] == "foreign":
        return f"{fix}, if the dataset gives each worker its own part by get_worker_info()."
    return f"{fix}."
