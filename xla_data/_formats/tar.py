"""Tar shards as WebDataset groups them: adjacent files that share a key make one sample."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xla_data._blocks.format import DataFile, RecordFormat, RecordIndex, Records, RowError
from xla_data._errors import CorruptRecordError
from xla_data._formats.recognise import HEAD_BYTES, wrong_format
from xla_data._storage.data_files import DataFiles

KEY = "__key__"

_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": lambda data: int(data.decode("utf-8-sig")),
    "txt": lambda data: data.decode("utf-8-sig"),
    "json": json.loads,
}
_MAX_HEADER_BYTES = 16 << 20
# The 512 bytes before a file or a pax record. Byte 345 would start a long name's first part.
_PLAIN_HEADER = re.compile(
    rb"(?=(?P<name>[ -~]{1,99})\0).{124}(?P<size>[0-7]{11})\0.{12}(?P<sum>[0-7]{6}\0 )"
    rb"(?P<type>[0x]).{188}\0.{166}",
    re.DOTALL,
)
_PAX_TIMES = re.compile(rb"(\d+ [acm]time=[\d.]+\n)*")


class TarFormat(RecordFormat):
    files = DataFiles("tar", (".tar", ".tgz"))
    runs_python = False

    def index_key(self) -> str:
        return "tar 1"

    def index(self, file: DataFile) -> RecordIndex:
        offsets: list[int] = []
        fields_of: dict[str, frozenset[str]] = {}
        current, fields, end = None, frozenset[str](), 0
        for member, stop in _members(file):
            if member.isdir() or (name := _key_and_field(member.name)) is None:
                continue
            key, field = name
            if not member.isreg():
                raise RowError(
                    max(len(offsets) - (key == current), 0),
                    f"{member.name} is a link, not a file. Make the archive again with "
                    "`tar --dereference --hard-dereference`",
                )
            if key != current:
                if key in fields_of and field not in fields_of[key]:
                    raise RowError(
                        len(offsets),
                        f"{member.name} lies apart from the other files of its sample. Make the "
                        "archive again with `tar --sort=name`",
                    )
                offsets.append(member.offset)
                current, fields = key, frozenset()
            if field in fields:
                raise RowError(len(offsets) - 1, f"{member.name} is there twice. Remove one")
            fields_of[key] = fields = fields | {field}
            end = stop
        return RecordIndex([*offsets, end])

    def describe(self, row: int, meta: Any) -> str:
        return f"sample {row}"

    def read_samples(self, records: Records) -> list[dict[str, Any]]:
        return [_sample(row, data) for row, data in enumerate(records)]

    def read(self, records: Records) -> dict[str, Any]:
        """Labels stack. Decoded JSON does not, since its dtypes would depend on the batch."""
        samples = self.read_samples(records)
        batch: dict[str, Any] = {
            field: [sample.get(field) for sample in samples]
            for field in dict.fromkeys(field for sample in samples for field in sample)
        }
        for field, values in batch.items():
            if _extension(field) == "cls" and None not in values:
                batch[field] = torch.tensor(values)
        return batch


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, *arguments: Any, **options: Any) -> Any:
        member = super().frombuf(*arguments, **options)
        # tarfile reads a long name or a pax header whole, at whatever size it claims.
        if member.size < 0 or (not member.isreg() and member.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header claims a size of {member.size:,} bytes")
        return member


def _members(file: DataFile) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each member and its end, through archives that were joined with `cat`.

    tarfile takes a damaged header or a cut between members for the archive's end, so look at what
    stands there.
    """
    head, position = file.read(HEAD_BYTES), 0
    while position < file.size or not position:
        file.seek(position)
        try:
            archive = tarfile.open(fileobj=file, mode="r:", tarinfo=_Member)  # noqa: SIM115
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                yield member, (position := archive.offset)
        except tarfile.TarError as error:
            if not position and head and not head.startswith(b"ustar", 257):
                raise wrong_format(file.url, head, "a tar archive") from None
            raise _damaged(file, position, str(error)) from None
        file.seek(position)
        zeros = 0
        while (chunk := file.read(1 << 16)) and not (rest := chunk.lstrip(b"\0")):
            zeros += len(chunk)
        zeros += len(chunk) - len(rest) if chunk else 0
        if zeros < tarfile.BLOCKSIZE:
            raise _damaged(file, position, "neither a header nor the archive's end stands there")
        if not chunk:
            return
        position += zeros - zeros % tarfile.BLOCKSIZE


def _damaged(file: DataFile, position: int, cause: str) -> CorruptRecordError:
    return CorruptRecordError(
        f"{file.url} is damaged or cut short (truncated) at byte {position}: {cause}. Copy the "
        "file again."
    )


def _key_and_field(name: str) -> tuple[str, str] | None:
    """None for hidden files, names without a dot, and WebDataset's __metadata__."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    top = name.partition("/")[0]
    if not (stem and dot) or (top.startswith("__") and top.endswith("__")):
        return None
    return folder + slash + stem, field.lower()


def _extension(field: str) -> str:
    return field.rpartition(".")[2]


def _sample(row: int, data: bytes) -> dict[str, Any]:
    sample: dict[str, Any] = {}
    for name, value in _plain_files(data) or _any_files(row, data):
        if (key_and_field := _key_and_field(name)) is None:
            continue
        sample[KEY], field = key_and_field
        try:
            sample[field] = _DECODERS.get(_extension(field), bytes)(value)
        except (ValueError, RecursionError) as error:
            raise RowError(row, f"{name} cannot be decoded: {error}") from None
    return sample


def _plain_files(data: bytes) -> list[tuple[str, bytes]] | None:
    """Regular files with short ASCII names, which tarfile takes ten times as long to find."""
    files, start = [], 0
    while start < len(data):
        header = _PLAIN_HEADER.match(data, start)
        if not header or sum(header[0]) - sum(header["sum"]) + 256 != int(header["sum"][:6], 8):
            return None
        start, size = header.end(), int(header["size"], 8)
        body = data[start : start + size]
        if header["type"] == b"0":
            files.append((header["name"].decode(), body))
        elif not _PAX_TIMES.fullmatch(body):
            return None
        start += size + -size % tarfile.BLOCKSIZE
    return files if start == len(data) else None


def _any_files(row: int, data: bytes) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", tarinfo=_Member) as archive:
        for member in archive:
            if member.isreg():
                yield member.name, archive.extractfile(member).read()  # type: ignore[union-attr]
        if data[archive.offset : archive.offset + tarfile.BLOCKSIZE].strip(b"\0"):
            raise RowError(row, "a header is damaged. Copy the file again")
