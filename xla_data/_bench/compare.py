"""Judges a report against the stock loaders or against a saved report."""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

from xla_data._bench.loaders.base import Adapter
from xla_data._bench.measuring.measure import Options
from xla_data._bench.report import FORMAT
from xla_data._bench.run import report_on
from xla_data._errors import UsageError

_ADVICE = "Pass a file written by `xla-data bench --json`, or the word stock."


def load_report(path: str) -> dict[str, Any]:
    try:
        data = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as a report: {error}. {_ADVICE}") from error
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise UsageError(f"{path} is not a benchmark report. {_ADVICE}")
    if data["format"] > FORMAT:
        raise UsageError(
            f"{path} is a report of format {data['format']}, but this version reads up to "
            f"{FORMAT}. Upgrade xla_data, or measure the baseline again."
        )
    rate = data.get("samples_per_second")
    if not isinstance(rate, int | float) or not 0 < rate < math.inf:
        raise UsageError(f"{path} gives samples_per_second as {rate!r:.40}. {_ADVICE}")
    return data


def stock_pair(adapter: Adapter) -> Adapter:
    stock = adapter.stock_pair()
    if stock is None:
        raise UsageError(
            f"{adapter.name} is not one of xla_data's loaders, so it has no stock counterpart. "
            "Save this report with --json, switch the loader, and compare with that file."
        )
    return stock


def measure_stock(stock: Adapter, options: Options) -> dict[str, Any]:
    with closing(stock):
        return report_on(stock, options).to_dict()


def compare(
    data: dict[str, Any], baseline: dict[str, Any], against: str, tolerance: float
) -> dict[str, Any]:
    ratio = data["samples_per_second"] / baseline["samples_per_second"]
    setup = ("device", "batch_size", "simulated", "eager", "host_cores")
    return {
        "against": against,
        "loader": baseline.get("loader"),
        "samples_per_second": baseline["samples_per_second"],
        "device_idle_fraction": baseline.get("device_idle_fraction"),
        "bottleneck": baseline.get("bottleneck"),
        "differs_in": [name for name in setup if baseline.get(name, data[name]) != data[name]],
        "ratio": ratio,
        "tolerance": tolerance,
        "passed": ratio >= 1 - tolerance,
    }
