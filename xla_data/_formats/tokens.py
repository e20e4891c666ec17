"""Files of token ids: Megatron's .bin and .idx, llm.c's, NumPy's .npy, and bare arrays."""

import copy
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from xla_data._arguments import whole_number
from xla_data._blocks.format import DataFile, Integers, RecordFormat, RecordIndex, Records
from xla_data._errors import CorruptRecordError, SchemaError, UsageError
from xla_data._formats.recognise import HEAD_BYTES, container_format, recognise, wrong_format
from xla_data._native import _core
from xla_data._storage.data_files import DataFiles
from xla_data._storage.inflate import Compression

KEY = "input_ids"

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
# Magic, version, dtype code, sequences, and entries in the table of documents.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Tokens(NamedTuple):
    """They run from byte `start` to the file's end."""

    dtype: np.dtype
    start: int = 0
    rows: Integers | range | None = None
    """The byte offsets of the documents or array rows, where the file has those."""


class TokenFormat(RecordFormat):
    """A file's `meta` is its dtype."""

    files = DataFiles("token", (".bin", ".npy"))
    runs_python = False

    def __init__(self, length: int | None, dtype: Any) -> None:
        self._length = None if length is None else whole_number("length", length, 1)
        self._dtype: Any = None if dtype is None else _integer_dtype(dtype)

    def compression(self, head: bytes, url: str) -> Compression | None:
        # Bare tokens can start with any bytes, those of a gzip header too.
        return super().compression(head, url) if url.endswith((".gz", ".zst")) else None

    def index_key(self) -> str:
        return f"tokens 1 {self._length} {self._dtype}"

    def index(self, file: DataFile) -> RecordIndex:
        dtype, start, rows = self._find_tokens(file)
        if self._dtype is not None and self._dtype != dtype:
            raise SchemaError(
                f"{file.url} says that its tokens are {dtype}, not {self._dtype}. Leave dtype out."
            )
        if self._length is not None:
            rows = range(start, file.size + 1, self._length * dtype.itemsize)
        elif rows is None:
            raise UsageError(
                f"{file.url} does not say where its documents end, as a Megatron .idx beside it "
                "would. Pass length, to read windows of that many tokens."
            )
        return RecordIndex(rows, dtype.str)

    def _find_tokens(self, file: DataFile) -> _Tokens:
        name = file.url.rpartition("/")[2]
        if name.endswith(".bin") and (sibling := file.sibling(f"{name[:-4]}.idx")):
            with sibling:
                return _megatron(file, sibling)
        head = file.read(HEAD_BYTES)
        if head.startswith(npy.MAGIC_PREFIX):
            return _npy(file)
        if (magic := int.from_bytes(head[:4], "little")) in _LLMC_DTYPES:
            tokens = _Tokens(np.dtype(_LLMC_DTYPES[magic]), _LLMC_HEADER_BYTES)
            return _sized(file, tokens, int.from_bytes(head[8:12], "little"))
        kind = recognise(head) if self._dtype is None else container_format(head)
        if kind is not None:
            raise wrong_format(file.url, head, "a token file")
        if self._dtype is None:
            raise UsageError(
                f"{file.url} has no header and no Megatron .idx, so TokenDataset cannot tell the "
                'type of its tokens. Pass it, as in dtype="uint16" (--dtype uint16) for nanoGPT.'
            )
        if file.size % self._dtype.itemsize:
            raise CorruptRecordError(
                f"{file.url} has a size of {file.size:,} bytes, which is no whole number of "
                f"{self._dtype} tokens. Check dtype; or the file is cut short."
            )
        return _Tokens(self._dtype)

    def combine(self, files: Sequence[tuple[str, Any]]) -> "TokenFormat":
        combined = copy.copy(self)
        for url, dtype in files:
            combined._dtype = np.dtype(dtype)
            if dtype != files[0][1]:
                raise SchemaError(
                    f"The types of the tokens conflict: {np.dtype(files[0][1])} in {files[0][0]}, "
                    f"but {np.dtype(dtype)} in {url}. Open them apart, and join them with concat()."
                )
        return combined

    def read(self, records: Records) -> dict[str, Any]:
        if self._length is None or not self._dtype.isnative:
            rows = self._documents(records)
            return {KEY: torch.stack(rows) if len(set(map(len, rows))) == 1 else rows}
        tokens = _core.widen(records.selection, self._dtype.itemsize, self._dtype.kind == "i")
        return {KEY: torch.from_numpy(tokens.reshape(-1, self._length))}

    def read_samples(self, records: Records) -> list[Any]:
        return [{KEY: row} for row in self._documents(records)]

    def _read_documents(self, records: Records) -> dict[str, Any]:
        """As stored, for `pack`, which widens whole rows."""
        return {KEY: [np.frombuffer(row, self._dtype) for row in records]}

    def _documents(self, records: Records) -> list[torch.Tensor]:
        return [
            torch.from_numpy(np.frombuffer(row, self._dtype).astype(np.int64)) for row in records
        ]


