"""Finds a rank's rows from a `DeviceMesh`, so that model-parallel peers load the same ones."""

import math
import re

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from xla_data._errors import UsageError
from xla_data._order.share import Share

# The names that torch's tutorials, torchtitan and Accelerate give to a mesh's axes.
_DATA = re.compile(r"(dp|data|batch|[dfh]s?dp|replicate|shard)(_.*)?", re.IGNORECASE)
_MODEL = re.compile(r"(tp|pp|cp|sp|mp|model|tensor|pipeline|context)(_parallel)?", re.IGNORECASE)


def data_share(mesh: DeviceMesh) -> Share:
    """This rank's place along the data axes. A lone axis is one unless its name says otherwise."""
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    data = [axis for axis, name in enumerate(names) if not _MODEL.fullmatch(name)]
    if mesh.ndim > 1 and not all(_DATA.fullmatch(names[axis]) for axis in data):
        raise UsageError(
            f"The names of the DeviceMesh's axes, {mesh.mesh_dim_names}, do not say which of them "
            "split the data. Name them, and pass the data axis alone, as in mesh['dp']."
        )
    place = mesh.get_coordinate()
    if place is None:
        raise UsageError("This rank is not in the DeviceMesh. Pass the mesh that it trains in.")
    sizes = [mesh.size(axis) for axis in data]
    rank = np.ravel_multi_index([place[axis] for axis in data], sizes) if data else 0
    return Share((int(rank),), math.prod(sizes))
