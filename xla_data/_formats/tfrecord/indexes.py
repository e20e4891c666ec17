"""The further places where a TFRecord file's index may be: one of release 0.1, or a text index."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xla_data._blocks import index_file
from xla_data._blocks.copies import Copies, stamped
from xla_data._blocks.format import Integers
from xla_data._blocks.index_file import FileIndex
from xla_data._blocks.indexes import REQUESTS_AT_ONCE, Indexes, in_a_set, index_name
from xla_data._errors import CorruptRecordError
from xla_data._formats.tfrecord import released_index, text_index
from xla_data._formats.tfrecord.format import DAMAGED, TFRecordFormat
from xla_data._formats.tfrecord.parser import Parser
from xla_data._formats.tfrecord.text_index import UnusableIndexError
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile
from xla_data._storage.indexes import IndexStore
from xla_data._storage.store import Storage

INDEX_ENDINGS = index_file.SUFFIX, ".index"
"""Of the index beside a compressed shard, and beside a plain one."""
QUICK_SCAN_BYTES = 1 << 30
"""Up to this much local data is scanned at once, even where text indexes give its counts."""
SMALL_OBJECT_BYTES = 1 << 20
"""A remote file of up to this size is scanned when it is read, whatever its text index says."""


class TFRecordIndexes(Indexes):
    """Nothing ties a text index to its file, so a scan checks it wherever that is cheap.

    Large remote files are read where the text index says. The core refuses any record whose own
    header gives another length.
    """

    def __init__(
        self,
        storage: Storage,
        files: Sequence[StoredFile],
        format: TFRecordFormat,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
    ) -> None:
        files = list(files)
        copies = Copies(storage, cache, format, files, salvage=format.skips)
        super().__init__(files, copies, IndexStore(storage, index_dir))
        self._skips = format.skips
        self._texts: dict[int, StoredFile] = {}

    def forget(self, number: int) -> None:
        super().forget(number)
        self.store.remove(self._released_name(number))

    def _is_usable(self, index: FileIndex) -> bool:
        # Scanning the file again raises the error that says where the damage is.
        return self._skips or index.meta != DAMAGED

    def _released_name(self, number: int) -> str:
        return index_name(self.files[number], "")

    def _decode_released(
        self, number: int, data: bytes, where: str, whole: bool = True
    ) -> FileIndex | None:
        index = released_index.decode(data, where, stamped(self.files[number]), whole=whole)
        return index if index is not None and self._is_usable(index) else None

    def _look_up(self, published: dict[str, StoredFile], number: int) -> None:
        super()._look_up(published, number)
        if number in self.facts:
            return
        name, decode = self._released_name(number), functools.partial(self._decode_released, number)
        if stored := published.get(name):
            header = self.store.read(stored, released_index.HEADER_BYTES)
            self._accept(number, decode(header, stored.url, False))
        if number not in self.facts:
            self._adopt(number, self.store.load_from_host(name, decode))

    def _load(self, number: int) -> FileIndex | None:
        decode, file = functools.partial(self._decode_released, number), self.files[number]
        index = super()._load(number) or self.store.load(self._released_name(number), decode)
        large = self.copies.is_remote(file) and file.size > SMALL_OBJECT_BYTES
        if index is None and large and (offsets := self._text_offsets(number)) is not None:
            return FileIndex(len(offsets) - 1, file.size, offsets=offsets)
        return index

    def _build(self, number: int) -> FileIndex:
        index = super()._build(number)
        if (listed := self._text_offsets(number)) is None:
            return index
        # A text index from before the damage knows how many records each damaged stretch held.
        if index.meta == DAMAGED and np.isin(np.asarray(index.offsets), listed).all():
            self.save(number, index := replace(index, rows=len(listed) - 1, offsets=listed))
        elif number not in self.facts and not np.array_equal(np.asarray(index.offsets), listed):
            text_index.warn_of_unusable({self._texts[number].url: "its lines are not the records"})
        return index

    def _accept(self, number: int, index: FileIndex | None) -> FileIndex | None:
        lost = index and self.facts.get(number, index).rows - index.rows
        if index and lost and lost > 0 and index.meta == DAMAGED:
            offsets = np.pad(np.asarray(index.offsets), (0, lost), "edge")
            index = replace(index, rows=index.rows + lost, offsets=offsets)
        return super()._accept(number, index)

    def _claimant(self, number: int) -> str:
        return self._texts[number].url if number in self._texts else super()._claimant(number)

    def _text_offsets(self, number: int) -> Integers | None:
        if (text := self._texts.get(number)) is None:
            return None
        try:
            return text_index.read(self.copies.storage, text, self.files[number])
        except UnusableIndexError:
            return None  # It has changed since the dataset was made.

    def _find_elsewhere(self, published: dict[str, StoredFile]) -> None:
        if not (lacking := self.lacking()):
            return
        texts = text_index.find(self.copies.storage, self.files, published)
        counts: dict[int, int] = {}
        problems: dict[int, UnusableIndexError] = {}

        def read(number: int) -> None:
            if texts[number].url.endswith(index_file.SUFFIX):
                return self._claim_compressed(number, texts[number])
            try:
                offsets = text_index.read(self.copies.storage, texts[number], self.files[number])
            except UnusableIndexError as problem:
                problems[number] = problem
            else:
                counts[number], self._texts[number] = len(offsets) - 1, texts[number]

        in_parallel(read, [number for number in lacking if number in texts], REQUESTS_AT_ONCE)
        for number, problem in sorted(problems.items()):
            # Where no shard agrees with its index, the whole set was written again.
            if problem.file_is_short and in_a_set(self.files[number]) and (counts or self.facts):
                raise CorruptRecordError(
                    f"{self.files[number].url} contradicts its index {texts[number].url}: "
                    f"{problem}. Copy the shard again; or, if it is right, run `xla-data index "
                    "--text` on it or delete that index."
                )
        text_index.warn_of_unusable({texts[n].url: str(problem) for n, problem in problems.items()})
        files = [self.files[number] for number in counts]
        if any(map(self.copies.is_remote, files)) or sum(f.size for f in files) > QUICK_SCAN_BYTES:
            for number, rows in counts.items():
                self.claim(number, rows)

    def _claim_compressed(self, number: int, stored: StoredFile) -> None:
        file = _any_version(self.files[number])
        if facts := index_file.decode(self.store.read(stored), stored.url, file, whole=False):
            self.facts[number] = facts
            self.claimed.add(number)


def _any_version(file: StoredFile) -> StoredFile:
    """An index beside its shard is copied with it, so only the size ties the two."""
    return replace(file, version="")


def publish_index(storage: Storage, url: str, offsets: Integers) -> None:
    """Stores the index of a shard that was just written: on this host, and beside the shard.

    There it is a text index, which other tools read too, unless the shard is compressed.
    """
    file, offsets = storage.stat(url), np.asarray(offsets, np.int64)
    indexes = TFRecordIndexes(storage, [file], TFRecordFormat(Parser(None)))
    compressed = indexes.copies.is_compressed(file)
    index = FileIndex(len(offsets) - 1, int(offsets[-1]), compressed, offsets=offsets)
    indexes.save(0, index)
    suffix, other = INDEX_ENDINGS[:: 1 if compressed else -1]
    storage.remove(url + other)
    with storage.writer(url + suffix) as stream:
        if compressed:
            stream.write(index_file.encode(replace(index, offsets=None), _any_version(file)))
        else:
            stream.write(text_index.render(offsets))


def check_for_cut_shards(storage: Storage, files: Sequence[StoredFile]) -> None:
    """For a reader that needs no index: a shard that was cut between two records looks whole."""
    shards = list(filter(in_a_set, files))

    def is_cut(found: tuple[int, StoredFile]) -> bool:
        return text_index.reaches_past(storage, found[1], shards[found[0]])

    if any(
        in_parallel(is_cut, list(text_index.find(storage, shards, {}).items()), REQUESTS_AT_ONCE)
    ):
        check_against_indexes(storage, shards)


def check_against_indexes(
    storage: Storage, files: Sequence[StoredFile], index_dir: PathLike | None = None
) -> None:
    """Raises as a dataset would, if a shard contradicts an index. It reads no shard."""
    TFRecordIndexes(storage, files, TFRecordFormat(Parser(None), True), None, index_dir).look_up()
