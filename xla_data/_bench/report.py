"""What `benchmark` returns."""

import copy
from typing import Any

from xla_data._bench.analysis.diagnosis import diagnose
from xla_data._bench.analysis.figures import figures
from xla_data._bench.analysis.findings import changing_fields, findings, notes
from xla_data._bench.measuring.measure import Measurement
from xla_data._bench.rendering import page, terminal
from xla_data._bench.rendering.timeline import perfetto, timeline

FORMAT = 1


class Report:
    """The result of a benchmark. Printing it gives a one-screen summary."""

    def __init__(self, result: Measurement) -> None:
        runs = filter(None, (result.untimed, result.together))
        seen = [shapes for run in runs for shapes in run.signatures]
        data = {
            "format": FORMAT,
            "data": None,
            "loader": {"name": result.adapter.name, **result.adapter.settings()},
            "device": result.device,
            "rank": result.rank,
            "world_size": result.world_size,
            "simulated": result.options.step_ms is not None,
            "eager": result.options.eager,
            **figures(result),
            "changing_fields": changing_fields([result.first_signature, *seen]),
        }
        data |= {"findings": findings(result, data), "notes": notes(result)}
        self._data = data | diagnose(data)
        self._timeline = timeline(result.main, stepped=result.together is not None)

    def to_dict(self) -> dict[str, Any]:
        """Every figure, ready for JSON."""
        return copy.deepcopy(self._data)

    def to_html(self) -> str:
        """A self-contained page with the verdict and a timeline."""
        return page.render(self._data, self._timeline)

    def to_trace(self) -> dict[str, Any]:
        """The timeline as Trace Event JSON, which Perfetto opens."""
        return perfetto(self._timeline, self._data["rank"])

    def __repr__(self) -> str:
        return terminal.render(self._data)