def _integer_dtype(given: Any) -> np.dtype:
    try:
        dtype = np.dtype(str(given)[6:] if isinstance(given, torch.dtype) else given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise UsageError(f'dtype must be an integer type, such as "uint16", not {given!r}.')
    return dtype


def _sized(file: DataFile, tokens: _Tokens, count: int) -> _Tokens:
    size = tokens.start + count * tokens.dtype.itemsize
    if size != file.size:
        raise CorruptRecordError(
            f"{file.url} should have a size of {size:,} bytes for its {count:,} {tokens.dtype} "
            f"tokens, but has {file.size:,}. It is cut short or damaged; copy it again."
        )
    return tokens


def _npy(file: DataFile) -> _Tokens:
    file.seek(0)
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    try:
        shape, by_columns, dtype = read(file)
    except ValueError as error:
        raise CorruptRecordError(
            f"{file.url} is damaged or cut short in its header ({error}). Copy it again."
        ) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_columns and len(shape) > 1):
        raise SchemaError(
            f"{file.url} holds a {dtype} array of shape {shape}. Tokens must be integers, in one "
            "dimension or in two of C order."
        )
    start, rows = file.tell(), None
    if len(shape) == 2 and shape[1]:
        rows = range(start, file.size + 1, shape[1] * dtype.itemsize)
    return _sized(file, _Tokens(dtype, start, rows), int(np.prod(shape, dtype=object)))


def _megatron(file: DataFile, index: DataFile) -> _Tokens:
    """An .idx has a header, each sequence's length, its offset, and each document's first."""

    def damaged(cause: str) -> CorruptRecordError:
        return CorruptRecordError(
            f"{index.url} is not a sound Megatron index: {cause}. Copy it again."
        )

    header = index.read(_MEGATRON_HEADER.size)
    if len(header) < _MEGATRON_HEADER.size or not header.startswith(_MEGATRON_MAGIC):
        raise damaged("it has no MMIDIDX header")
    _, version, code, sequences, entries = _MEGATRON_HEADER.unpack(header)
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise damaged(f"it has version {version} and dtype code {code}")
    if index.size < len(header) + 12 * sequences + 8 * entries:
        raise damaged("it is cut short (truncated)")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = np.frombuffer(index.read(4 * sequences), "<i4")
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * dtype.itemsize
    pointers = np.frombuffer(index.read(8 * sequences), "<i8")
    if (lengths < 0).any() or (pointers != offsets[:-1]).any():
        raise damaged("its sequences do not lie end to end")
    firsts = np.frombuffer(index.read(8 * entries), "<i8")
    if (np.diff(firsts) < 0).any() or firsts[:1].any() or (firsts[-1:] > sequences).any():
        raise damaged("its documents are out of order")
    if entries < 2:  # Its writer never ended a document.
        firsts = np.arange(sequences + 1)
    elif firsts[-1] < sequences:
        firsts = np.append(firsts, sequences)
    return _sized(file, _Tokens(dtype, 0, offsets[firsts]), int(offsets[-1]) // dtype.itemsize)
