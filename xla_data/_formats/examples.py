"""Parses the Examples that a format other than TFRecord holds."""

from collections.abc import Callable, Sequence
from typing import Any

from xla_data._blocks.format import RowError
from xla_data._errors import SchemaError
from xla_data._formats.tfrecord.parser import Parser
from xla_data._native import _core

_SAMPLED_RECORDS = 10_000


def parse_examples(
    parser: Parser,
    payloads: Sequence[bytes | memoryview],
    collated: bool,
    block_rows: int,
    block_records: Callable[[range], Sequence[bytes | memoryview]],
) -> Any:
    """A batch, or else samples. One block's records show whether a feature's name is misspelt."""

    def names_in_block() -> tuple[set[str], int]:
        records = block_records(range(0, block_rows, -(-block_rows // _SAMPLED_RECORDS)))
        return {row[0] for row in _core.survey(_core.Selection.of_payloads(records))}, len(records)

    selection = _core.Selection.of_payloads(payloads)
    try:
        parser.check_names(selection, names_in_block)
        return (parser.batch if collated and parser.stacks else parser.samples)(selection)
    except _core.RecordError as error:
        row, code, detail = error.args
        if code == "schema":
            raise RowError(row, detail, SchemaError) from None
        cause = f"it is not a tf.train.Example ({detail or code}). raw=True gives its bytes"
        raise RowError(row, cause) from None
