"""`xla-data index`: builds and publishes the indexes that random access needs."""

import contextlib
import enum
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.indexes import INDEX_COMMAND, SCANS_AT_ONCE, IndexCommand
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
from xla_data._errors import UsageError
from xla_data._formats.tfrecord import text_index
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._parallel import in_parallel
from xla_data._storage.files import basename, join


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
    columns: Columns = None,
    length: Length = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Index data files, so that a dataset of them starts without a scan."""
    token = INDEX_COMMAND.set(IndexCommand(force, on_ray=executor is Executor.ray))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints the loss of a node.
            dataset = open_dataset(
                paths,
                columns=columns,
                length=length,
                dtype=dtype,
                cache=file_cache(cache, limit),
                index_dir=index_dir,
            )
    finally:
        INDEX_COMMAND.reset(token)
    if text:
        _check_text_is_possible(dataset)
    files = in_parallel(
        lambda number: _finish(dataset, number, text), range(len(dataset._files)), SCANS_AT_ONCE
    )
    report = {"records": len(dataset), "index_dir": dataset._indexes.store.folder, "files": files}
    show(report, as_json, _summary(report, text))


def _check_text_is_possible(dataset: FileDataset) -> None:
    if not isinstance(dataset, TFRecordDataset):
        raise UsageError(f"--text is for TFRecord files, which {dataset._files[0].url} is not.")
    name, times = Counter(basename(file.url) for file in dataset._files).most_common(1)[0]
    if times > 1 and dataset._indexes.store.index_dir is not None:
        raise UsageError(
            f"{times} files are named {name}, so their text indexes would overwrite each "
            "other. Index one folder at a time, each with its own --index-dir."
        )


def _finish(dataset: FileDataset, number: int, text: bool) -> dict[str, Any]:
    indexes, file, text_url = dataset._indexes, dataset._files[number], None
    # Reading all of a published index finds damage that its facts do not show.
    index = indexes.exact(number) if number in indexes.facts else None
    if text and index and not index.compressed:
        folder = indexes.store.index_dir
        text_url = (join(folder, basename(file.url)) if folder else file.url) + ".index"
        with indexes.copies.storage.writer(text_url) as stream:
            stream.write(text_index.render(np.asarray(index.offsets)))
    return {
        "url": file.url,
        "records": int(dataset._table.counts[number]),
        "bytes": file.size,
        "compressed": bool(index and index.compressed),
        "scanned": number in indexes.scanned,
        "text_index": text_url,
    }


def _summary(report: dict[str, Any], text: bool) -> Iterator[str]:
    files = report["files"]
    scanned = sum(file["scanned"] for file in files)
    yield f"Files: {len(files):,} ({scanned:,} scanned, {len(files) - scanned:,} already indexed)"
    yield f"Records: {report['records']:,}"
    yield f"Indexes: {report['index_dir']}"
    if text:
        written = [file["text_index"] for file in files if file["text_index"]]
        yield f"Text indexes: {len(written):,}" + "".join(f", such as {u}" for u in written[:1])
        if left_out := len(files) - len(written):
            yield f"Compressed, which a text index cannot describe: {left_out:,}"
