"""What is known about one file once it is indexed, and the form in which that is stored.

    | magic | version | length of the facts | facts, as JSON | CRC-32 | row sizes | CRC-32 |

The facts suffice to open a dataset. Row sizes are 64-bit, split into byte planes and deflated.
"""

import json
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_data._blocks.format import BlockIndex, BlockInfo, Integers, RecordIndex
from xla_data._errors import StorageError, UsageError
from xla_data._storage.files import StoredFile

VERSION = 2
SUFFIX = ".xdindex"

_MAGIC = b"XDINDEX\0"
_START = struct.Struct("<8sII")
_CRC = struct.Struct("<I")

Offsets = Integers | range
"""Row i spans `offsets[i]:offsets[i + 1]` of a file's inflated bytes."""


@dataclass(frozen=True)
class FileIndex:
    rows: int
    size: int
    """After inflating."""
    compressed: bool = False
    meta: Any = None
    blocks: tuple[BlockInfo, ...] = ()
    offsets: Offsets | None = None
    """None for a format of blocks, and where only the facts were read."""


def checked_index(found: object, url: str, size: int, compressed: bool) -> FileIndex:
    """What a format's `index` returned, as it will be when it is read back."""

    def refuse(cause: str) -> UsageError:
        return UsageError(f"The format's index of {url} {cause}.")

    def as_json(meta: Any) -> Any:
        try:
            return json.loads(json.dumps(meta))
        except (TypeError, ValueError) as error:
            raise refuse(f"has a meta that JSON cannot hold ({error})") from None

    if isinstance(found, BlockIndex):
        blocks = tuple(
            BlockInfo(
                int(block.rows),
                [(int(start), int(stop)) for start, stop in block.ranges],
                as_json(block.meta),
                block.decoded_bytes and int(block.decoded_bytes),
            )
            for block in found.blocks
            if block.rows
        )
        for block in blocks:
            if block.rows < 0 or not all(0 <= a <= b <= size for a, b in block.ranges):
                raise refuse(f"has a block outside its {size:,} bytes: {block!r:.200}")
        rows = sum(block.rows for block in blocks)
        return FileIndex(rows, size, compressed, as_json(found.meta), blocks)
    if not isinstance(found, RecordIndex):
        raise refuse(f"is a {type(found).__name__}. Return a RecordIndex or a BlockIndex")
    offsets: Offsets
    if isinstance(found.offsets, range) and len(found.offsets) > 1:
        offsets, rising = found.offsets, found.offsets.step > 0
    else:
        offsets = np.array(found.offsets if len(found.offsets) else [0], np.int64)
        rising = offsets.ndim == 1 and not (np.diff(offsets) < 0).any()
    if not rising or offsets[0] < 0 or offsets[-1] > size:
        raise refuse(f"has offsets that do not rise from 0 to at most its {size:,} bytes")
    return FileIndex(len(offsets) - 1, size, compressed, as_json(found.meta), (), offsets)


def encode(index: FileIndex, file: StoredFile) -> bytes:
    facts = {
        "file": [file.size, file.version],
        "rows": index.rows,
        "size": index.size,
        "compressed": index.compressed,
        "meta": index.meta,
        "blocks": [[b.rows, b.ranges, b.meta, b.decoded_bytes] for b in index.blocks],
    }
    sizes = b""
    if isinstance(index.offsets, range):
        facts |= {"start": index.offsets.start, "stride": index.offsets.step}
    elif index.offsets is not None:
        facts["start"] = int(index.offsets[0])
        planes = np.diff(index.offsets).astype("<u8").view(np.uint8).reshape(-1, 8).T
        sizes = zlib.compress(planes.tobytes(), 1)
    text = json.dumps(facts, separators=(",", ":")).encode()
    head = _START.pack(_MAGIC, VERSION, len(text)) + text
    return head + _CRC.pack(zlib.crc32(head)) + sizes + _CRC.pack(zlib.crc32(sizes))


def facts_length(data: bytes) -> int:
    """How many bytes `read_facts` needs of the index that starts with `data`."""
    return _START.size + int.from_bytes(data[12:16], "little") + _CRC.size


def check_version(version: int, known: int, where: str) -> None:
    if version > known:
        raise StorageError(
            f"{where} is an index of format {version}, and this xla_data reads up to format "
            f"{known} there. Upgrade xla_data, or delete the index to have it built again."
        )


def read_facts(data: bytes, where: str) -> dict[str, Any] | None:
    """None if they are damaged. Every version keeps this start, so damage is not taken for one."""
    end = facts_length(data) - _CRC.size
    if data[end : end + _CRC.size] != _CRC.pack(zlib.crc32(data[:end])) or data[:8] != _MAGIC:
        return None
    check_version(_START.unpack_from(data)[1], VERSION, where)
    return dict(json.loads(data[_START.size : end]))


def decode(data: bytes, where: str, file: StoredFile, *, whole: bool = True) -> FileIndex | None:
    """None if it is damaged, or describes another version of `file`."""
    facts = read_facts(data, where)
    if facts is None or facts["file"] != [file.size, file.version]:
        return None
    rows = facts["rows"]
    sizes = data[facts_length(data) : -_CRC.size]
    if whole and data[facts_length(data) + len(sizes) :] != _CRC.pack(zlib.crc32(sizes)):
        return None
    offsets: Offsets | None = None
    if "stride" in facts:
        offsets = range(
            facts["start"], facts["start"] + facts["stride"] * rows + 1, facts["stride"]
        )
    elif whole and "start" in facts:
        if not sizes:
            return None
        planes = np.frombuffer(zlib.decompress(sizes), np.uint8).reshape(8, rows)
        offsets = np.cumsum(np.append(facts["start"], planes.T.flatten().view("<i8")))
    blocks = tuple(
        BlockInfo(count, [(start, stop) for start, stop in ranges], *rest)
        for count, ranges, *rest in facts["blocks"]
    )
    return FileIndex(rows, facts["size"], facts["compressed"], facts["meta"], blocks, offsets)
