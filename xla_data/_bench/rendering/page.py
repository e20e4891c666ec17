"""The report as one HTML page, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterable

from xla_data._bench import wording
from xla_data._bench.rendering.timeline import Event, Timeline
from xla_data._bench.wording import Data, number
from xla_data._errors import printable

_COLOURS = {
    "read": "#0072b2",
    "transform": "#e69f00",
    "collate": "#cc79a7",
    "upload": "#56b4e9",
    "wait": "#d9dde3",
    "step": "#5b6472",
    "compile": "#d55e00",
    "execute": "#009e73",
}
_STEPS_SHOWN = 24
_WORKERS_SHOWN = 8
_LEFT, _PLOT, _ROW = 100, 800, 24

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232b; background: #fff;
       max-width: 920px; margin: 20px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 2px 0 6px }
h2 { font-size: 16px; margin: 20px 0 6px }
p { margin: 4px 0 }
header { border-left: 6px solid; padding: 10px 16px; background: #f4f6f8 }
small, th { color: #566070; font-weight: normal }
.figures { display: flex; flex-wrap: wrap; gap: 8px 44px; margin-top: 16px }
.figures b { display: block; font-size: 24px }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: 3px 16px 3px 0;
         border-top: 1px solid #e6e9ed }
th { white-space: nowrap; width: 90px }
i { display: inline-block; height: 11px; min-width: 1px }
.key i { width: 11px; margin: 0 5px 0 14px }
svg { width: 100%; font-size: 12px; fill: #566070 }
"""


def render(data: Data, tracks: Timeline) -> str:
    verdict = data["verdict"]
    name: str = data["bottleneck"]
    colour = _COLOURS[{"device": "execute", "host": "step"}.get(name, name)]
    simulated = " (simulated)" if data["simulated"] else ""
    tiles = [
        (number(data["samples_per_second"]), "samples/s"),
        (f"{data['device_idle_fraction']:.0%}", f"device idle{simulated}"),
        (number(data["megabytes_per_second"]), "MB/s"),
        (f"{number(data['step_ms']['p50'])} ms", "median step"),
        (str(data["compiles"]), "compiles"),
    ]
    findings = [(finding["kind"], finding["message"]) for finding in data["findings"]]
    details = [*wording.setting(data), *wording.details(data)]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>xla_data benchmark: {name}</title><style>{_STYLE}</style></head><body>
<header style="border-color:{colour}"><small>Bottleneck: {name}{simulated}</small>
<h1>{_text(verdict["summary"])}</h1><p>{_text(verdict["evidence"])}</p>
<p><b>Gain:</b> {_text(wording.gain(data))}. <b>Change:</b> {_text(verdict["fix"])}</p></header>
<div class="figures">{"".join(f"<div><b>{x}</b><small>{y}</small></div>" for x, y in tiles)}</div>
{_timeline(tracks)}
{"<h2>Findings</h2>" + _table(findings) if findings else ""}
<h2>Stages</h2>{_stages(data)}
<h2>Details</h2>{_table([*details, *(("Note", note) for note in data["notes"])])}
</body></html>
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _table(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(f"<tr><th>{_text(a)}</th><td>{_text(b)}</td></tr>" for a, b in rows)
    return f"<table>{cells}</table>"


def _stages(data: Data) -> str:
    rows = []
    for name, stage in data["stages"].items():
        cost = f"{number(stage['ms_per_batch'])} ms a batch"
        if stage["isolated_ms"] is not None:
            cost += f", {number(stage['isolated_ms'])} isolated"
        bar = f'<i style="width:{85 * stage["share"]:.1f}%;background:{_COLOURS[name]}"></i>'
        rows.append(
            f'<tr><th>{name}</th><td style="width:30%">{cost}</td>'
            f"<td>{bar} {stage['share']:.0%}</td></tr>"
        )
    return f"<table>{''.join(rows)}</table>"


def _timeline(tracks: Timeline) -> str:
    """Some steps from the middle of the run: all of them would be too thin to see."""
    loop = tracks["training loop"]
    steps = (loop[-1].step or 0) + 1
    first = max(0, (steps - _STEPS_SHOWN) // 2)
    iterations = [event for event in loop if first <= (event.step or 0) < first + _STEPS_SHOWN]
    start, end = iterations[0].start, iterations[-1].end
    if steps <= _STEPS_SHOWN:
        end = max(events[-1].end for events in tracks.values())
    scale = _PLOT / max(end - start, 1e-9)

    hidden = [name for name in tracks if name.startswith("worker")][_WORKERS_SHOWN:]
    shown = {name: events for name, events in tracks.items() if name not in hidden}
    parts, used = [], set()
    for row, (name, events) in enumerate(shown.items()):
        y = row * _ROW
        parts.append(f'<text x="0" y="{y + 14}">{name}</text>')
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_PLOT}" height="19" fill="#f7f8fa"/>')
        for event in _visible(events, start, end, 1 / scale):
            used.add(event.name)
            parts.append(_box(event, y, start, end, scale))
    bottom = len(shown) * _ROW + 12
    for quarter, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        label = f"{number((end - start) * quarter / 4 * 1e3)} ms" if quarter else "0"
        x = _LEFT + _PLOT * quarter / 4
        parts.append(f'<text x="{x}" y="{bottom}" text-anchor="{anchor}">{label}</text>')
    key = "".join(f'<i style="background:{c}"></i>{n}' for n, c in _COLOURS.items() if n in used)
    more = f"; {len(hidden)} more workers are not shown" if hidden else ""
    return (
        f"<h2>Timeline <small>steps {first + 1} to {min(steps, first + _STEPS_SHOWN)} of "
        f'{steps}{more}</small></h2><svg role="img" aria-label="Stages against device execution" '
        f'viewBox="0 0 {_LEFT + _PLOT} {bottom + 4}">{"".join(parts)}</svg>'
        f'<p class="key"><small>{key}</small></p>'
    )


def _visible(events: list[Event], start: float, end: float, pixel: float) -> list[Event]:
    """The events in view. Tiny ones that start within a pixel of the last of their kind join it."""
    kept: list[Event] = []
    latest: dict[str, int] = {}
    for event in events:
        if event.end <= start or event.start >= end:
            continue
        at = latest.get(event.name)
        if at is not None and event.end - kept[at].start < pixel:
            kept[at] = kept[at]._replace(end=event.end)
        else:
            latest[event.name] = len(kept)
            kept.append(event)
    return kept


def _box(event: Event, y: int, start: float, end: float, scale: float) -> str:
    left, right = max(event.start, start), min(event.end, end)
    step = "" if event.step is None else f", step {event.step + 1}"
    # Each box is half a pixel short, so that steps that touch can be told apart.
    width = max((right - left) * scale - 0.5, 0.6)
    return (
        f'<rect x="{_LEFT + (left - start) * scale:.1f}" y="{y}" width="{width:.1f}" height="19" '
        f'fill="{_COLOURS[event.name]}"><title>{event.name}: '
        f"{number((event.end - event.start) * 1e3)} ms{step}</title></rect>"
    )
