"""Parquet files. A block is a row group, of which only the chosen columns are fetched."""

import functools
import os
import threading
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from xla_data._blocks.format import BlockIndex, BlockInfo, DataFile
from xla_data._errors import CorruptRecordError
from xla_data._formats.recognise import HEAD_BYTES, wrong_format
from xla_data._formats.tables.columnar import ColumnarFormat
from xla_data._formats.tables.schema import encode_schema
from xla_data._storage.data_files import DataFiles

_MAGIC = b"PAR1"
_PIECE_BYTES = 8 << 20
"""A row group is decoded in pieces of about this size, so that memory does not grow with it."""
_FIRST_PIECE_ROWS, _MOST_PIECE_ROWS = 64, 1 << 16


class ParquetFormat(ColumnarFormat):
    files = DataFiles("Parquet", (".parquet", ".parq", ".pq"), recursive=True)

    def index(self, file: DataFile) -> BlockIndex:
        file.seek(max(file.size - len(_MAGIC), 0))
        if file.read() != _MAGIC:
            file.seek(0)
            if (head := file.read(HEAD_BYTES)).startswith(_MAGIC) or not head:
                raise CorruptRecordError(
                    f"{file.url} is cut short (truncated): it has no Parquet footer. Copy it again."
                )
            raise wrong_format(file.url, head, "a Parquet file")
        reader = pq.ParquetFile(file, metadata=_footer(file))
        footer, schema = reader.metadata, reader.schema_arrow
        leaves = [
            number
            for number, path in enumerate(reader.reader.column_paths)
            if self._specs is None or path[0] in self._specs
        ]
        groups = map(footer.row_group, range(footer.num_row_groups))
        blocks = [_block(group, number, leaves) for number, group in enumerate(groups)]
        return BlockIndex([block for block in blocks if block.rows], encode_schema(schema))

    def _record_batches(
        self, info: BlockInfo, file: DataFile
    ) -> Callable[[list[str]], Iterator[pa.RecordBatch]]:
        reader = pq.ParquetFile(
            file,
            metadata=_footer(file),
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )

        def pieces(names: list[str]) -> Iterator[pa.RecordBatch]:
            # By number, since pyarrow takes a dot in a name for a step into a struct.
            paths = enumerate(reader.reader.column_paths)
            leaves = [number for number, path in paths if path[0] in names]
            # The footer gives encoded sizes, in which a repeated text counts once. So the size of
            # each piece follows from the one before it.
            size = _PIECE_BYTES * info.rows // max(info.decoded_bytes or 0, 1)
            rows = min(max(size, 1), _FIRST_PIECE_ROWS)
            for batch in reader.reader.iter_batches(rows, [info.meta], leaves, use_threads=False):
                yield batch
                size = _PIECE_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1)
                reader.reader.set_batch_size(min(max(size, 1), _MOST_PIECE_ROWS))

        return pieces


def _block(group: pq.RowGroupMetaData, number: int, leaves: list[int]) -> BlockInfo:
    ranges, decoded = [], 0
    for chunk in map(group.column, leaves):
        # Some writers give a dictionary offset of 0 for a chunk that has no dictionary.
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        start = start or chunk.dictionary_page_offset or 0
        ranges.append((start, start + chunk.total_compressed_size))
        width = 4 if chunk.physical_type in ("INT32", "FLOAT", "BOOLEAN") else 8
        decoded += max(chunk.total_uncompressed_size, width * chunk.num_values)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            start = merged.pop()[0]
        merged.append((start, stop))
    return BlockInfo(group.num_rows, merged, number, decoded)


class _Footer:
    """Read once, though many threads start on a file's row groups at the same moment."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: pq.FileMetaData | None = None

    def read(self, file: DataFile) -> pq.FileMetaData:
        with self._lock:
            if self._value is None:
                self._value = pq.read_metadata(file)
            return self._value


@functools.lru_cache(maxsize=256)
def _footer_of(url: str, version: str, pid: int) -> _Footer:
    """By process too, since a fork may find the lock held."""
    return _Footer()


def _footer(file: DataFile) -> pq.FileMetaData:
    return _footer_of(file.url, file.version, os.getpid()).read(file)
