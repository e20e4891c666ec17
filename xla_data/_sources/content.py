"""The `content` of a loader's state, by which it refuses other data of the same length.

It is a digest of a sample of the data. Small local files are checked whole too: for each of their
datasets, " DIGEST=CHECKSUM" follows. A copy in a bucket has none, and is compared by its sample.
"""

from typing import Any

from xla_data._blocks.dataset import FileDataset
from xla_data._errors import UsageError
from xla_data._ops.content import content_digest
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._sources.protocol import known_length

_WHOLE_BYTES = 64 << 20
_WHOLE_FILES = 1024
_WHOLE_DATASETS = 8


def content_of(dataset: Any) -> str | None:
    if not isinstance(dataset, Dataset):
        return None if known_length(dataset) is None else content_digest(dataset)
    digest, local = dataset._content_digest(), _local_datasets(dataset)
    sizes = [file.size for each in local for file in each._files]
    small = len(local) <= _WHOLE_DATASETS and len(sizes) <= _WHOLE_FILES
    if digest is None or not small or sum(sizes) > _WHOLE_BYTES:
        return digest
    checksums = {f"{each._sampled_bytes[:8]}={each._checksum}" for each in local}
    return " ".join([digest, *sorted(checksums)])


def require_same_content(saved: str | None, ours: str | None) -> None:
    if saved is None or ours is None:
        return
    (saved_digest, *saved_checksums), (digest, *checksums) = saved.split(" "), ours.split(" ")
    gone, new = set(saved_checksums) - set(checksums), set(checksums) - set(saved_checksums)
    if saved_digest != digest or _datasets(gone) & _datasets(new):
        raise UsageError(
            "The state belongs to other data: the samples are as many as before, but they or "
            "their order differ, so resuming would repeat some and miss others. Look for an "
            "unsorted listing, an unseeded split or rewritten files. If each sample still has its "
            "index, and you only edited some, delete state['content'] to resume."
        )


def _datasets(checksums: set[str]) -> set[str]:
    return {each.partition("=")[0] for each in checksums}


def _local_datasets(dataset: BaseDataset) -> list[FileDataset]:
    if isinstance(dataset, FileDataset):
        return [dataset] if all(file.is_local for file in dataset._files) else []
    return [each for parent in dataset._parents() for each in _local_datasets(parent)]
