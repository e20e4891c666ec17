"""What sharding means for a loader, in torch_xla and JAX alike.

A sharding gives each device a part of a tensor's rows, and a host needs the parts of its devices.
The user may give one sharding for all tensors, or a dict of them that is nested like the batch.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from xla_data._devices.trees import Flat, Path, field_name
from xla_data._errors import UsageError, XlaDataError, nearest_name
from xla_data._order.share import Share


class MissingShardingError(XlaDataError, KeyError):
    """A dict of shardings omits a tensor. torch_xla's loader raises KeyError too."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class UnevenRowsError(XlaDataError, RuntimeError):
    """Devices cannot share a tensor's rows. torch_xla's loader raises RuntimeError too."""


def shardings_in(given: Any) -> Iterator[Any]:
    """The entries of `given`, however it is nested. None stands for a replicated tensor."""
    if isinstance(given, Mapping) and given:
        for value in given.values():
            yield from shardings_in(value)
    else:
        yield None if isinstance(given, Mapping) else given


def rows_held(given: Share | None, needed: Share, hosts: int) -> Share:
    """Which rows of the global batch a host's batches are, when its devices hold `needed`.

    `given` is what the loader says that it loads, and None if it only loads some of its own.
    """
    if given is not None and given.covers(needed):
        return given
    # Where no two hosts hold the same row, each may fill its devices with any rows of its own.
    if all(len(share.parts) * hosts == share.count for share in (needed, given or needed)):
        return needed
    raise UsageError(
        "Under this sharding several hosts hold the same rows of a batch, so they must load the "
        "same rows too. Let xla_data.DataLoader choose them: pass global_batch_size, and no "
        "sampler, rank or world_size."
    )


def global_rows(flat: Flat, share: Share, batch_dim: int) -> int:
    """The size of the global batch of which `flat` is one host's share."""
    rows = next((t.shape[batch_dim] for t in flat.tensors if t.ndim > batch_dim), 0)
    for path, tensor in zip(flat.paths, flat.tensors, strict=True):
        if tensor.shape[batch_dim : batch_dim + 1] != (rows,):
            raise UsageError(
                f"{field_name(path)} has shape {tuple(tensor.shape)}, and so not one row for each "
                f"of this host's {rows} samples. Hosts that load different samples cannot join "
                "it into one array. Compute it in the step, or replicate it with None in a dict "
                "of shardings, which makes every host load the whole batch."
            )
    if rows % len(share.parts):
        raise uneven_rows(flat.paths[0], rows, len(share.parts))
    return rows // len(share.parts) * share.count


def uneven_rows(path: Path, rows: int, devices: int) -> UnevenRowsError:
    # A field whose length varies is a list with a tensor for each sample.
    ragged = len(path) > 1 and isinstance(path[-1], int)
    return UnevenRowsError(
        f"{field_name(path)} has {rows} rows, which {devices} devices cannot share equally. "
        "Choose a batch size that they divide, and pass drop_last=True or pad_last=True."
        + (" If its length differs between samples, pad or pack it." if ragged else "")
    )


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
