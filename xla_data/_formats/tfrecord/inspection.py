"""Reads record files through, to say what they hold and where they are damaged."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from xla_data._errors import CorruptRecordError, XlaDataError
from xla_data._formats.tfrecord.framing import FRAMING_BYTES, Block, Damage, sift
from xla_data._formats.tfrecord.reader import compression_of, contents
from xla_data._formats.tfrecord.survey import Survey
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage

_FOREIGN_PROOF = 1000
"""Once other payloads outnumber a file's Examples by this, no more of it are parsed."""


@dataclass
class FileReport:
    url: str
    stored_bytes: int
    compression: str | None = None
    records: int = 0
    """Those whose checksums match."""


@dataclass(frozen=True)
class Problem:
    url: str
    record: int | None
    offset: int | None
    cause: str
    message: str


@dataclass
class Inspection:
    """With `verify` it collects every problem; without, it raises the first damage."""

    storage: Storage
    verify: bool
    wanted_samples: int
    files: list[FileReport] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    samples: list[bytes] = field(default_factory=list)
    survey: Survey = field(default_factory=Survey)
    payload_bytes: int = 0
    smallest: int | None = None
    largest: int | None = None

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    def add(self, file: StoredFile) -> None:
        report = FileReport(file.url, file.size)
        self.files.append(report)
        try:
            report.compression = compression_of(self.storage, file)
            self._read(file, report)
        except XlaDataError as error:
            if not self.verify:
                raise
            cause = "format" if isinstance(error, CorruptRecordError) else "unreadable"
            self.problems.append(Problem(file.url, None, None, cause, str(error)))

    def _read(self, file: StoredFile, report: FileReport) -> None:
        examples_before = self.survey.records
        unparsed: list[Problem] = []

        def foreign() -> bool:
            return len(unparsed) >= _FOREIGN_PROOF + self.survey.records - examples_before

        with closing(contents(self.storage, file)) as items:
            for item in items:
                if isinstance(item, Damage):
                    if not self.verify:
                        raise item.error
                    self.problems.append(_problem(item))
                    continue
                report.records += len(item)
                self._measure(item)
                if foreign():
                    continue
                for sifted in sift(item, self.survey.add):
                    if isinstance(sifted, Damage):
                        unparsed.append(_problem(sifted))
                        if foreign():
                            break
        # Among Examples, a payload that is none is damage. In a file of other things it is not.
        if self.verify and self.survey.records - examples_before >= len(unparsed):
            self.problems += unparsed

    def _measure(self, block: Block) -> None:
        sizes = np.diff(block.offsets) - FRAMING_BYTES
        self.payload_bytes += int(sizes.sum())
        least = int(sizes.min())
        self.smallest = least if self.smallest is None else min(self.smallest, least)
        self.largest = max(self.largest or 0, int(sizes.max()))
        if len(self.samples) < self.wanted_samples:
            wanted = self.wanted_samples - len(self.samples)
            self.samples += _core.payloads(block.selection(0, wanted))


def _problem(damage: Damage) -> Problem:
    return Problem(damage.url, damage.record, damage.offset, damage.code, str(damage.error))
