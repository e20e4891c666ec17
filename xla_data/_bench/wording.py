"""The report's figures as labelled text, which the terminal and the page both lay out."""

from typing import Any

Data = dict[str, Any]


def number(value: float) -> str:
    """About three significant digits, never in exponent form."""
    decimals = 0 if value >= 100 or not value else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def setting(data: Data) -> list[tuple[str, str]]:
    loader = data["loader"]
    name = loader["name"]
    if "workers" in loader:
        workers = loader["workers"]
        name += (
            f", {counted(workers, loader['executor'] + ' worker')}" if workers else ", no workers"
        )
        name += " (its own choice)" * loader.get("tunes_workers", False)
    rank = f", rank {data['rank']} of {data['world_size']}" if data["world_size"] > 1 else ""
    rows = [("Data", data["data"])] if data["data"] else []
    return [
        *rows,
        ("Loader", f"{name}, batches of {data['batch_size']:,}"),
        ("Device", data["device"] + rank),
    ]


def gain(data: Data) -> str:
    factor = data["verdict"]["gain"]
    if data["bottleneck"] == "device":
        return "none to be had from the loader" if factor < 1.02 else f"at most {factor:.2f}x"
    return "nearly all of the loader's time" if factor is None else f"up to {number(factor)}x"


def details(data: Data) -> list[tuple[str, str]]:
    step, waits, warm_up = data["step_ms"], data["waits_ms"], data["warm_up"]
    rows = [
        (
            "Step time",
            ", ".join(f"{name} {number(step[name])}" for name in ("p50", "p90", "p99", "stdev"))
            + f" ms over {data['steps']:,} steps",
        )
    ]
    if data["runs"]["together"]:
        alone = [
            f"{name} {number(run['samples_per_second'])}"
            for name in ("loader", "step")
            if (run := data["runs"][name])
        ]
        overlap = data["overlap_efficiency"]
        efficiency = "" if overlap is None else f"; overlap efficiency {overlap:.0%}"
        rows.append(("Alone", f"{', '.join(alone)} samples/s{efficiency}"))
    rows += [
        ("Loop thread", _training_thread(data["training_thread"])),
        (
            "Queues",
            f"step waits {number(waits['step_for_batch'])} ms; batch waits "
            f"{number(waits['batch_for_upload'])} for upload, "
            f"{number(waits['batch_for_step'])} for the step",
        ),
        (
            "Start-up",
            f"first batch {number(data['first_batch_seconds'])} s; warm-up "
            f"{number(warm_up['seconds'])} s, {counted(warm_up['compiles'], 'compile')}; "
            f"{data['recompiles']} later",
        ),
    ]
    host = (
        f"{data['cpu_cores']:.1f} of {data['host_cores']} cores, "
        f"{data['peak_memory_bytes'] / 1e6:,.0f} MB peak memory"
    )
    for name in ("samples", "files"):
        if (rate := data["cache"][name]["hit_rate"]) is not None:
            host += f", cache hits {rate:.0%} of {name}"
    rows.append(("Host", host))
    if data["simulated"] and (needs := data["host_needs"]):
        rows.append(
            (
                "To feed it",
                f"{number(needs['cores'])} cores, {number(needs['read_megabytes_per_second'])} "
                f"MB/s read, {number(needs['upload_megabytes_per_second'])} MB/s uploaded, "
                "for each device",
            )
        )
    return rows + _extras(data)


def _training_thread(taken: Data) -> str:
    text = f"the loader takes {number(taken['handover_ms'])} ms a step in hand-over"
    if taken["gil_ms"] is None:
        return f"{text}; the GIL's part needs a real step"
    gil, kept = number(taken["gil_ms"]), taken["share_kept"]
    return f"{text} and {gil} by the GIL; training keeps {kept:.0%}"


def _extras(data: Data) -> list[tuple[str, str]]:
    rows = []
    if tuning := data.get("tuning"):
        arguments = ", ".join(f"{name}={value!r}" for name, value in tuning["best"].items())
        if tuning["best"]["num_workers"] is None:
            arguments = "leave num_workers, executor and prefetch_factor unset"
        rate = number(tuning["samples_per_second"])
        rows.append(("Tuned", f"{arguments}: {rate} samples/s, of {len(tuning['trials'])} trials"))
    if versus := data.get("comparison"):
        rows.append(
            (
                "Compared",
                f"{versus['ratio']:.2f}x the {number(versus['samples_per_second'])} samples/s of "
                f"{versus['against']}: {'passed' if versus['passed'] else 'FAILED'}",
            )
        )
    return rows
