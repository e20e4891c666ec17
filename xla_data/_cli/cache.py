"""`xla-data cache`: looks after the folders of a FileCache and of a CachedDataset."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from xla_data._blocks.warm import warm as warm_cache
from xla_data._cache import manage
from xla_data._cli.opening import open_dataset
from xla_data._cli.options import (
    CacheFolder,
    CacheLimit,
    Columns,
    Dtype,
    Json,
    Length,
    Paths,
    file_cache,
    show,
)
from xla_data._errors import NotFoundError, UsageError
from xla_data._storage import cache_upkeep
from xla_data._storage.file_cache import FileCache, default_cache
from xla_data._storage.files import normalize, redact
from xla_data._storage.sizes import format_size, parse_size

app = typer.Typer(help="List, warm, verify, prune and convert caches.", no_args_is_help=True)

Folder = Annotated[
    str | None,
    typer.Argument(help="A FileCache or CachedDataset folder; else the default FileCache."),
]


def _cache_at(folder: str | None) -> FileCache | None:
    """None for a folder that may be a CachedDataset's."""
    if folder is None:
        return default_cache()
    path = normalize(folder)
    # The second is for the folder that XLA_DATA_CACHE names.
    for candidate in (path, os.path.join(path, "files")):
        if cache_upkeep.is_file_cache(candidate):
            return FileCache(candidate)
    return FileCache(path) if os.path.isdir(path) and not os.listdir(path) else None


def _datasets(folder: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    shown = redact(normalize(folder))
    if not rows:
        raise NotFoundError(f"{shown} holds no FileCache and no CachedDataset. Check the path.")
    return {"cache": shown, "datasets": rows, "bytes": sum(row["bytes"] for row in rows)}


def _dataset_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        version = "" if row["version"] is None else f", version {row['version']}"
        yield (
            f"{row['folder']} ({row['format']}{version}): {row['stored']:,} of {row['samples']:,} "
            f"samples, {format_size(row['bytes'])}"
        )
        if damaged := row.get("damaged"):
            first = ", ".join(map(str, damaged[:10])) + (", ..." if len(damaged) > 10 else "")
            yield f"  {len(damaged):,} damaged: {first}"


@app.command("list")
def list_contents(folder: Folder = None, as_json: Json = False) -> None:
    """Show what a cache holds."""
    if cache := _cache_at(folder):
        report = cache_upkeep.contents(cache)
        files = report["files"]
        lines = [f"{format_size(f['bytes']):>10}  {f['state']:<11}  {f['url']}" for f in files]
        lines.append(f"{report['cache']}: {len(files):,} files, {format_size(report['bytes'])}")
        show(report, as_json, lines)
    elif folder:
        report = _datasets(folder, manage.describe(folder))
        show(report, as_json, _dataset_lines(report["datasets"]))


@app.command()
def warm(
    paths: Paths,
    cache: CacheFolder = None,
    limit: CacheLimit = None,
    index_dir: Annotated[str | None, typer.Option(help="Where indexes are published.")] = None,
    columns: Columns = None,
    length: Length = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Download and index data files before training, as many as there is room for."""
    target = file_cache(cache, limit)
    dataset = open_dataset(
        paths, columns=columns, length=length, dtype=dtype, cache=target, index_dir=index_dir
    )
    report: dict[str, Any] = {"cache": target._path, **warm_cache(dataset)}
    lines = [
        f"{target._path}: {report['cached']:,} of {report['files']:,} files cached, "
        f"{format_size(report['bytes'])}; {report['records']:,} records indexed"
    ]
    if report["in_place"]:
        lines.append(f"{report['in_place']:,} are local and uncompressed, and need no copy.")
    if report["no_room"]:
        lines.append(f"{report['no_room']:,} did not fit. Raise --limit, or use a larger disk.")
    show(report, as_json, lines)


@app.command()
def verify(folder: Folder = None, as_json: Json = False) -> None:
    """Check every checksum, and exit with 1 if anything is damaged."""
    if cache := _cache_at(folder):
        report = cache_upkeep.verify(cache)
        damaged = report["damaged"]
        lines = [f"Damaged, so removed to be fetched again: {url}" for url in damaged]
        lines.append(f"{report['cache']}: {report['checked']:,} checked, {len(damaged):,} damaged")
    else:
        assert folder
        report = _datasets(folder, manage.verify(folder))
        damaged = [index for row in report["datasets"] for index in row["damaged"]]
        lines = [*_dataset_lines(report["datasets"]), f"{len(damaged):,} damaged in all"]
    show(report, as_json, lines)
    if damaged:
        raise typer.Exit(1)


@app.command()
def prune(
    folder: Annotated[str | None, typer.Argument(help="A FileCache; else the default.")] = None,
    keep: Annotated[str | None, typer.Option(help="Shrink to this size, such as 50GB.")] = None,
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="Remove what was not used for this many days.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove copies that no job is using: all of them, unless an option says otherwise."""
    cache = _cache_at(folder)
    if cache is None:
        assert folder
        report = _datasets(folder, manage.describe(folder))
        raise UsageError(
            f"{report['cache']} holds a CachedDataset, whose samples may exist nowhere else. To "
            "drop a version, delete the folder that `xla-data cache list` shows for it."
        )
    report = cache_upkeep.prune(
        cache,
        None if keep is None else parse_size(keep, "--keep"),
        None if unused_days is None else unused_days * 86400,
    )
    freed, left = format_size(report["bytes_freed"]), format_size(report["bytes"])
    line = f"{report['cache']}: removed {report['removed']:,} files, {freed}; {left} left"
    show(report, as_json, [line])


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="A folder of torch_xla's CachedDataset.")],
    destination: Annotated[str | None, typer.Argument(help="Else beside the old files.")] = None,
    compress: Annotated[bool, typer.Option("--compress", help="Compress each sample.")] = False,
    as_json: Json = False,
) -> None:
    """Copy a torch_xla CachedDataset folder into our format. Nothing is deleted."""
    report = manage.convert(source, destination, compress=compress)
    lines = list(_dataset_lines([report]))
    if report["reason"]:
        lines.append(f"  The first: {report['reason']}")
    show(report, as_json, lines)
    if report["damaged"]:
        raise typer.Exit(1)
