"""TFRecord files, as the block layer sees them."""

from typing import Any

import numpy as np

from xla_data._blocks.format import Batch, DataFile, Integers, RecordFormat, RecordIndex, Records
from xla_data._formats.tfrecord.compression import detect
from xla_data._formats.tfrecord.framing import Damage, walk
from xla_data._formats.tfrecord.parser import Parser
from xla_data._storage.data_files import RECORD_FILES
from xla_data._storage.inflate import Compression

DAMAGED = "damaged"
"""The `meta` of a file in which some "records" are stretches of damage, which fail when read."""


class TFRecordFormat(RecordFormat):
    """With `skips`, a stretch of damage is indexed as one record instead of being refused."""

    files = RECORD_FILES
    framed = True
    runs_python = False

    def __init__(self, parser: Parser, skips: bool = False) -> None:
        self.parser, self.skips = parser, skips

    def compression(self, head: bytes, url: str) -> Compression | None:
        return detect(head, url)

    def index_key(self) -> str:
        return "TFRecord"

    def index(self, file: DataFile) -> RecordIndex:
        starts: list[Integers] = []
        end, meta = 0, None
        # Payloads are checked each time they are read, which a check here could not replace.
        for item in walk(file.chunks(), file.url, check_payloads=False):
            if not isinstance(item, Damage):
                starts.append(item.position + item.offsets[:-1])
                end = item.position + int(item.offsets[-1])
            elif self.skips:
                # At the file's end, such a record has no bytes.
                starts.append(np.array([item.offset]))
                end, meta = item.offset, DAMAGED
            else:
                raise item.error
        return RecordIndex(np.concatenate([*starts, [end]]), meta)

    def describe(self, row: int, meta: Any) -> str:
        return f"record {row}"

    def read(self, records: Records) -> Batch:
        parse = self.parser.batch if self.parser.stacks else self.parser.samples
        return parse(records.selection)

    def read_samples(self, records: Records) -> Batch:
        return self.parser.samples(records.selection)
