"""Finds out which features a set of files holds."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from xla_data._formats.tfrecord.reader import blocks
from xla_data._formats.tfrecord.survey import Survey
from xla_data._native import _core
from xla_data._storage.files import StoredFile
from xla_data._storage.resolve import Paths
from xla_data._storage.store import Storage

SAMPLE_BYTES = 256 << 20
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
    files: Sequence[StoredFile] = [file for file in storage.resolve(paths) if file.size]
    allowance = math.inf
    if sum(file.size for file in files) > sample_bytes:
        files = _spread(files)
        allowance = sample_bytes / len(files)
    survey = Survey()
    for file in files:
        with closing(blocks(storage, file, check_payloads=False)) as source:
            for block in source:
                try:
                    survey.add(block.selection())
                except _core.RecordError as error:
                    raise block.explain(error) from None
                if block.position + block.offsets[-1] >= allowance:
                    break
    return survey


def _spread(files: Sequence[StoredFile]) -> Sequence[StoredFile]:
    if len(files) <= _SAMPLE_FILES:
        return files
    last = len(files) - 1
    return [files[number * last // (_SAMPLE_FILES - 1)] for number in range(_SAMPLE_FILES)]
