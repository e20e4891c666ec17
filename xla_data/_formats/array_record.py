"""ArrayRecord files, through the array-record package.

That package reads only whole files and does not say where its chunks lie, so a block is a file.
It is stored as its records end to end, and then their offsets.
"""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from xla_data._blocks.format import BlockIndex, BlockInfo, DataFile, Format, Integers
from xla_data._errors import CorruptRecordError
from xla_data._formats.examples import parse_examples
from xla_data._formats.recognise import ARRAY_RECORD_MAGIC, HEAD_BYTES, wrong_format
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core
from xla_data._storage.data_files import DataFiles

_OPTIONS = (
    "readahead_buffer_size:0,max_parallelism:0"  # The package's threads do not survive a fork.
)
_FIRST_TAIL_BYTES = 128 << 10
_PIECE_BYTES = 16 << 20

_Block = tuple[_core.Rows, int]
"""The records, and their count."""


class ArrayRecordFormat(Format):
    files = DataFiles("ArrayRecord")
    runs_python = False

    def __init__(self, features: Features | None, raw: bool) -> None:
        self._parser = None if raw else Parser(features)

    def index_key(self) -> str:
        return "ArrayRecord 1"

    def index(self, file: DataFile) -> BlockIndex:
        head = file.read(HEAD_BYTES)
        if not head.startswith(ARRAY_RECORD_MAGIC):
            raise wrong_format(file.url, head, "an ArrayRecord file")
        rows = _count(file, head)
        return BlockIndex([BlockInfo(rows, [(0, file.size)])] if rows else [])

    def describe(self, row: int, meta: Any) -> str:
        return f"record {row}"

    def decode(self, info: BlockInfo, file: DataFile) -> Iterator[bytes]:
        sizes: list[int] = []
        with closing(ArrayRecordReader(file.local_path(), _OPTIONS)) as reader:
            count = 16
            while (done := len(sizes)) < info.rows:
                records = reader.read(done, min(done + count, info.rows))
                sizes += map(len, records)
                yield (piece := b"".join(records))
                count = max(1, min(16 * count, count * _PIECE_BYTES // max(len(piece), 1)))
        yield np.array([0, *itertools.accumulate(sizes)], np.int64).tobytes()

    def load(self, info: BlockInfo, data: memoryview) -> _Block:
        return _core.Rows([(info.rows, data, 1, data[-8 * (info.rows + 1) :])]), info.rows

    def read(
        self, blocks: Sequence[_Block], which: Integers, rows: Integers, collated: bool = True
    ) -> Any:
        if self._parser is None:
            return _core.payloads(_core.select_rows([block[0] for block in blocks], which, rows))
        return parse_examples(self._parser, blocks, which, rows, collated)

    def read_samples(self, blocks: Sequence[_Block], which: Integers, rows: Integers) -> Any:
        return self.read(blocks, which, rows, collated=False)


def _count(file: DataFile, head: bytes) -> int:
    """From the footer alone: the package gets a sparse copy, with more of its end each time."""
    with tempfile.NamedTemporaryFile(buffering=0) as sparse:
        sparse.write(head)
        stop, size = file.size, _FIRST_TAIL_BYTES
        while stop:
            start = sparse.seek(file.seek(max(stop - size, 0)))
            sparse.write(file.read(stop - start))
            reader = ArrayRecordReader(sparse.name, _OPTIONS)
            if reader.ok():
                with closing(reader):
                    return int(reader.num_records())
            stop, size = start * (size < 1 << 28), 4 * size
    raise CorruptRecordError(
        f"{file.url} has no sound ArrayRecord footer: it is cut short (truncated) or damaged, or "
        "its writer was never closed. Copy or write the file again."
    )
