"""Opens files of any format with the right dataset, for the commands."""

from contextlib import suppress
from typing import Any

from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.format import BaseFormat
from xla_data._errors import NotFoundError, UsageError
from xla_data._formats import datasets
from xla_data._formats.recognise import HEAD_BYTES, recognise
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._storage.data_files import DataFiles
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import PIECE_BYTES, InflateError, inflate
from xla_data._storage.shard_sets import MissingShardError
from xla_data._storage.store import Storage

TFRECORD, IMAGES = "TFRecordDataset", "vision.ImageFolder"
TABLES = ("ParquetDataset", "ArrowDataset", "JsonlDataset")
_FILES_TRIED = 3
_KINDS = (
    DataFiles(),
    DataFiles("data", (".json", ".jsonl", ".ndjson", ".npy")),
    DataFiles("data", (".jpg", ".jpeg", ".png"), recursive=True),
)


def data_files(paths: list[str]) -> list[StoredFile]:
    """JSON and NumPy files count only where there are no others, which they may describe."""
    storage = Storage()
    named = datasets.token_files(paths, storage)
    errors = []
    for kinds in _KINDS:
        try:
            return storage.resolve(named, kinds)
        except MissingShardError:
            raise
        except NotFoundError as error:
            errors.append(error)
    raise errors[0]


def reader_of(paths: list[str]) -> str:
    """The name of the dataset for the first of these files. Unknown content counts as TFRecords."""
    for file in data_files(paths[:1])[:_FILES_TRIED]:
        if (kind := recognise(_inflated_head(file), file.url)) and kind.reader:
            return kind.reader
    return TFRECORD


def _inflated_head(file: StoredFile) -> bytes:
    head = Storage().read(file, 0, HEAD_BYTES)
    if compression := BaseFormat().compression(head, file.url):
        with suppress(InflateError):
            start = Storage().read(file, 0, PIECE_BYTES)  # bzip2 gives nothing for less.
            return next(inflate([start], compression, file.url), head)[:HEAD_BYTES]
    return head


def open_dataset(
    paths: list[str],
    reader: str | None = None,
    *,
    columns: list[str] | None = None,
    length: int | None = None,
    dtype: str | None = None,
    **options: Any,
) -> FileDataset:
    """`options` are those that every file dataset takes."""
    reader = reader or reader_of(paths)
    given: dict[str, Any] = {"columns": columns, "length": length, "dtype": dtype}
    given = {name: value for name, value in given.items() if value}
    takes = ["columns"] if reader in TABLES else ["length", "dtype"] * (reader == "TokenDataset")
    if unused := given.keys() - takes:
        raise UsageError(f"--{unused.pop()} does not apply to {paths[0]}, which {reader} reads.")
    if reader == IMAGES:
        from xla_data.vision import ImageFolder

        if len(paths) > 1:
            raise UsageError(
                f"{paths[0]} holds images. Name only the folder above the class folders."
            )
        return ImageFolder(paths[0], **options)
    if reader == "TokenDataset" and not length:
        with suppress(UsageError):
            return datasets.TokenDataset(paths, **given, **options)
        given["length"] = 1  # The files mark no documents, so each token counts as a record.
    kind = TFRecordDataset if reader == TFRECORD else getattr(datasets, reader)
    return kind(paths, **given, **options)
