"""A run as tracks of events, for the HTML page and for Perfetto."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from xla_data._bench.measuring.runs import Run
from xla_data._devices.activity.protocol import Interval


class Event(NamedTuple):
    name: str
    start: float
    """In seconds from the start of the run. A prefetched batch's spans come before it."""
    end: float
    step: int | None = None


Timeline = dict[str, list[Event]]


def timeline(run: Run, *, stepped: bool) -> Timeline:
    def event(name: str, start: float, end: float, step: int | None = None) -> Event:
        return Event(name, start - run.window[0], end - run.window[0], step)

    workers: dict[Hashable, list[Event]] = {}
    uploads: list[Event] = []
    host: list[Event] = []
    for step, record in enumerate(run.records):
        for name, start, end in record.work.spans:
            track = uploads if name == "upload" else workers.setdefault(record.work.worker, [])
            track.append(event(name, start, end, step))
        host.append(event("wait", record.asked, record.got, step))
        if stepped:
            host.append(event("step", record.got, record.ended, step))
    tracks = {
        f"worker {number}": events for number, events in enumerate(_worker_tracks(workers))
    } | {
        "upload": uploads,
        "training loop": host,
        "compiler": [event("compile", *part) for part in run.observed.compiles],
        "device": [event("execute", *part) for part in _in_turn(run.observed.executions)],
    }
    return {name: events for name, events in tracks.items() if events}


def _worker_tracks(workers: dict[Hashable, list[Event]]) -> list[list[Event]]:
    """A worker of a later epoch reuses the track of one that has ended."""
    tracks: list[list[Event]] = []
    for events in workers.values():
        # A stream's batch holds the spans of several workers, which overlap.
        own: list[list[Event]] = []
        for event in sorted(events, key=lambda event: event.start):
            _place([event], own)
        for part in own:
            _place(part, tracks)
    return tracks


def _place(events: list[Event], tracks: list[list[Event]]) -> None:
    """Adds them to the first track that is free by then, or else to a new one."""
    free = next((track for track in tracks if track[-1].end <= events[0].start), None)
    if free is None:
        tracks.append(events)
    else:
        free.extend(events)


def _in_turn(executions: list[Interval]) -> list[Interval]:
    """Cuts off the time that each execution spent queued behind the one before."""
    parts, free_at = [], float("-inf")
    for start, end in sorted(executions, key=lambda part: part[1]):
        parts.append((max(start, free_at), end))
        free_at = end
    return parts


def perfetto(tracks: Timeline, rank: int) -> dict[str, Any]:
    """The Trace Event JSON that ui.perfetto.dev opens. Its times are microseconds from zero."""
    origin = min(event.start for events in tracks.values() for event in events)
    process = {"name": f"xla_data, rank {rank}"}
    trace: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank + 1, "args": process}
    ]
    for number, (track, events) in enumerate(tracks.items(), start=1):
        where = {"pid": rank + 1, "tid": 1000 * (rank + 1) + number}
        trace.append({"ph": "M", "name": "thread_name", **where, "args": {"name": track}})
        for name, start, end, step in events:
            # Whole microseconds, lest rounding make neighbours overlap, which Perfetto rejects.
            first, last = round((start - origin) * 1e6), round((end - origin) * 1e6)
            details = {} if step is None else {"step": step}
            trace.append(
                {
                    "ph": "X",
                    "name": name,
                    **where,
                    "ts": first,
                    "dur": last - first,
                    "args": details,
                }
            )
    return {"traceEvents": trace, "displayTimeUnit": "ms"}
