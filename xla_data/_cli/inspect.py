"""`xla-data inspect`: what files hold, where they are damaged, and whether they shuffle well."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from xla_data._blocks.dataset import FileDataset
from xla_data._cli import inspect_records, inspect_rows
from xla_data._cli.opening import TFRECORD, open_dataset, reader_of
from xla_data._cli.options import Columns, Dtype, Json, Length, Paths, show
from xla_data._errors import XlaDataError
from xla_data._formats.sortedness import sorted_in_large_blocks
from xla_data._storage.files import redact
from xla_data._storage.sizes import format_size

_SHARD_BYTES = 256 << 20


def command(
    paths: Paths,
    verify: Annotated[
        bool, typer.Option("--verify", help="List all damage, and exit with 1 if there is any.")
    ] = False,
    samples: Annotated[int, typer.Option(min=0, help="How many records to show.")] = 1,
    columns: Columns = None,
    length: Length = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Show which dataset reads these files, with their counts, sizes and first records."""
    reader = reader_of(paths)
    options: dict[str, Any] = {"columns": columns, "length": length, "dtype": dtype}
    open_paths: Callable[[list[str]], FileDataset] = functools.partial(
        open_dataset, reader=reader, **options
    )
    if reader == TFRECORD:
        report, lines = inspect_records.report_on(paths, verify, samples), inspect_records.lines
    else:
        report = inspect_rows.report_on(open_paths, paths, verify, samples)
        lines = inspect_rows.lines
    report |= {"reader": reader, "sorted": None}
    if not report["damage"] and (reader != TFRECORD or _has_large_blocks(report)):
        with suppress(XlaDataError):  # Rows that do not read are for --verify to report.
            report["sorted"] = _advice(open_paths(paths), reader, paths, options)
    show(report, as_json, _with_findings(lines, report, verify))
    if report["damage"]:
        raise typer.Exit(1)


def _has_large_blocks(report: dict[str, Any]) -> bool:
    """Plain TFRecords are read in blocks of any size."""
    return bool(report["examples"]) and any(file["compression"] for file in report["files"])


def _advice(
    dataset: FileDataset, reader: str, paths: list[str], options: dict[str, Any]
) -> dict[str, Any] | None:
    if (found := sorted_in_large_blocks(dataset)) is None:
        return None
    named = [redact(path) for path in paths]
    arguments = [repr(named if len(named) > 1 else named[0])]
    arguments += [f"{name}={value!r}" for name, value in options.items() if value]
    shards = max(found.blocks * found.block_bytes // _SHARD_BYTES, 8)
    call = f"xd.write(xd.{reader}({', '.join(arguments)}), 'shuffled/train@{shards}', shuffle=True)"
    return {**vars(found), "rewrite": call}


def _with_findings(
    lines: Callable[[dict[str, Any]], Iterator[str]], report: dict[str, Any], verify: bool
) -> Iterator[str]:
    yield from lines(report)
    if found := report["sorted"]:
        yield ""
        yield (
            f"The data looks sorted by {found['field']!r}, and must be read in large blocks "
            f"({found['blocks']:,} of about {format_size(found['block_bytes'])}), so shuffled "
            "batches can hold few of its values. Write it shuffled once:"
        )
        yield f"  {found['rewrite']}"
    if verify:
        count = len(report["damage"])
        yield ""
        yield f"{count:,} problem{'s' * (count > 1)}:" if count else "No damage found."
        yield from (f"  {problem['message']}" for problem in report["damage"])
