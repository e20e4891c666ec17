"""One verdict from the figures: what holds training back, the evidence, the gain and the fix."""

from typing import Any

from xla_data._bench.analysis import advice
from xla_data._bench.analysis.figures import STAGES
from xla_data._bench.wording import Data, number

BUSY_ENOUGH = 0.15
"""A device that idles less than this is the bottleneck itself."""


def diagnose(data: Data) -> dict[str, Any]:
    """The report's "bottleneck" and "verdict", from its other entries."""
    name = _bottleneck(data)
    explain = {"device": _device, "compile": _compile, "host": _host}.get(name)
    summary, evidence, gain, fix = explain(data) if explain else _loader(data, name)
    gain = None if gain is None else max(1.0, gain)
    return {
        "bottleneck": name,
        "verdict": {"summary": summary, "evidence": evidence, "gain": gain, "fix": fix},
    }


def _ms(data: Data, run: str) -> float:
    return data["runs"][run]["ms_per_step"] if data["runs"][run] else 0.0


def _pace(stage: dict[str, Any]) -> float:
    """The milliseconds that a stage adds between batches, given its workers."""
    return stage["ms_per_batch"] / stage["workers"]


def _slowest_stage(data: Data) -> str:
    # The first three follow one another on each worker. Uploads run beside them.
    paces = {name: _pace(data["stages"][name]) for name in STAGES}
    upload = paces.pop("upload")
    return "upload" if upload > sum(paces.values()) else max(paces, key=paces.__getitem__)


def _bottleneck(data: Data) -> str:
    causes = data["idle_causes"]
    if causes is None:
        return _slowest_stage(data)
    if data["device_idle_fraction"] < BUSY_ENOUGH:
        return "device"
    if not data["device"].startswith("xla"):
        return _slowest_stage(data)  # elsewhere, all of a step's call counts as executing
    if causes["compile"] >= max(causes["loader"], causes["host"]):
        return "compile"
    # A slow host hides part of the wait for a slower loader, which still sets the pace.
    sets_pace = causes["loader"] >= 0.1 and _ms(data, "loader") >= 0.8 * _ms(data, "together")
    return _slowest_stage(data) if sets_pace or causes["loader"] >= causes["host"] else "host"


_Explanation = tuple[str, str, float | None, str]


def _device(data: Data) -> _Explanation:
    idle, alone, period = data["device_idle_fraction"], _ms(data, "step"), _ms(data, "together")
    evidence = (
        f"The device was busy {1 - idle:.0%} of the time. A step takes {number(alone)} ms alone, "
        f"and {number(period)} ms with the loader."
    )
    # On the CPU the step counts as executing even while it waits for the GIL.
    if period > 1.15 * alone and (fix := advice.for_training_thread(data)):
        return "The loader keeps up, but slows the step down.", evidence, period / alone, fix
    return (
        "The device is the bottleneck: the loader keeps up.",
        evidence,
        1 / (1 - idle),
        "Change nothing in the loader. Only a faster step will help: try bfloat16 or a larger "
        "batch.",
    )


def _compile(data: Data) -> _Explanation:
    share, period = data["idle_causes"]["compile"], _ms(data, "together")
    fields = data["changing_fields"]
    if fields:
        fix = (
            f"Give {next(iter(fields))} one shape: pad_to= on the feature, xd.bucket or xd.pack "
            "for lengths that vary, drop_last=True or pad_last=True for a short last batch."
        )
    else:
        fix = (
            "The batches keep one shape, so the step changes its own graph. Look for slices, "
            "loops or branches that depend on the step number or the data; PT_XLA_DEBUG_LEVEL=2 "
            "prints the line behind each compile."
        )
    return (
        "The device waits for the compiler.",
        f"{data['recompiles']} compiles after the warm-up left it idle {share:.0%} of the time.",
        period / max(period * (1 - share), _ms(data, "loader"), 1e-6),
        fix,
    )


def _host(data: Data) -> _Explanation:
    period = _ms(data, "together")
    busy = period * (1 - data["device_idle_fraction"])
    kinds = {finding["kind"] for finding in data["findings"]}
    if kinds & {"transfers", "fallbacks", "executions"}:
        fix = "Act on the findings below: each one makes the host and the device take turns."
    else:
        fix = advice.for_training_thread(data) or (
            "Give the device more work for each traced step: raise batch_size, or skip the "
            'tracing with torch.compile(backend="openxla"). Move other Python out of the step.'
        )
    return (
        "The device waits for the host to trace and launch each step.",
        f"It was idle {data['idle_causes']['host']:.0%} of the time while the step's Python "
        f"ran. Of each {number(period)} ms step it executed for {number(busy)} ms.",
        period / max(busy, _ms(data, "loader"), 1e-6),
        fix,
    )


def _loader(data: Data, name: str) -> _Explanation:
    stage = data["stages"][name]
    where = f"{stage['workers']} workers" if stage["workers"] > 1 else "one worker"
    cost = f"The {name} stage takes {number(stage['ms_per_batch'])} ms a batch on {where}"
    if data["idle_causes"] is None:
        rest = 1 - stage["share"]
        return (
            f"The loader's slowest stage is {name}. No step was given, so the device did nothing.",
            f"{cost}, {stage['share']:.0%} of the loader's work.",
            1 / rest if rest > 0.01 else None,
            advice.for_stage(data, name),
        )
    return (
        f"The device waits for data: {name} is the slowest stage.",
        f"It was idle {data['idle_causes']['loader']:.0%} of the time with no batch ready. "
        f"{cost}; the step needs a batch every {number(_ms(data, 'step'))} ms.",
        _ms(data, "together") / _ms(data, "step"),
        advice.for_stage(data, name),
    )
