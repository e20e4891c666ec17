"""Finds out which features a set of files holds."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from xla_data._errors import CorruptRecordError
from xla_data._formats.tfrecord.reader import blocks
from xla_data._formats.tfrecord.survey import Survey
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage

SAMPLE_BYTES = 256 << 20
_NAME_SAMPLE_BYTES = 64 << 20
_SAMPLE_FILES = 16


def infer_features(
    paths: Paths,
    storage_options: dict[str, Any] | None = None,
    *,
    sample_bytes: int = SAMPLE_BYTES,
) -> Survey:
    """A survey of small data in full, and else of the starts of files spread over the list.

    A sample can miss a rare feature or length. Parsing then fails with an error that names it.
    """
    storage = Storage(storage_options)
    survey = Survey()
    for file, allowance in _sampled(storage.resolve(paths), sample_bytes):
        _add(survey, storage, file, allowance)
    return survey


def feature_names(storage: Storage, files: Sequence[StoredFile]) -> tuple[set[str], int]:
    """The names in a smaller sample, and its number of records. Damage is for readers to report."""
    survey = Survey()
    for file, allowance in _sampled(files, _NAME_SAMPLE_BYTES):
        with suppress(CorruptRecordError):
            _add(survey, storage, file, allowance)
    return {row["name"] for row in survey.summary()}, survey.records


def _sampled(files: Sequence[StoredFile], sample_bytes: int) -> list[tuple[StoredFile, float]]:
    """The files to read, and how many bytes of each."""
    files = [file for file in files if file.size]
    if sum(file.size for file in files) <= sample_bytes:
        return [(file, math.inf) for file in files]
    last = len(files) - 1
    spread = sorted({number * last // (_SAMPLE_FILES - 1) for number in range(_SAMPLE_FILES)})
    return [(files[number], sample_bytes / len(spread)) for number in spread]


def _add(survey: Survey, storage: Storage, file: StoredFile, allowance: float) -> None:
    with closing(blocks(storage, file, check_payloads=False)) as source:
        for block in source:
            try:
                survey.add(block.selection())
            except _core.RecordError as error:
                raise block.explain(error) from None
            if block.position + block.offsets[-1] >= allowance:
                break
