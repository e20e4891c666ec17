"""The summary that `print(report)` shows: plain text that fits one screen."""

import textwrap

from xla_data._bench import wording
from xla_data._bench.wording import Data, number
from xla_data._errors import printable

WIDTH = 100
_LABEL = 12
_BAR = 24


def render(data: Data) -> str:
    verdict = data["verdict"]
    idle = f"device idle {data['device_idle_fraction']:.0%}"
    if data["runs"]["together"] is None:
        idle = "no step"
    elif data["simulated"]:
        idle += " (simulated)"
    rates = (
        f"{number(data['samples_per_second'])} samples/s, "
        f"{number(data['megabytes_per_second'])} MB/s, {idle}"
    )
    blocks = [
        _rows([*wording.setting(data), ("Result", rates)]),
        _rows(
            [
                ("Bottleneck", f"{data['bottleneck']}. {verdict['summary']}"),
                ("Evidence", verdict["evidence"]),
                ("Gain", wording.gain(data)),
                ("Change", verdict["fix"]),
                *(("Finding", finding["message"]) for finding in data["findings"]),
            ]
        ),
        _stages(data),
        _rows([*wording.details(data), *(("Note", note) for note in data["notes"])]),
    ]
    return "\n\n".join(blocks)


def _rows(rows: list[tuple[str, str]]) -> str:
    return "\n".join(
        textwrap.fill(
            printable(text),
            WIDTH,
            initial_indent=label.ljust(_LABEL),
            subsequent_indent=" " * _LABEL,
        )
        for label, text in rows
    )


def _stages(data: Data) -> str:
    isolated = any(stage["isolated_ms"] is not None for stage in data["stages"].values())
    lines = [f"{'Stage':<{_LABEL}}ms/batch" + ("  isolated" if isolated else "") + "  share"]
    for name, stage in data["stages"].items():
        line = f"{name:<{_LABEL}}{number(stage['ms_per_batch']):>8}"
        if isolated:
            line += f"{number(stage['isolated_ms']):>10}"
        lines.append(f"{line}{stage['share']:>7.0%}  {'#' * round(_BAR * stage['share'])}".rstrip())
    return "\n".join(lines)
