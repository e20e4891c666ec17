"""TensorFlow Datasets' Parquet shards, whose only column holds serialised Examples."""

from collections.abc import Sequence
from typing import Any

from xla_data._blocks.format import BlockInfo, Integers
from xla_data._formats.examples import parse_examples
from xla_data._formats.tables.parquet import ParquetFormat
from xla_data._formats.tfrecord.features import Features
from xla_data._formats.tfrecord.parser import Parser

_COLUMN = "data"


class ParquetExamples(ParquetFormat):
    def __init__(self, features: Features) -> None:
        super().__init__([_COLUMN])
        self._parser = Parser(features)

    def load(self, info: BlockInfo, data: memoryview) -> Any:
        if (records := super().load(info, data).others[_COLUMN].rows) is None:
            raise ValueError(f"its column {_COLUMN!r} must hold bytes in every row")
        return records, info.rows

    def read(
        self, blocks: Sequence[Any], which: Integers, rows: Integers, collated: bool = True
    ) -> Any:
        return parse_examples(self._parser, blocks, which, rows, collated)

    def read_samples(self, blocks: Sequence[Any], which: Integers, rows: Integers) -> Any:
        return self.read(blocks, which, rows, collated=False)
