"""The segments of a cache in a bucket, read as TFRecord files whose offsets are known."""

from collections.abc import Callable, Sequence
from typing import Any

from xla_data._blocks.index_file import FileIndex
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.indexes import TFRecordIndexes
from xla_data._order.order import Indices
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage


class _GivenIndexes(TFRecordIndexes):
    offsets: Callable[[int], Indices]

    def _load(self, number: int) -> FileIndex:
        offsets = self.offsets(number)
        return FileIndex(len(offsets) - 1, self.files[number].size, offsets=offsets)


class ShardSet:
    def __init__(
        self,
        storage: Storage,
        files: Sequence[StoredFile],
        cache: FileCache,
        *,
        counts: Sequence[int],
        offsets: Callable[[int], Indices],
    ) -> None:
        self._dataset = dataset = TFRecordDataset.__new__(TFRecordDataset)
        format = dataset._configure(storage, files, None, "raise")
        indexes = _GivenIndexes(storage, files, format, cache)
        indexes.offsets = offsets
        for number, rows in enumerate(counts):
            indexes.claim(number, rows)
        dataset._open(indexes, by_file=True)
        self.order, self.lookahead = dataset._order, dataset._lookahead

    def read(self, indices: Indices, consume: Callable[..., Any]) -> Any:
        return self._dataset._read(indices, consume)
