"""`concat`: datasets one after another."""

from collections.abc import Sequence
from typing import Any

from xla_data._errors import UsageError
from xla_data._ops.concatenated import ConcatenatedDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import as_dataset


def concat(datasets: Sequence[Any]) -> Dataset:
    """The samples of `datasets`, one dataset after another. Each is passed to `as_dataset`."""
    if not isinstance(datasets, list | tuple) or not datasets:
        raise UsageError(f"concat() needs a list of datasets, not {datasets!r:.80}.")
    sources = [as_dataset(each) for each in datasets]
    for number, source in enumerate(sources):
        source._require_any_order(f"datasets[{number}]", "concat")
    return ConcatenatedDataset(sources)
