"""What `xla-data inspect` says of TFRecord files."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from xla_data._errors import CorruptRecordError
from xla_data._formats.tfrecord.indexes import check_against_indexes
from xla_data._formats.tfrecord.inspection import Inspection, Problem
from xla_data._native import _core
from xla_data._progress import progress
from xla_data._storage.sizes import format_size
from xla_data._storage.store import Storage

_SHOWN_VALUES = 8
_SHOWN_BYTES = 48


def report_on(paths: list[str], verify: bool, samples: int) -> dict[str, Any]:
    """Reads every file through."""
    storage = Storage()
    files = storage.resolve(paths)
    inspection = Inspection(storage, verify, samples)
    with progress("Reading", sum(file.size for file in files), in_bytes=True) as advance:
        for file in files:
            inspection.add(file)
            advance(file.size)
    if not inspection.problems:
        try:
            check_against_indexes(storage, files)
        except CorruptRecordError as error:
            if not verify:
                raise
            url = next(file.url for file in reversed(files) if file.url in str(error))
            inspection.problems.append(Problem(url, None, None, "index", str(error)))
    return _report(inspection)


def _report(inspection: Inspection) -> dict[str, Any]:
    records, survey = inspection.records, inspection.survey
    features = survey.summary()
    problems = sorted(inspection.problems, key=lambda problem: (problem.url, problem.offset or 0))
    return {
        "records": records,
        "examples": survey.records if features else 0,
        "stored_bytes": sum(file.stored_bytes for file in inspection.files),
        "record_bytes": {
            "total": inspection.payload_bytes,
            "min": inspection.smallest,
            "mean": inspection.payload_bytes / records if records else None,
            "max": inspection.largest,
        },
        "files": [dataclasses.asdict(file) for file in inspection.files],
        "features": features,
        "code": survey.as_code() if features else None,
        "samples": [_sample(payload) for payload in inspection.samples],
        "damage": [dataclasses.asdict(problem) for problem in problems],
    }


def _sample(payload: bytes) -> dict[str, Any] | str:
    try:
        ((features, lists),) = _core.decode(_core.Selection.of_payloads([payload]))
    except _core.RecordError:
        return _value(payload)
    if not features and not lists:  # Most other protobuf messages read as an empty Example.
        return _value(payload)
    sample: dict[str, Any] = {name: _values(features[name]) for name in sorted(features)}
    if lists:
        sample["feature_lists"] = {
            name: _shortened([_values(step) for step in steps[:_SHOWN_VALUES]], len(steps))
            for name, steps in sorted(lists.items())
        }
    return sample


def _values(values: Any) -> list[Any] | None:
    if values is None:
        return None
    return _shortened([_value(value) for value in values[:_SHOWN_VALUES]], len(values))


def _shortened(shown: list[Any], total: int) -> list[Any]:
    return shown if len(shown) == total else [*shown, f"... {total:,} in all"]


def _value(value: Any) -> Any:
    """JSON has neither bytes nor NaN, so those become strings."""
    if isinstance(value, bytes):
        more = f"... {len(value):,} bytes in all" if len(value) > _SHOWN_BYTES else ""
        text = value[:_SHOWN_BYTES].decode(errors="replace")
        readable = text.isprintable() and "\ufffd" not in text[:-1]
        return (text if readable else repr(value[:_SHOWN_BYTES])) + more
    if value.dtype.kind == "i":
        return int(value)
    return float(str(value)) if math.isfinite(value) else str(value)


def lines(report: dict[str, Any]) -> Iterator[str]:
    kinds = Counter(file["compression"] or "plain" for file in report["files"])
    mix = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())
    stored = format_size(report["stored_bytes"])
    yield f"files    {len(report['files']):,} ({mix}), {stored} as stored"
    yield f"records  {report['records']:,}"
    if report["records"]:
        sizes = report["record_bytes"]
        yield (
            f"sizes    {sizes['min']:,} to {sizes['max']:,} bytes, mean {sizes['mean']:,.0f}, "
            f"{format_size(sizes['total'])} in all"
        )
    if others := report["records"] - report["examples"]:
        yield ""
        yield f"{others:,} records hold no tf.train.Example. `read_records` gives their bytes."
    if report["code"]:
        yield ""
        yield from report["code"].split("\n")
    for number, sample in enumerate(report["samples"]):
        yield ""
        yield f"record {number}"
        if isinstance(sample, str):
            yield f"  {sample}"
            continue
        for name, values in sample.items():
            for key, shown in values.items() if isinstance(values, dict) else [(name, values)]:
                yield f"  {key}: {json.dumps(shown, ensure_ascii=False)}"
