"""Parses the Examples that a format other than TFRecord holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xla_data._blocks.format import Integers, RowError
from xla_data._errors import SchemaError
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core

_SAMPLED_RECORDS = 10_000


def parse_examples(
    parser: Parser,
    blocks: Sequence[tuple[_core.Rows, int]],
    which: Integers,
    rows: Integers,
    collated: bool,
) -> Any:
    """A batch, or else samples, from blocks of Examples, each with its count."""

    def names_in_first_block() -> tuple[set[str], int]:
        records, count = blocks[0]
        some = np.arange(0, count, -(-count // _SAMPLED_RECORDS))
        return {row[0] for row in _core.survey(_core.select_rows([records], 0 * some, some))}, len(
            some
        )

    selection = _core.select_rows([records for records, _ in blocks], which, rows)
    try:
        parser.check_names(selection, names_in_first_block)
        return (parser.batch if collated and parser.stacks else parser.samples)(selection)
    except _core.RecordError as error:
        row, code, detail = error.args
        if code == "schema":
            raise RowError(row, detail, SchemaError) from None
        cause = f"it is not a tf.train.Example ({detail or code}). raw=True gives its bytes"
        raise RowError(row, cause) from None
