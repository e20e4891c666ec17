"""JSON Lines. Indexing parses every line, so that each column has one type in all batches.

A row runs from its line to the next row's, and so includes any blank lines after it.
"""

import bisect
import codecs
import contextlib
import copy
import json
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from xla_data._blocks.format import DataFile, RecordFormat, RecordIndex, Records
from xla_data._errors import CorruptRecordError, SchemaError, XlaDataError
from xla_data._formats.recognise import HEAD_BYTES, is_text, wrong_format
from xla_data._formats.tables.arrays import numbers_of, take, values_of
from xla_data._formats.tables.columns import (
    Column,
    Columns,
    checked_specs,
    missing_column,
    samples_of,
)
from xla_data._formats.tables.json_types import (
    MAX_NESTING,
    arrow_type,
    kind_of,
    settled_column,
)
from xla_data._storage.data_files import DataFiles

MAX_LINE_BYTES = 256 << 20
MAX_KEYS = 100_000
_MOST_GAPS = 100
"""Runs of blank lines that an index remembers, to give later rows their line numbers."""


class JsonlFormat(RecordFormat):
    """A file's `meta` has the `kinds` of value under each key, and the `gaps` of blank lines."""

    files = DataFiles("JSON Lines", (".json", ".jsonl", ".ndjson"))
    runs_python = False

    def __init__(self, columns: Columns) -> None:
        self._specs = checked_specs(columns)
        self._columns: list[Column] = []
        self._schema: pa.Schema | None = None

    def index_key(self) -> str:
        return "JSON Lines 1"

    def index(self, file: DataFile) -> RecordIndex:
        _check_start(file.url, file.read(HEAD_BYTES))
        offsets, gaps, blank = array("q"), [], 0
        kinds: dict[str, dict[str, int]] = {}
        for number, start, line in _lines(file):
            if line.startswith(codecs.BOM_UTF8):  # Also after files were joined with cat.
                start, line = start + len(codecs.BOM_UTF8), line[len(codecs.BOM_UTF8) :]
            if not line or line.isspace():
                continue
            if number - len(offsets) - 1 != blank:
                blank = number - len(offsets) - 1
                gaps.append([len(offsets), blank])
            offsets.append(start)
            try:
                for key, value in _parse(line, file.url, number).items():
                    kinds.setdefault(key, {}).setdefault(kind_of(value), number)
            except RecursionError:
                cause = f"it nests deeper than the limit of {MAX_NESTING}. Flatten it"
                raise _bad_line(file.url, number, cause) from None
            if len(kinds) > MAX_KEYS:
                cause = (
                    f"the file has more than the limit of {MAX_KEYS:,} keys. Nest those that vary"
                )
                raise _bad_line(file.url, number, cause, SchemaError)
        offsets.append(file.size)
        meta = {"kinds": kinds, "gaps": gaps[: _MOST_GAPS + 1]}
        return RecordIndex(np.frombuffer(offsets, np.int64), meta)

    def combine(self, files: Sequence[tuple[str, Any]]) -> "JsonlFormat":
        places: dict[str, dict[str, str]] = {}
        for url, meta in files:
            for key, kinds in meta["kinds"].items():
                for kind, line in kinds.items():
                    places.setdefault(key, {}).setdefault(kind, f"{url}, line {line}")
        combined = copy.copy(self)
        combined._columns = []
        for name, spec in (self._specs or dict.fromkeys(places)).items():
            combined._columns.append(column := settled_column(name, spec, places.get(name, {})))
            if places and name not in places and not column.has_default:
                raise missing_column(name, files[0][0], list(places))
        types = {
            each.name: arrow_type(each, places.get(each.name, {})) for each in combined._columns
        }
        combined._schema = None if None in types.values() else pa.schema(types)
        return combined

    def describe(self, row: int, meta: Any) -> str:
        gaps = meta["gaps"] if meta else []
        at = bisect.bisect_right(gaps, row, key=lambda gap: gap[0])
        if at > _MOST_GAPS:
            return f"line {row + 1}, not counting blank ones"
        return f"line {row + 1 + (gaps[at - 1][1] if at else 0)}"

    def read(self, records: Records) -> dict[str, Any]:
        if self._schema is not None:
            # Arrow is faster and releases the GIL, but refuses some of what json takes, such as a
            # repeated key or half a surrogate pair.
            with contextlib.suppress(ValueError):
                return self._read_with_arrow(records)
        rows = [json.loads(line.rstrip(codecs.BOM_UTF8 + b" \t\r\n\v\f")) for line in records]
        return {
            column.name: column.from_rows([row.get(column.name) for row in rows])
            for column in self._columns
        }

    def read_samples(self, records: Records) -> list[Any]:
        return samples_of(self.read(records)) or [{} for _ in range(len(records))]

    def _read_with_arrow(self, records: Records) -> dict[str, Any]:
        text = records.joined()
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(text) + 1, 2**30)),
            pyarrow.json.ParseOptions(self._schema, True, "ignore"),
        )
        if len(table) != len(records):
            raise ValueError("a line was read as several rows, or as none")
        batch, rows = {}, np.arange(len(table))
        for column in self._columns:
            values = table[column.name]
            if column.dtype is None or column.is_list or values.null_count:
                batch[column.name] = take(column, [values_of(column, values)], 0 * rows, rows)
            else:
                chunks = [numbers_of(chunk, column.dtype) for chunk in values.chunks]
                batch[column.name] = column.from_numbers(np.concatenate(chunks))
        return batch


