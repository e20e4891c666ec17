"""Lets replicas that are threads of one process share a loader that was built before them."""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from xla_data._devices.backend import find_rank, replicas_are_threads
from xla_data._errors import UsageError

Method = TypeVar("Method", bound=Callable[..., Any])

_copying = threading.Lock()


def per_replica(method: Method) -> Method:
    """Makes a method of such a loader run on the calling replica's own copy of it."""

    @functools.wraps(method)
    def on_own_copy(loader: Any, *arguments: Any, **options: Any) -> Any:
        if not loader._in_replica_thread and replicas_are_threads():
            loader = _own_copy(loader)
        return method(loader, *arguments, **options)

    return cast(Method, on_own_copy)


def _own_copy(loader: Any) -> Any:
    thread, rank = threading.get_ident(), find_rank()[0]
    with _copying:
        if rank not in loader._replicas:
            own = copy.copy(loader)
            loader._replicas[rank] = thread, own
            loader._epoch_sampler._positions[thread] = own._position
            vars(loader)["batch_size"] = own.batch_size
        owner, own = loader._replicas[rank]
    if owner != thread:
        raise UsageError(
            "This loader was built before the replicas, which are threads, and is read on yet "
            "another thread, where the rank cannot be found. Build it inside the function that is "
            "launched."
        )
    return own
