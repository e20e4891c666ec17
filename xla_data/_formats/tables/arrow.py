"""Arrow IPC files and streams. A block is a run of record batches, with their dictionaries."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from xla_data._blocks.format import BlockIndex, BlockInfo, DataFile
from xla_data._errors import CorruptRecordError, UsageError
from xla_data._formats.recognise import HEAD_BYTES, wrong_format
from xla_data._formats.tables.columnar import ColumnarFormat
from xla_data._formats.tables.schema import encode_schema
from xla_data._storage.data_files import DataFiles
from xla_data._storage.files import join
from xla_data._storage.store import Storage

_FILE_MAGIC = b"ARROW1"
_MESSAGE_MAGIC = b"\xff\xff\xff\xff"
_END_OF_STREAM = _MESSAGE_MAGIC + bytes(4)
_LEAST_BLOCK_BYTES = 64 << 10
"""Small record batches are joined up to this size."""


class ArrowFormat(ColumnarFormat):
    files = DataFiles("Arrow", (".arrow", ".arrows", ".feather", ".ipc"))

    def index(self, file: DataFile) -> BlockIndex:
        """A file is a stream between a magic string and a footer, which gives no row counts."""
        head = file.read(HEAD_BYTES)
        if head.startswith(_FILE_MAGIC):
            file.seek(max(file.size - len(_FILE_MAGIC), len(_FILE_MAGIC)))
            if file.read() != _FILE_MAGIC:
                raise _cut_short(file, "its footer")
        elif not head.startswith(_MESSAGE_MAGIC):
            raise wrong_format(file.url, head, "an Arrow file or stream")
        first = file.seek(head.index(_MESSAGE_MAGIC))
        messages = list(_messages(file))
        file.seek(first)
        reader = pa.ipc.open_stream(file)
        blocks: list[BlockInfo] = []
        preamble: list[tuple[int, int]] = []
        for kind, start, stop in messages:
            if kind != "record batch":
                preamble.append((start, stop))
                continue
            batch = reader.read_next_batch()
            rows, size = len(batch), batch.get_total_buffer_size()
            # Unless a dictionary lies between the two, a small batch takes in the next.
            last = blocks[-1] if blocks else None
            if last and last.ranges[-1][1] == start and _size(last) < _LEAST_BLOCK_BYTES:
                start, rows, size = last.ranges[-1][0], rows + last.rows, size + _size(blocks.pop())
            blocks.append(BlockInfo(rows, [*preamble, (start, stop)], None, size))
        return BlockIndex([block for block in blocks if block.rows], encode_schema(reader.schema))

    def _record_batches(
        self, info: BlockInfo, file: DataFile
    ) -> Callable[[list[str]], Iterator[pa.RecordBatch]]:
        stream = bytearray()
        for start, stop in info.ranges:
            file.seek(start)
            stream += file.read(stop - start)

        def pieces(names: list[str]) -> Iterator[pa.RecordBatch]:
            for batch in pa.ipc.open_stream(pa.py_buffer(stream)):
                chosen = batch.select([name for name in names if name in batch.schema.names])
                chosen.validate(full=True)  # Arrow has no checksum, and trusts its offsets.
                yield chosen

        return pieces


def saved_files(paths: Any, storage_options: Mapping[str, Any] | None) -> Any:
    """In place of a `save_to_disk` folder, its data files: `map` leaves its caches beside them."""
    if isinstance(paths, list | tuple):
        found = [saved_files(path, storage_options) for path in paths]
        return [path for each in found for path in (each if isinstance(each, list) else [each])]
    if not isinstance(paths, str | os.PathLike):
        return paths
    storage = Storage(storage_options)
    if state := storage.find(join(paths, "state.json")):
        listed = json.loads(storage.read(state)).get("_data_files", ())
        return [join(paths, entry["filename"]) for entry in listed] or paths
    if splits := storage.find(join(paths, "dataset_dict.json")):
        names = json.loads(storage.read(splits))["splits"]
        raise UsageError(
            f"{splits.url} lists the splits {', '.join(names)}. Name the folder of one of them."
        )
    return paths


def _messages(file: DataFile) -> Iterator[tuple[str, int, int]]:
    """The kind, start and stop of each message up to the stream's end."""
    while True:
        start = file.tell()
        prefix = file.read(len(_END_OF_STREAM))
        # A stream may end without the marker, and Hugging Face's always do.
        if prefix in (_END_OF_STREAM, b""):
            return
        file.seek(start)
        try:
            kind = pa.ipc.read_message(file).type
        except (pa.ArrowInvalid, OSError, EOFError) as error:
            if file.tell() < file.size:
                raise
            raise _cut_short(file, f"the end of the message at byte {start}") from error
        yield kind, start, file.tell()


def _size(block: BlockInfo) -> int:
    return block.decoded_bytes or 0


def _cut_short(file: DataFile, lacking: str) -> CorruptRecordError:
    return CorruptRecordError(
        f"{file.url} is cut short (truncated): it lacks {lacking}. Copy it again."
    )
