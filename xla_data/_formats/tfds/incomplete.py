"""A split that lacks some of its shards: it has a length, and refuses to be read."""

from typing import Any, NoReturn

from xla_data._errors import NotFoundError
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._ops.lookahead import Upcoming
from xla_data._ops.rng import RngKey
from xla_data._order.order import Indices
from xla_data._storage.files import StoredFile

_ABSENT = "absent"


def absent(url: str) -> StoredFile:
    return StoredFile(url, 0, _ABSENT)


def is_absent(file: StoredFile) -> bool:
    return file.version == _ABSENT


class IncompleteDataset(TFRecordDataset):
    """Any read fails, so that a job stops at its first step rather than hours into an epoch."""

    def _samples(self, indices: Indices, rng_key: RngKey) -> NoReturn:
        self._refuse()

    def _batch(self, indices: Indices, rng_key: RngKey) -> NoReturn:
        self._refuse()

    def _identity(self) -> dict[str, Any]:
        # It includes the shards' sizes, so a saved state would be refused for the wrong reason.
        self._refuse()

    def _content_digest(self) -> NoReturn:
        self._refuse()

    def _lookahead(self, upcoming: Upcoming) -> None:
        return None

    def _refuse(self) -> NoReturn:
        files = self._files
        missing = [file.url for file in files if is_absent(file)]
        raise NotFoundError(
            f"{missing[0]} is missing ({len(missing):,} of the split's {len(files):,} shards are), "
            "although dataset_info.json lists it. Finish copying or preparing the dataset, and "
            "call from_tfds again."
        )
