"""Repacks torch's older file format as its zip format, which alone the newest torch loads safely.

The older format is five pickles (a magic number, a version, facts about the writer, the object,
and its storages' keys), then each storage as a count of elements and their bytes. The pickles are
only taken apart here, never run: judging the object is left to torch's safe loader.
"""

import io
import pickle
import pickletools
import zipfile
from typing import Any

import torch
from torch.serialization import MAGIC_NUMBER, StorageType

_START = pickle.dumps(MAGIC_NUMBER, protocol=2)


def as_zip(data: bytes) -> bytes:
    """Gives any other file back as it is."""
    if not data.startswith(_START):
        return data
    stream = io.BytesIO(data)
    for _ in range(3):
        _strings_in_pickle(stream)
    body, element_sizes = _rewrite_object(stream, data)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", body)
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/byteorder", "little")
        for key in _strings_in_pickle(stream):
            size = int.from_bytes(_take(stream, 8), "little") * element_sizes[key]
            archive.writestr(f"archive/data/{key}", _take(stream, size))
    return out.getvalue()


def _strings_in_pickle(stream: io.BytesIO) -> list[str]:
    steps = pickletools.genops(stream)
    return [str(value) for code, value, _ in steps if code.name == "BINUNICODE"]


def _rewrite_object(stream: io.BytesIO, data: bytes) -> tuple[bytes, dict[str, int]]:
    """The object's pickle as the zip format has it, and the element size of each storage."""
    copied = stream.tell()
    parts: list[bytes] = []
    element_sizes: dict[str, int] = {}
    pushed: list[tuple[Any, Any]] = []  # each instruction's argument and position
    memo: dict[Any, Any] = {}
    for code, value, position in pickletools.genops(stream):
        if code.name.endswith("PUT"):
            memo[value] = pushed[-1][0]
        elif code.name.endswith("GET"):
            pushed.append((memo[value], position))
        elif code.name == "BINPERSID":
            # ("storage", type, key, device, count, None): the zip format lacks the last item.
            (kind, _), (key, _), _, _, (_, none), _ = pushed[-6:]
            element_sizes[key] = _dtype_of(kind.rpartition(" ")[2]).itemsize
            parts.append(data[copied:none])
            copied = none + len(pickle.NONE)
        else:
            pushed.append((value, position))
    return b"".join([*parts, data[copied : stream.tell()]]), element_sizes


def _dtype_of(storage_type: str) -> torch.dtype:
    return torch.uint8 if storage_type == "UntypedStorage" else StorageType(storage_type).dtype


def _take(stream: io.BytesIO, size: int) -> bytes:
    part = stream.read(size)
    if len(part) < size:
        raise EOFError("the file ends within a tensor")
    return part
