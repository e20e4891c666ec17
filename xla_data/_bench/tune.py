"""Tries worker counts, executors and prefetch depths beside the step, and keeps the best."""

import warnings
from contextlib import closing
from dataclasses import replace
from typing import Any

from xla_data._bench.loaders.base import Adapter
from xla_data._bench.measuring.measure import Options, joint_rate
from xla_data._cores import host_cores
from xla_data._errors import UsageError

_MARGIN = 1.05
"""A costlier setting must win by this much, which short trials can tell from noise."""

_DEFAULTS = {"num_workers": None, "executor": "auto", "prefetch_factor": None}
_HANDICAP = 1.1
"""The further gain needed to override the loader's own tuning, or to outnumber the cores."""

_TRIAL_SECONDS = 0.7
_MOST_WORKERS = 64

_Trial = tuple[dict[str, Any], float]


def check_tunable(adapter: Adapter) -> None:
    probe = adapter.variant()
    if probe is None:
        raise UsageError(
            f"{adapter.name} has no worker settings that can be tried. Give --tune an "
            "xla_data.DataLoader or a torch DataLoader, bare or inside an MpDeviceLoader."
        )
    probe.close()


def tune(adapter: Adapter, options: Options) -> dict[str, Any]:
    with warnings.catch_warnings():
        # torch warns of more workers than cores, which is one of the things being tried.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return _search(adapter, replace(options, seconds=_TRIAL_SECONDS))


def _search(adapter: Adapter, options: Options) -> dict[str, Any]:
    trials: list[_Trial] = []

    def attempt(**arguments: Any) -> float:
        variant = adapter.variant(**arguments)
        assert variant is not None
        with closing(variant):
            try:
                trials.append((arguments, joint_rate(variant, options)))
            except UsageError:
                if arguments.get("executor") != "thread":
                    raise
                return 0.0  # threads cannot run a worker_init_fn
        return trials[-1][1]

    if adapter.ours and adapter.settings()["dataset"] == "ours":
        attempt(**_DEFAULTS)
    attempt(num_workers=0, **({"executor": "auto"} if adapter.ours else {}))
    # Workers that wait for storage can usefully outnumber the cores.
    most = min(_MOST_WORKERS, 4 * host_cores())
    for executor in ({"executor": "thread"}, {"executor": "process"}) if adapter.ours else ({},):
        workers, best = 1, 0.0
        while workers <= most:
            rate = attempt(num_workers=workers, **executor, prefetch_factor=2)
            if rate <= best * _MARGIN:
                break
            workers, best = 2 * workers, rate
    leader, _ = cheapest_of_the_fastest(trials)
    if leader["num_workers"]:
        for depth in (1, 4, 8):
            attempt(**{**leader, "prefetch_factor": depth})
    arguments, rate = cheapest_of_the_fastest(trials)
    return {
        "best": arguments,
        "samples_per_second": rate,
        "trials": [{"arguments": tried, "samples_per_second": got} for tried, got in trials],
    }


def cheapest_of_the_fastest(trials: list[_Trial]) -> _Trial:
    def cost(trial: _Trial) -> tuple[int, bool, int]:
        arguments = trial[0]
        if arguments == _DEFAULTS:
            return -1, False, 0
        # A depth of 2 absorbs stalls that a short trial never meets, so a tie goes to it.
        depth = abs(arguments.get("prefetch_factor", 2) - 2)
        return arguments["num_workers"], arguments.get("executor") == "process", depth

    def score(trial: _Trial) -> float:
        arguments, rate = trial
        if arguments == _DEFAULTS:
            return rate * _HANDICAP
        return rate / _HANDICAP if arguments["num_workers"] > host_cores() else rate

    fastest = max(map(score, trials))
    return min((trial for trial in trials if score(trial) * _MARGIN >= fastest), key=cost)
