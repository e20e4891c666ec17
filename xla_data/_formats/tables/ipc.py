"""Finds where the record batches of an Arrow file or stream lie, which pyarrow does not tell."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from xla_data._blocks.format import DataFile
from xla_data._errors import CorruptRecordError
from xla_data._formats.recognise import HEAD_BYTES, wrong_format

_FILE_MAGIC = b"ARROW1"
_MESSAGE_MAGIC = b"\xff\xff\xff\xff"
_END_OF_STREAM = _MESSAGE_MAGIC + bytes(4)
_TRAILER = struct.Struct("<i6s")  # The footer's size, and the magic.
_FOOTER_ENTRY = struct.Struct("<qi4xq")  # A message's offset, and its header's and body's sizes.

Range = tuple[int, int]


class Located(NamedTuple):
    batch: pa.RecordBatch
    place: Range
    needs: list[Range]
    """The schema, and the dictionaries that hold for this batch."""


def scan(file: DataFile) -> tuple[pa.Schema, Iterator[Located]]:
    head = file.read(HEAD_BYTES)
    if not head.startswith((_FILE_MAGIC, _MESSAGE_MAGIC)):
        raise wrong_format(file.url, head, "an Arrow file or stream")
    file.local_path()  # Every batch is read, so one download serves the first epoch too.
    return _scan_file(file, head) if head.startswith(_FILE_MAGIC) else _scan_stream(file)


def stream_of(file: DataFile, ranges: Sequence[Range]) -> pa.Buffer:
    """The messages in these ranges, of which the first is the schema."""
    stream = bytearray()
    for start, stop in ranges:
        file.seek(start)
        data = file.read(stop - start)
        # In a file, Polars writes the schema without the prefix that gives a message's size.
        if not stream and 0 < _number(data, 0) < len(data) - 4:
            data += bytes(-len(data) % 8)
            stream += _MESSAGE_MAGIC + struct.pack("<i", len(data))
        stream += data
    return pa.py_buffer(stream)


def _scan_file(file: DataFile, head: bytes) -> tuple[pa.Schema, Iterator[Located]]:
    end = file.seek(max(file.size - _TRAILER.size, len(_FILE_MAGIC)))
    trailer = file.read()
    if len(trailer) < _TRAILER.size or not trailer.endswith(_FILE_MAGIC):
        raise _cut_short(file, "its footer. Copy it again")
    reader = pa.ipc.open_file(file)
    file.seek(end - (size := _TRAILER.unpack(trailer)[0]))
    footer = file.read(size)
    dictionaries, places = _footer_ranges(footer, 2), _footer_ranges(footer, 3)
    padding = len(head[8:]) - len(head[8:].lstrip(b"\0"))
    schema = 8 + padding // 8 * 8, min(dictionaries + places, default=(0, 0))[0]
    needs = [schema, *dictionaries]
    batches = (Located(reader.get_batch(n), place, needs) for n, place in enumerate(places))
    return reader.schema, batches


def _scan_stream(file: DataFile) -> tuple[pa.Schema, Iterator[Located]]:
    file.seek(0)
    schema = _next_message(file)[1]
    dictionaries: dict[int, list[Range]] = {}
    places = []
    while (found := _next_message(file))[0] is not None:
        message, place = found
        if message.type == "dictionary":
            number, is_delta = _dictionary_header(message.metadata.to_pybytes())
            dictionaries[number] = [*dictionaries[number], place] if is_delta else [place]
        else:
            needed = sorted(each for parts in dictionaries.values() for each in parts)
            places.append((place, [schema, *needed]))
    if file.read(HEAD_BYTES).strip(b"\0"):
        raise CorruptRecordError(
            f"{file.url} goes on after its stream ends at byte {found[1][0]}. If streams were "
            "joined, keep each in a file of its own."
        )
    file.seek(0)
    reader = pa.ipc.open_stream(file)
    return reader.schema, (Located(reader.read_next_batch(), *each) for each in places)


def _next_message(file: DataFile) -> tuple[pa.Message, Range]:
    """None in place of a message at the stream's end."""
    start = file.tell()
    if (prefix := file.read(len(_END_OF_STREAM))) == _END_OF_STREAM:
        return None, (start, start)
    if not prefix:
        raise _cut_short(
            file,
            "the marker that ends a stream. Copy it again. If it is whole and its writer was just "
            f"never closed, append the bytes {_END_OF_STREAM.hex(' ')}",
        )
    file.seek(start)
    try:
        return pa.ipc.read_message(file), (start, file.tell())
    except (pa.ArrowInvalid, OSError, EOFError) as error:
        if file.tell() < file.size:
            raise
        raise _cut_short(file, f"the end of the message at byte {start}. Copy it again") from error


def _cut_short(file: DataFile, lacking: str) -> CorruptRecordError:
    return CorruptRecordError(f"{file.url} is cut short (truncated): it lacks {lacking}.")


# Footers and headers are FlatBuffers, laid out by Arrow's File.fbs and Message.fbs. pyarrow has
# verified each before it is read here.


def _footer_ranges(footer: bytes, field: int) -> list[Range]:
    if not (at := _field(footer, _number(footer, 0), field)):
        return []
    at += _number(footer, at)
    entries = footer[at + 4 : at + 4 + _number(footer, at) * _FOOTER_ENTRY.size]
    return [(at, at + header + body) for at, header, body in _FOOTER_ENTRY.iter_unpack(entries)]


def _dictionary_header(message: bytes) -> tuple[int, bool]:
    """The dictionary's id, and whether the message adds to it rather than replacing it."""
    header = _field(message, _number(message, 0), 2)
    header += _number(message, header)
    number, is_delta = _field(message, header, 0), _field(message, header, 2)
    return number and _number(message, number, "<q"), bool(is_delta and message[is_delta])


def _field(data: bytes, table: int, field: int) -> int:
    """Where a table's field lies, or 0 if it is left at its default."""
    slots, slot = table - _number(data, table), 4 + 2 * field
    offset = _number(data, slots + slot, "<H") if slot < _number(data, slots, "<H") else 0
    return offset and table + offset


def _number(data: bytes, at: int, layout: str = "<i") -> int:
    return int(struct.unpack_from(layout, data, at)[0])