def _check_start(url: str, head: bytes) -> None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _bad_line(url, 1, "the file is UTF-16 text. Save it as UTF-8")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith(b"["):
        raise CorruptRecordError(
            f"{url} holds a JSON array, but JSON Lines has one object on each line. Convert it "
            "with `jq -c '.[]'`."
        )
    if text and not text.startswith(b"{") and not is_text(head):
        raise wrong_format(url, head, "JSON Lines")


def _lines(file: DataFile) -> Iterator[tuple[int, int, bytes]]:
    """Each line's number, offset and bytes. Only a line feed ends one, and U+2028 does not."""
    number, start, pieces = 1, 0, list[bytes]()
    for chunk in file.chunks():
        if chunk.isspace() and not pieces and (end := chunk.rfind(b"\n") + 1):
            number, start, chunk = number + chunk.count(b"\n"), start + end, chunk[end:]
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            if pieces:
                line, pieces = b"".join([*pieces, line]), []
            yield number, start, line
            number, start = number + 1, start + len(line) + 1
        pieces += [rest] if rest else []
        if sum(map(len, pieces)) > MAX_LINE_BYTES:
            cause = f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes. Split the document"
            raise _bad_line(file.url, number, cause)
    yield number, start, b"".join(pieces)


def _parse(line: bytes, url: str, number: int) -> dict[str, Any]:
    try:
        value = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise _bad_line(url, number, f"it is not UTF-8 ({error}). Save the file as UTF-8") from None
    except ValueError as error:
        if b"}\r{" in line:
            cause = "the lines end in carriage returns alone. Save the file with LF or CRLF"
            raise _bad_line(url, number, cause) from None
        what = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[attr-defined]
        raise _bad_line(
            url,
            number,
            f"it is not valid JSON ({what}). Each line must hold one whole object; if this is the "
            "last, the file may be cut short",
        ) from None
    if not isinstance(value, dict):
        cause = f"it holds {value!r:.40}, but each line must hold one JSON object"
        raise _bad_line(url, number, cause)
    return value


def _bad_line(
    url: str, number: int, cause: str, kind: type[XlaDataError] = CorruptRecordError
) -> XlaDataError:
    return kind(f"{url}, line {number}: {cause}.")
