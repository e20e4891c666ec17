"""`xla-data index`: builds and publishes the indexes that random access needs."""

import contextlib
import enum
import json
import sys
from typing import Annotated, Any

import typer

from xla_data._cli.options import CacheFolder, CacheLimit, Json, Paths, file_cache
from xla_data._formats.tfrecord.index.publish import publish
from xla_data._storage.store import Storage


class Executor(str, enum.Enum):
    thread = "thread"
    ray = "ray"


def command(
    paths: Paths,
    index_dir: Annotated[
        str | None,
        typer.Option(help="Publish to this folder or URL, rather than to this host's cache."),
    ] = None,
    text: Annotated[
        bool,
        typer.Option(
            "--text",
            help="Also write tfrecord2idx/DALI .index files, in --index-dir or beside the data.",
        ),
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Scan indexed files again.")] = False,
    cache: CacheFolder = None,
    limit: CacheLimit = None,
    executor: Annotated[Executor, typer.Option(help="Where to scan.")] = Executor.thread,
    as_json: Json = False,
) -> None:
    """Index TFRecord files, so that a TFRecordDataset of them starts without a scan."""
    storage = Storage()
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints the loss of a node.
        report = publish(
            storage,
            storage.resolve(paths),
            cache=file_cache(cache, limit),
            index_dir=index_dir,
            text=text,
            force=force,
            on_ray=executor is Executor.ray,
        )
    print(json.dumps(report, indent=2) if as_json else _summary(report, text))


def _summary(report: dict[str, Any], text: bool) -> str:
    files = report["files"]
    scanned = sum(file["scanned"] for file in files)
    lines = [
        f"Files: {len(files):,} ({scanned:,} scanned, {len(files) - scanned:,} already indexed)",
        f"Records: {report['records']:,}",
        f"Indexes: {report['index_dir']}",
    ]
    if text:
        written = [file["text_index"] for file in files if file["text_index"]]
        lines.append(
            f"Text indexes: {len(written):,}" + "".join(f", such as {u}" for u in written[:1])
        )
        if left_out := len(files) - len(written):
            lines.append(f"Compressed, which a text index cannot describe: {left_out:,}")
    return "\n".join(lines)
