"""Matches the tensors of a batch with the shardings that the user gave for them."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_data._devices.trees import Flat, Path, field_name
from xla_data._errors import UsageError, XlaDataError, nearest_name


class MissingShardingError(XlaDataError, KeyError):
    """A dict of shardings omits a tensor. torch_xla's loader raises KeyError too."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class UnevenRowsError(XlaDataError, RuntimeError):
    """Devices cannot share a tensor's rows. torch_xla's loader raises RuntimeError too."""


def per_tensor(given: Any, flat: Flat, argument: str, *, mask: Any) -> list[Any]:
    """Each tensor's entry in `given`, which is one for all or a dict nested like the batch.

    A dict has no key for the mask that `pad_last` adds, so that gets `mask`.
    """
    if not isinstance(given, Mapping):
        return [given] * len(flat.paths)
    if not given:
        return [None] * len(flat.paths)
    if _ends_with_mask(flat) and (1 not in given or any(len(path) > 1 for path in flat.paths)):
        return [*(_look_up(given, path, 1, argument) for path in flat.paths[:-1]), mask]
    return [_look_up(given, path, 0, argument) for path in flat.paths]


def _ends_with_mask(flat: Flat) -> bool:
    return flat.paths[-1:] == [(1,)] and flat.tensors[-1].dtype == torch.bool


def _look_up(given: Mapping[Any, Any], path: Path, start: int, argument: str) -> Any:
    found: Any = given
    for step in path[start:]:
        if step in found:
            found = found[step]
            if not isinstance(found, Mapping):
                return found
        elif not isinstance(step, int):  # The dicts in a list or tuple share one set of keys.
            raise MissingShardingError(
                f"{argument} has no entry for {field_name(path)}. "
                f"{nearest_name(str(step), map(str, found))} Give every tensor a sharding, or "
                "None to copy it whole to every device."
            )
    raise UsageError(
        f"{argument} is a dict with the keys {list(found)}, but {field_name(path)} is a tensor "
        "under none of them. Pass one sharding for it, or make the batch a dict."
    )
