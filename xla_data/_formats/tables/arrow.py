"""Arrow IPC files and streams. A block is a run of record batches, with their dictionaries."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from xla_data._blocks.format import BlockIndex, BlockInfo, DataFile
from xla_data._errors import UsageError
from xla_data._formats.tables import ipc
from xla_data._formats.tables.columnar import ColumnarFormat
from xla_data._formats.tables.schema import encode_schema
from xla_data._storage.data_files import DataFiles
from xla_data._storage.files import join
from xla_data._storage.store import Storage

_LEAST_BLOCK_BYTES = 64 << 10
"""Small record batches are joined up to this size."""


class ArrowFormat(ColumnarFormat):
    files = DataFiles("Arrow", (".arrow", ".arrows", ".feather", ".ipc"))

    def index(self, file: DataFile) -> BlockIndex:
        schema, batches = ipc.scan(file)
        blocks: list[BlockInfo] = []
        for batch, (start, stop), needs in batches:
            rows, size = len(batch), batch.get_total_buffer_size()
            if blocks and _takes_in(blocks[-1], start, needs):
                last = blocks.pop()
                start = last.ranges[-1][0]
                rows, size = rows + last.rows, size + (last.decoded_bytes or 0)
            blocks.append(BlockInfo(rows, [*needs, (start, stop)], None, size))
        return BlockIndex([block for block in blocks if block.rows], encode_schema(schema))

    def _record_batches(
        self, info: BlockInfo, file: DataFile
    ) -> Callable[[list[str]], Iterator[pa.RecordBatch]]:
        stream = ipc.stream_of(file, info.ranges)

        def pieces(names: list[str]) -> Iterator[pa.RecordBatch]:
            for batch in pa.ipc.open_stream(stream):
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


def _takes_in(block: BlockInfo, start: int, needs: list[ipc.Range]) -> bool:
    """Whether the block is small, and the batch at `start` follows it with the same needs."""
    *own_needs, (_, stop) = block.ranges
    return (block.decoded_bytes or 0) < _LEAST_BLOCK_BYTES and (stop, own_needs) == (start, needs)
