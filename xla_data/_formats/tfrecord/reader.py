"""Reads record files from front to back, local or remote, plain or compressed."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from xla_data._errors import CorruptRecordError
from xla_data._formats.tfrecord.compression import HEAD_BYTES, detect, sniff
from xla_data._formats.tfrecord.framing import Block, Damage, walk
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.inflate import Compression, inflate
from xla_data._storage.resolve import Paths
from xla_data._storage.store import RANGE_BYTES, ChecksumError, Storage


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

    A plain file is entered there; a compressed one has to be inflated from its start. What
    looks damaged in a remote file is downloaded once more, since it may have been hurt in transit.
    """
    if file.is_local:
        yield from _walk_from(storage, file, record, position, check_payloads)
        return
    # Damage up to `refetched` has had its second download; up to `reported`, it has been given out.
    refetched = reported = failed_at = -1
    # Payloads are checked here in any case: whoever checked them later could not refetch them.
    checking = True
    while True:
        try:
            with closing(_walk_from(storage, file, record, position, checking)) as items:
                for item in items:
                    if isinstance(item, Block):
                        record = item.first + len(item)
                        position = item.position + int(item.offsets[-1])
                        yield item
                    elif item.offset > refetched:
                        record, position, refetched = item.record, item.offset, item.offset
                        break
                    elif item.code == "payload_crc" and not check_payloads:
                        record, position, checking = item.record, item.offset, False
                        break
                    elif item.offset > reported or item.code == "compression":
                        if item.offset == refetched:
                            refetched = _trusted_until(storage, file, item.offset)
                        reported = item.offset
                        yield item
                else:
                    return
        except (ChecksumError, CorruptRecordError):
            if failed_at == position:
                raise
            failed_at = position


def _trusted_until(storage: Storage, file: StoredFile, damage: int) -> int:
    """How far to believe a download that confirmed real damage, so refetching stays linear."""
    return RANGE_BYTES + (damage if compression_of(storage, file) is None else 2 * damage)


def _walk_from(
    storage: Storage, file: StoredFile, record: int, position: int, check_payloads: bool
) -> Generator[Block | Damage, None, None]:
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
