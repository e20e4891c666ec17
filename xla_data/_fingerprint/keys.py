"""The keys under which data that is derived from a dataset is stored."""

from typing import Any

from xla_data._fingerprint.digest import fingerprint


def code_fingerprint(*values: Any) -> str:
    """A digest of users' functions or datasets."""
    return fingerprint(*values)


def storage_key(dataset: Any, *parts: Any) -> str | None:
    """The name for what is computed from `dataset` with `parts`. None if it must not be stored."""
    return code_fingerprint(dataset._fingerprint(), *parts)
