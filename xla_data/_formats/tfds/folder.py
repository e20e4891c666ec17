"""`from_tfds`: finds a prepared folder's JSON files and shards, and makes a dataset of them."""

import glob
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.format import Format
from xla_data._errors import (
    CorruptRecordError,
    NotFoundError,
    SchemaError,
    UsageError,
    XlaDataError,
)
from xla_data._formats.datasets import needing_the_extra
from xla_data._formats.tfds.incomplete import IncompleteDataset, absent, is_absent
from xla_data._formats.tfds.schema import features_of
from xla_data._formats.tfds.sliced import SlicedDataset
from xla_data._formats.tfds.splits import Shard, select, splits_of
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.features import Features
from xla_data._ops.dataset import Dataset
from xla_data._ops.index_maps import Ranges
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile, join, redact
from xla_data._storage.store import Storage

T = TypeVar("T")

_INFO = "dataset_info.json"
_FILE_FORMATS = "tfrecord", "array_record", "parquet"


def from_tfds(
    folder: PathLike,
    split: str,
    *,
    features: Features | None = None,
    cache: FileCache | None = None,
    index_dir: PathLike | None = None,
    on_damage: Literal["raise", "skip"] = "raise",
    storage_options: dict[str, Any] | None = None,
) -> Dataset:
    """A split of a folder that TensorFlow Datasets has prepared, local or remote.

    Features and counts come from the folder's JSON files, so no record is read. Nested names are
    flat, such as "steps/action", and images stay encoded. `split` may join and slice splits, as in
    "train[:80%]+test". `features` replaces the folder's own, to pad them or to read fewer. The
    other arguments are those of `TFRecordDataset`.
    """
    storage = Storage(storage_options)
    root = _find_version(storage, join(folder))
    file_format, splits = _read(storage, join(root, _INFO), _format_and_splits)
    pieces = select(splits, split, redact(root))
    if features is None:
        features = _read(storage, join(root, "features.json"), features_of)
    shards = list(dict.fromkeys(piece.shard for piece in pieces))
    counts = [shard.count for shard in shards]
    files = _files(storage, root, shards)
    dataset: Dataset
    if any(map(is_absent, files)) or file_format == "tfrecord":
        kind = IncompleteDataset if any(map(is_absent, files)) else TFRecordDataset
        dataset = kind._with_counts(
            files,
            counts,
            features,
            storage=storage,
            cache=cache,
            index_dir=index_dir,
            on_damage=on_damage,
        )
    elif on_damage != "raise":
        raise UsageError(
            f"on_damage applies to TFRecords, but {redact(root)} holds {file_format} files."
        )
    else:
        format = _examples_format(file_format, features)
        dataset = FileDataset(
            files, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )
        _check_counts(files, dataset._table.counts.tolist(), counts)
    if [piece.stop - piece.start for piece in pieces] == counts:
        return dataset
    firsts = dict(zip(shards, itertools.accumulate(counts, initial=0), strict=False))
    ranges = [(firsts[p.shard] + p.start, firsts[p.shard] + p.stop) for p in pieces]
    return SlicedDataset(dataset, Ranges(ranges))


def _find_version(storage: Storage, folder: str) -> str:
    """The folder itself, or else the only NAME/CONFIG/VERSION below it."""
    if storage.find(join(folder, _INFO)):
        return folder
    found = [
        file.url.removesuffix(f"/{_INFO}")
        for depth in ("*", "*/*")
        for file in storage.glob(f"{glob.escape(folder)}/{depth}/{_INFO}")[0]
    ]
    if not found:
        raise NotFoundError(
            f"{redact(folder)} has no {_INFO}. Name a folder that TensorFlow Datasets has "
            "prepared, such as tensorflow_datasets/mnist/3.0.1."
        )
    if len(found) > 1:
        raise UsageError(
            f"{redact(folder)} holds {len(found)} prepared datasets. Name one, such as "
            f"{' or '.join(sorted(found)[-3:])}."
        )
    return found[0]


def _read(storage: Storage, url: str, interpret: Callable[[Any, str], T]) -> T:
    file = storage.find(url)
    if file is None:
        raise NotFoundError(f"There is no {redact(url)}. Copy it, or pass features= to from_tfds.")
    text = storage.read(file)
    try:
        return interpret(json.loads(text), file.url)
    except XlaDataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SchemaError(
            f"{file.url} is not as TensorFlow Datasets writes it ({error!r}). Copy the file again."
        ) from None


def _format_and_splits(info: Any, url: str) -> tuple[str, dict[str, list[Shard]]]:
    formats = [info.get("fileFormat") or "tfrecord", *info.get("alternativeFileFormats", [])]
    for file_format in _FILE_FORMATS:
        if file_format in formats:
            return file_format, splits_of(info, file_format)
    raise UsageError(
        f"{url} says that its shards are {formats[0]} files, which cannot be read. Prepare the "
        f"dataset again with one of these as file_format: {', '.join(_FILE_FORMATS)}."
    )


def _examples_format(file_format: str, features: Features) -> Format:
    with needing_the_extra(f"A folder of {file_format} files"):
        if file_format == "parquet":
            from xla_data._formats.tfds.parquet import ParquetExamples

            return ParquetExamples(features)
        from xla_data._formats.array_record import ArrayRecordFormat

        return ArrayRecordFormat(features, raw=False)


def _check_counts(files: list[StoredFile], found: list[int], listed: list[int]) -> None:
    for file, rows, expected in zip(files, found, listed, strict=True):
        if rows != expected:
            raise CorruptRecordError(
                f"{file.url} holds {rows:,} records, but {_INFO} lists {expected:,}. Copy the "
                "folder again."
            )


def _files(storage: Storage, root: str, shards: Sequence[Shard]) -> list[StoredFile]:
    urls = [join(root, shard.name) for shard in shards]
    found = storage.find_all(urls)
    return [file or absent(redact(url)) for url, file in zip(urls, found, strict=True)]
