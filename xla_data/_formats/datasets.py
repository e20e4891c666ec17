"""The datasets of the formats other than TFRecord. Each loads its libraries when it is made."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from xla_data._blocks.dataset import FileDataset
from xla_data._errors import UsageError
from xla_data._formats.tables.columns import Columns
from xla_data._formats.tar import TarFormat
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tokens import TokenFormat
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, normalize
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage

_Options = Mapping[str, Any] | None


class ParquetDataset(FileDataset):
    """The rows of Parquet files. Only the chosen `columns` are downloaded.

    `columns` is a list of names, or a dict of feature specs. A sample is a dict of the values that
    pyarrow gives, with numbers and flat lists of numbers as tensors.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Columns = None,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        with needing_the_extra("ParquetDataset"):
            from xla_data._formats.tables.parquet import ParquetFormat
        format = ParquetFormat(columns)
        super().__init__(
            paths, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )


class ArrowDataset(FileDataset):
    """The rows of Arrow IPC files, streams or `save_to_disk` folders, as `ParquetDataset`."""

    def __init__(
        self,
        paths: Paths,
        columns: Columns = None,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        with needing_the_extra("ArrowDataset"):
            from xla_data._formats.tables.arrow import ArrowFormat, saved_files
        format, paths = ArrowFormat(columns), saved_files(paths, storage_options)
        super().__init__(
            paths, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )


class JsonlDataset(FileDataset):
    """The lines of JSON Lines files, plain or compressed. `columns` is as for `ParquetDataset`."""

    def __init__(
        self,
        paths: Paths,
        columns: Columns = None,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        with needing_the_extra("JsonlDataset"):
            from xla_data._formats.tables.jsonl import JsonlFormat
        format = JsonlFormat(columns)
        super().__init__(
            paths, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )


class TarDataset(FileDataset):
    """The samples of WebDataset shards, plain or compressed.

    A sample has `__key__` and a field for each extension: `cls` as an integer, `txt` and `json`
    decoded, and the rest as bytes.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        super().__init__(
            paths, TarFormat(), cache=cache, index_dir=index_dir, storage_options=storage_options
        )


class ArrayRecordDataset(FileDataset):
    """The Examples of ArrayRecord files, as `TFRecordDataset` gives them; with `raw`, as bytes."""

    def __init__(
        self,
        paths: Paths,
        features: Features | None = None,
        *,
        raw: bool = False,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        if raw and features is not None:
            raise UsageError("raw=True gives each record's bytes, so it takes no features.")
        with needing_the_extra("ArrayRecordDataset"):
            from xla_data._formats.array_record import ArrayRecordFormat
        format = ArrayRecordFormat(features, raw)
        super().__init__(
            paths, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )


class TokenDataset(FileDataset):
    """`{"input_ids": tokens}` from files of Megatron, llm.c or NumPy, or bare ones of `dtype`.

    Samples are each file's whole windows of `length` tokens. Without `length` they are the
    documents of a Megatron .idx, or the rows of a two-dimensional .npy.
    """

    def __init__(
        self,
        paths: Paths,
        length: int | None = None,
        *,
        dtype: Any = None,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: _Options = None,
    ) -> None:
        format = TokenFormat(length, dtype)
        paths = token_files(paths, Storage(storage_options))
        super().__init__(
            paths, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )


def token_files(paths: Paths, storage: Storage) -> Any:
    """Megatron's users name a pair of files by its prefix, or by its index."""
    if isinstance(paths, list | tuple):
        return [token_files(path, storage) for path in paths]
    if isinstance(paths, str | os.PathLike) and not (url := normalize(paths)).endswith(".bin"):
        prefix = url.removesuffix(".idx")
        if prefix != url or (storage.find(f"{prefix}.idx") and storage.find(f"{prefix}.bin")):
            return f"{prefix}.bin"
    return paths


@contextmanager
def needing_the_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{name} needs the package {error.name}. Install the `formats` extra, with "
            '`pip install ".[formats]"` in your clone of xla_data.'
        ) from None
