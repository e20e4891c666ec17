"""Faults worth fixing whatever the verdict, and caveats about the measurement itself."""

from collections.abc import Iterator, Sequence
from typing import Any

from xla_data._bench.analysis.diagnosis import BUSY_ENOUGH
from xla_data._bench.analysis.figures import idle, recompiles
from xla_data._bench.batches import Signature
from xla_data._bench.measuring.measure import Measurement
from xla_data._bench.wording import counted, number


def changing_fields(signatures: Sequence[Signature]) -> dict[str, list[str]]:
    """The fields whose dtype or shape varied, the most varied first, with a few of their forms."""
    names = dict.fromkeys(name for shapes in signatures for name in shapes)
    forms = {
        name: list(dict.fromkeys(shapes.get(name, "absent") for shapes in signatures))
        for name in names
    }
    varied = sorted((name for name in names if len(forms[name]) > 1), key=lambda n: -len(forms[n]))
    return {name: forms[name][:4] for name in varied[:8]}


def findings(result: Measurement, data: dict[str, Any]) -> list[dict[str, str]]:
    return [{"kind": kind, "message": message} for kind, message in _findings(result, data)]


def _findings(result: Measurement, data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from _overhead(data)
    run = result.together
    if run is None:
        return
    steps, seen = len(run.records), run.observed
    if data["recompiles"]:
        fields = list(data["changing_fields"].items())[:3]
        causes = "; ".join(f"{name} was {', then '.join(forms[:3])}" for name, forms in fields)
        yield (
            "recompiles",
            f"Compiles after the warm-up: {data['recompiles']}, in "
            f"{data['recompile_seconds']:.2f} s. "
            + (f"{causes}." if causes else "No batch field changed shape: the step's graph did."),
        )
    if seen.transfers:
        yield (
            "transfers",
            f"Copies from the device to the host: {seen.transfers} in {steps} steps. .item(), "
            ".cpu(), print and `if tensor` each stall the host; use xm.add_step_closure.",
        )
    if seen.fallbacks:
        names = ", ".join(f"{name} ({n} calls)" for name, n in sorted(seen.fallbacks.items()))
        yield "fallbacks", f"Operators that ran on the CPU instead: {names}. Replace them."
    expected = steps / result.adapter.batches_per_execution
    if seen.launches is not None and seen.launches >= 1.5 * expected + 1:
        yield (
            "executions",
            f"{seen.launches / steps:.1f} executions per step. Each extra torch_xla.sync(), "
            "read of a value or fallback cuts the graph.",
        )
    if seen.launches == 0:
        yield (
            "no_executions",
            "The step executed nothing on the device. Keep or return its result, since XLA "
            "skips work that nothing uses.",
        )
    overlap, waiting = data["overlap_efficiency"], data["idle_causes"]["loader"]
    if overlap is not None and overlap < 0.7 and waiting >= 0.1:
        yield (
            "overlap",
            f"Together, loader and step reach {overlap:.0%} of the slower one's own speed: they "
            "take turns, or compete for cores or the GIL.",
        )


def _overhead(data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A loader that holds training back although its stages are quick."""
    alone, causes = data["runs"]["loader"], data["idle_causes"]
    if alone is None or (causes is not None and causes["loader"] < BUSY_ENOUGH):
        return
    paces = {name: s["without_step_ms"] / s["workers"] for name, s in data["stages"].items()}
    explained = max(paces.pop("upload"), sum(paces.values()))
    if explained < 0.3 * alone["ms_per_step"]:
        yield (
            "overhead",
            f"The stages explain {number(explained)} of the {number(alone['ms_per_step'])} ms "
            "between the loader's batches. The rest goes to the sampler, to starting epochs and "
            "to handing batches over.",
        )


def notes(result: Measurement) -> list[str]:
    found = []
    options, joint = result.options, result.together
    if options.step_ms is not None:
        found.append(f"The step is SIMULATED: {options.step_ms:g} ms on no real device.")
    elif options.step is not None:
        found.append("This ran the step for real: what it updates, such as weights, has changed.")
    if "CPU plugin" in result.device:
        found.append("The XLA device is the CPU plugin, which shares its cores with the loader.")
    if options.eager:
        found.append("Eager mode: each operator ran unfused, so training itself will be faster.")
    if result.adapter.one_shot:
        found.append(
            "The loader is an iterator: the measured batches are used up, and any that it "
            "prefetched during the warm-up raise its rate. Pass the loader itself if you can."
        )
    if result.restarts:
        found.append(
            f"The runs crossed {counted(result.restarts, 'epoch end')}, whose cost is included."
        )
    if joint is not None and recompiles(joint) and (apart := idle(joint).set_apart):
        found.append(f"{apart:.2f} s of one-off compiling is left out of the rates and idle time.")
    if joint is not None and joint.observed.lost:
        found.append(
            f"{joint.observed.lost} executions were too quick to record; idle time is overstated."
        )
    return found
