"""What `xla-data inspect` says of files in any format but TFRecord."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from xla_data._blocks.dataset import FileDataset
from xla_data._cli.opening import data_files
from xla_data._errors import CorruptRecordError, NotFoundError, SchemaError, StorageError
from xla_data._progress import progress
from xla_data._storage.sizes import format_size

_BATCH_ROWS = 256
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 8


def report_on(
    open_paths: Callable[[list[str]], FileDataset],
    paths: list[str],
    verify: bool,
    samples: int,
) -> dict[str, Any]:
    """Indexes the files. With `verify` it reads every row, and lists each file's first problem."""
    report: dict[str, Any] = {"records": 0, "files": [], "samples": [], "damage": []}

    def attempt(url: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except (CorruptRecordError, SchemaError, StorageError) as error:
            if not verify or isinstance(error, NotFoundError):
                raise
            cause = "schema" if isinstance(error, SchemaError) else "unreadable"
            report["damage"].append({"url": url, "cause": cause, "message": str(error)})

    def add(paths: list[str]) -> None:
        dataset, first = open_paths(paths), 0
        for file, count in zip(dataset._files, dataset._table.counts.tolist(), strict=True):
            report["files"].append({"url": file.url, "stored_bytes": file.size, "records": count})
            if verify:
                attempt(file.url, _read, dataset, first, first + count, advance)
            first += count
        report["records"] += first
        if not report["damage"]:
            wanted = range(min(samples - len(report["samples"]), first))
            report["samples"] += map(_described, dataset.__getitems__(wanted))

    with progress("Reading", None) as advance:
        attempt(paths[0], add, paths)
        if report["damage"] and not report["files"]:
            # Opening stops at the first bad file. If each is sound alone, they conflict.
            together, report["damage"] = report["damage"], []
            for file in data_files(paths):
                attempt(file.url, add, [file.url])
            report["damage"] = report["damage"] or together
    return report | {"stored_bytes": sum(file["stored_bytes"] for file in report["files"])}


def _read(dataset: FileDataset, start: int, stop: int, advance: Callable[[int], None]) -> None:
    for first in range(start, stop, _BATCH_ROWS):
        dataset.read(indices := np.arange(first, min(first + _BATCH_ROWS, stop)))
        advance(len(indices))


def _described(sample: Any) -> dict[str, str]:
    fields = sample if isinstance(sample, Mapping) else {"": sample}
    return {str(name): _shown(value) for name, value in fields.items()}


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        kind = str(value.dtype).removeprefix("torch.") + f"{list(value.shape) or ''}"
        return f"{kind} {_SHORT.repr(value[:9].tolist() if value.ndim else value.item())}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes {value[:24]!r}"
    return _SHORT.repr(value)


def lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"reader   xla_data.{report['reader']}"
    yield f"files    {len(report['files']):,}, {format_size(report['stored_bytes'])} as stored"
    yield f"records  {report['records']:,}"
    for number, sample in enumerate(report["samples"]):
        yield ""
        yield f"record {number}"
        yield from (
            f"  {name}: {shown}" if name else f"  {shown}" for name, shown in sample.items()
        )
