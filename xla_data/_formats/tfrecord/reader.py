"""Reads record files from front to back, local or remote, plain or compressed."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from xla_data._formats.tfrecord.compression import HEAD_BYTES, detect, sniff
from xla_data._formats.tfrecord.framing import Block, Damage, walk
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import Compression, inflate
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage


def read_records(path: Paths, *, storage_options: dict[str, Any] | None = None) -> Iterator[bytes]:
    """Each record's bytes, in order, with both checksums verified.

    `path` takes every form that `TFRecordDataset` does. Damage raises an `XlaDataError` once the
    records before it have been given.
    """
    storage = Storage(storage_options)
    return payloads(storage, storage.resolve(path))


def payloads(storage: Storage, files: Iterable[StoredFile]) -> Generator[bytes, None, None]:
    for file in files:
        with closing(blocks(storage, file)) as source:
            for block in source:
                yield from _core.payloads(block.selection())


def compression_of(storage: Storage, file: StoredFile) -> Compression | None:
    if file.gzip_encoded:
        return "gzip"
    return detect(storage.read(file, 0, min(HEAD_BYTES, file.size)), file.url)


def blocks(
    storage: Storage, file: StoredFile, *, check_payloads: bool = True
) -> Generator[Block, None, None]:
    """The file's records. Raises at the first damage; headers are always checked."""
    with closing(contents(storage, file, check_payloads=check_payloads)) as items:
        for item in items:
            if isinstance(item, Damage):
                raise item.error
            yield item


def contents(
    storage: Storage,
    file: StoredFile,
    *,
    record: int = 0,
    position: int = 0,
    check_payloads: bool = True,
) -> Generator[Block | Damage, None, None]:
    """The file's records and all its damage, from the record that starts at `position` on.

    A plain file is entered there; a compressed one has to be inflated from its start.
    """
    seek = position if position and compression_of(storage, file) is None else 0
    with closing(storage.chunks(file, seek) if seek else storage.contents(file)) as stored:
        plain = stored if seek else _after(position, _plain_chunks(stored, file.url))
        yield from walk(
            plain, file.url, record=record, position=position, check_payloads=check_payloads
        )


def _plain_chunks(stored: Iterator[bytes], url: str) -> Iterator[bytes]:
    kind, chunks = sniff(stored, url)
    yield from chunks if kind is None else inflate(chunks, kind, url)


def _after(position: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if position < len(chunk):
            yield chunk[position:]
        position = max(0, position - len(chunk))
