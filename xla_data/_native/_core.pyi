"""The C++ core. Calls that touch record bytes release the GIL, and check both CRCs.

A framed record is 8 bytes of length, 4 of its CRC, the payload, and 4 of the payload's CRC.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

_Int64s = NDArray[np.int64]
_Bytes = NDArray[np.uint8]
_Values = NDArray[np.int64] | NDArray[np.float32] | list[bytes] | None

MAX_RECORD_BYTES: int
MAX_NESTING: int

class RecordError(Exception):
    """The first row of a selection that failed; `args` is (row, code, detail).

    Reading: "detached" (the slot has no file), "gone" (its path does not exist), "io", "changed"
    (not the size or mtime it was attached with), "truncated", "length_crc", "payload_crc",
    "misplaced" (the record's own length is not the selected size), "too_large".
    Parsing: "malformed", "too_deep", "schema".
    """

class Selection:
    """Records to read, in order. Making one does no I/O; it keeps its sources alive."""

    def __len__(self) -> int: ...
    @staticmethod
    def of_payloads(payloads: Sequence[Buffer]) -> Selection:
        """Records that are already unframed and checked."""
    @staticmethod
    def of_buffers(
        buffers: Sequence[Buffer], slots: _Int64s, starts: _Int64s, sizes: _Int64s
    ) -> Selection:
        """Row i is the framed record of `sizes[i]` bytes at `starts[i]` in `buffers[slots[i]]`."""

class Source:
    """Records that lie in the file `path`, or else in `data`.

    Record i spans `offsets[i]:offsets[i + 1]`, or `stride` bytes from `start + i * stride`. The
    arrays are shared, so do not edit them. Each opening compares `size` and `mtime_ns`, where
    given. With `mtime_ns`, each read ends by comparing them again.
    """

    def __init__(
        self,
        path: bytes = b"",
        data: _Bytes | None = None,
        offsets: _Int64s | None = None,
        start: int = 0,
        stride: int = 0,
        size: int = -1,
        mtime_ns: int = -1,
        tag: int = 0,
    ) -> None: ...

class Files:
    """Local files in numbered slots. One that is cut short while open gives an error, not SIGBUS.

    Thread-safe and fork-safe; it does not pickle. Files open on first use. A process keeps up to
    a quarter of its descriptor limit open and opens the rest for each read. Scattered small
    records are read through a memory map, whose pages count as resident but belong to the kernel.
    """

    def __init__(self, counts: _Int64s | None = None, framed: bool = True) -> None:
        """`counts[slot]` is the number of records in each file; `records` needs it.

        Without `framed`, a record is a bare run of bytes.
        """
    def copy(self) -> Files: ...
    def add(self, slot: int, source: Source, bounds: Sequence[int]) -> None:
        """The source's records, in turn, become the slot's `bounds[0]:bounds[1]`, and so on."""
    def remove(self, slot: int, tag: int) -> None: ...
    def tags(self, indices: _Int64s) -> _Int64s:
        """The tag of the source that holds each record, or -1."""
    def attach(
        self,
        slot: int,
        path: bytes,
        offsets: _Int64s | None = None,
        size: int = -1,
        mtime_ns: int = -1,
    ) -> None:
        """Record i spans `offsets[i]:offsets[i + 1]`; the array is shared, so do not edit it.

        Each opening compares `size` and `mtime_ns`, where given. Without a size the file may grow.
        """
    def detach(self, slot: int) -> None:
        """Closes the file once the selections made before this call are gone."""
    def records(self, indices: _Int64s, following: Sequence[Selection] = ()) -> Selection:
        """Selects by index, counted through all the files, and on through those of `following`.

        The array is shared, so do not edit it while the selection is in use.
        """
    def extents(self, places: _Int64s, indices: _Int64s) -> Selection:
        """Selects framed records from a table of two words each: slot, and start | size << 32.

        A place that is all zeros is "detached".
        """

class Rows:
    """One column of a decoded block. It shares the buffers that it is given."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        """Each is (rows, data, unit, offsets), where offsets of 32 or 64 bits count in units.

        Without offsets, each row is one unit of that many bytes.
        """

def select_rows(columns: Sequence[Rows], which: _Int64s, rows: _Int64s) -> Selection:
    """Row i is `rows[i]` of `columns[which[i]]`."""

def texts(selection: Selection) -> list[str]:
    """What `select_rows` selected, as UTF-8."""

def transpose(selection: Selection, widths: Sequence[int]) -> list[_Bytes]:
    """As `gather`, but faster, for what `select_rows` selected if it has just these fields."""

def payload_sizes(selection: Selection) -> _Int64s: ...
def widen(selection: Selection, width: int, is_signed: bool) -> _Int64s:
    """The payloads end to end, as little-endian integers of `width` bytes."""

class Parser:
    def __init__(self, columns: Sequence[Any]) -> None:
        """Takes `columns.Column` values."""
    def parse(self, selection: Selection) -> list[Any]:
        """For each column: its values, their count in each row or step, and each row's steps."""
    def batches(
        self,
        selection: Selection,
        sizes: Sequence[int],
        names: list[str],
        finishers: list[Callable[[Any], Any]],
    ) -> list[dict[str, Any]]:
        """Consecutive batches. Each name holds its finisher's result for what `parse` gives.

        A column that has a `dense_shape` comes as a DLPack capsule instead, or if it is `flat` as
        two: the values and the offsets.
        """

def decode(selection: Selection) -> list[tuple[dict[str, _Values], dict[str, list[_Values]]]]:
    """Every feature and feature list of each record. None stands for an unset kind."""

def survey(selection: Selection) -> list[tuple[str, bool, int, int, int, int, int]]:
    """Rows of (name, is_list, kind, entries, values, fewest, most), by name and kind."""

def payloads(selection: Selection) -> list[bytes]: ...
def gather(selection: Selection, widths: Sequence[int]) -> list[_Bytes]:
    """Cuts fields of these widths off the front of each payload, into fresh aligned arrays.

    Gives one flat array of `len(selection) * width` bytes for each field, then one with what
    remains of every payload, end to end. A payload shorter than the fields is "misplaced".
    """

def frame(payloads: Sequence[Buffer]) -> bytes:
    """The payloads as framed records, end to end."""

def map_file(descriptor: int, size: int, inherited: bool) -> _Bytes:
    """A read-only mapping. It keeps the file's flock, but unlike `mmap.mmap` no descriptor.

    Unless it is `inherited`, a forked child has neither the lock nor the memory.
    """

def encode_examples(
    columns: Sequence[tuple[bytes, int, Buffer, _Int64s]], rows: int
) -> list[bytes]:
    """An Example for each row. A column is (name, kind, values, each row's byte offsets)."""

def empty(size: int) -> _Bytes:
    """As `np.empty`, but from the pool that batches use, which spares it the page faults."""

def scan(
    data: Buffer, check_payloads: bool = True
) -> tuple[_Int64s, Literal["end", "partial", "length_crc", "payload_crc", "too_large"], int]:
    """Walks the records from the start of `data`, giving (offsets, why it stopped, size).

    `offsets` bounds the sound records, so its last entry is where the walk stopped. `size` is the
    framed size of the record there, or 0 where its header is incomplete or damaged.
    """

def find_header(data: Buffer, start: int = 0) -> int:
    """The first offset from `start` on that holds a sound header, or -1: a way past damage."""

class RandomCrop:
    """The settings of `RandomResizedCrop`. Each image takes 23 uniform numbers."""

    def __init__(self, scale: Sequence[float], ratio: Sequence[float], flip: bool) -> None: ...
    def box(
        self, height: int, width: int, uniforms: Sequence[float]
    ) -> tuple[int, int, int, int, bool]:
        """Its top, left, height, width, and whether to mirror it."""
    def render(
        self,
        images: tuple[Any, ...],
        uniforms: NDArray[np.float64],
        most_pixels: int,
        outs: Sequence[_Bytes],
    ) -> list[int]:
        """Crops the plain JPEGs among `images` into the rows of `outs`, and returns the others."""

def decode_jpeg_part(
    file: Buffer, top: int, left: int, bottom: int, right: int
) -> tuple[_Bytes, int, int, int] | None:
    """Flat RGB pixels that cover this area, with their top, left and width.

    None leaves the image to libjpeg-turbo: it is not a plain baseline JPEG, or is damaged.
    """

def resize(
    pixels: _Bytes, top: float, left: float, height: float, width: float, flip: bool, out: _Bytes
) -> None:
    """Fills the three planes of `out` with a box of RGB `pixels`, bilinear and antialiased."""

def fill_rows(sizes: _Int64s, length: int) -> tuple[_Int64s, _Int64s]:
    """Deals pieces to rows of `length`: their numbers in row order, and where each row starts."""

def copy_pieces(
    arrays: list[NDArray[Any]],
    documents: _Int64s,
    starts: _Int64s,
    sizes: _Int64s,
    targets: _Int64s,
    out: NDArray[Any],
) -> None:
    """Copies runs of contiguous `arrays` to flat places in the rows `out`, of the same dtype."""

def positions(segment_ids: _Int64s) -> _Int64s:
    """For rows of segment ids, each token's place in its segment, flat. It is 0 on padding."""

def join_lists(lists: list[object]) -> NDArray[np.int32] | None:
    """Lists of ints, end to end. None if they hold anything else, or do not fit int32."""

def permute(positions: _Int64s, length: int, width: int, seeds: Sequence[int]) -> _Int64s:
    """Six Feistel rounds over a grid of this width, repeated until a cell is below `length`."""

def uniforms(prefix: str, keys: _Int64s, count: int) -> NDArray[np.float64]:
    """For each key, `count` numbers in [0, 1): the 32-bit words of SHAKE128(f"{prefix}{key}")."""

def narrow(values: _Int64s) -> NDArray[np.int32] | None:
    """The values in 32 bits, or None if one does not fit."""

def crc32c(data: Buffer, value: int = 0) -> int: ...
def write_at(descriptor: int, data: Buffer, offset: int, crc: int) -> int:
    """Writes all of `data`, and extends the CRC-32C `crc` by it."""

def simd_levels() -> list[str]:
    """The code paths that this CPU can run, from "portable" to the best."""

def simd_level() -> str: ...
def set_simd_level(level: str) -> None: ...
