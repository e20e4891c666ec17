"""Sends a function to a Ray cluster, and calls it there. The only module that imports Ray."""

import collections
import logging
import os
import pickle
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, Generic, TypeVar

import cloudpickle

from xla_data._errors import UsageError, XlaDataError
from xla_data._executors.failure import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")

NO_CPU_SECONDS = 600.0
"""How long a cluster may be without CPUs: enough for an autoscaler to bring some."""
_RETRIES = 8
_LOOK_SECONDS = 2.0
_ACTOR_CPUS = 1 / 64
"""Above zero, to keep off hosts that offer no CPUs; small, to fit on what is left after a loss."""


class RayFunction(Generic[Item, Result]):
    """Sends `fn` to the cluster once. Each process there loads it once and keeps it.

    Ray repeats the calls of a node that is lost, so `fn` must give the same result twice.
    """

    def __init__(self, fn: Callable[[Item], Result]) -> None:
        self._ray = ray = _connect()
        self._connection = ray.get_runtime_context().get_worker_id()
        try:
            pickled = cloudpickle.dumps(fn)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"The dataset cannot be sent to Ray, because it does not pickle: {error}. Open "
                "files, locks and connections on first use rather than in __init__."
            ) from error
        # Inside a tuple, Ray passes the reference itself, and only a new process fetches it.
        self._sent = secrets.token_hex(8), ray.put(pickled)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run)
        self._actors: list[Any] = []
        self._cpus, self._counted, self._had_cpus = 0, -_LOOK_SECONDS, time.monotonic()

    def cpus(self) -> int:
        """As the cluster grows and shrinks."""
        if time.monotonic() - self._counted >= _LOOK_SECONDS:
            self._cpus = int(self._ray.cluster_resources().get("CPU", 0))
            self._counted = time.monotonic()
        return self._cpus

    def dedicate(self, processes: int, *, restart: bool) -> None:
        """Starts processes that run only this function, for `submit` to choose among."""
        actor = self._ray.remote(
            num_cpus=_ACTOR_CPUS,
            scheduling_strategy="SPREAD",
            max_restarts=_RETRIES * restart,
            max_task_retries=_RETRIES * restart,
        )(_Actor)
        self._actors = [actor.remote() for _ in range(processes)]

    def submit(self, item: Item, process: int | None = None) -> "Call[Result]":
        """Runs on any free CPU, or in order on a dedicated process."""
        self._require_connection()
        target = self._task if process is None else self._actors[process].run
        self._had_cpus = time.monotonic()
        return Call(self, target.remote(self._sent, _dumps(item)))

    def close(self, calls: Iterable["Call[Result]"]) -> None:
        actors, self._actors = self._actors, []
        if not self._is_connected():
            return
        for actor in actors:
            self._ray.kill(actor)
        for call in () if actors else calls:
            self._ray.cancel(call.reference)

    def _is_connected(self) -> bool:
        """Ask first: without a connection, most of Ray's functions start a cluster on this host."""
        if not self._ray.is_initialized():
            return False
        return bool(self._ray.get_runtime_context().get_worker_id() == self._connection)

    def _require_connection(self) -> None:
        if not self._is_connected():
            raise XlaDataError(
                "Ray was shut down while it was in use. Close the loader, or let the work finish, "
                "before ray.shutdown()."
            )

    def _require_cluster(self) -> None:
        self._require_connection()
        if self.cpus():
            self._had_cpus = time.monotonic()
        elif time.monotonic() - self._had_cpus > NO_CPU_SECONDS:
            raise XlaDataError(
                f"The Ray cluster has had no CPUs for {NO_CPU_SECONDS:.0f} s. Add a node with "
                "`ray start --address=HEAD:6379`, and check `ray status`."
            )


class Call(Generic[Result]):
    def __init__(self, function: RayFunction[Any, Result], reference: Any) -> None:
        self.reference = reference
        self._function = function
        self._future = reference.future()  # Which fetches the result as soon as there is one.

    def wait(self, seconds: float) -> bool:
        if futures.wait([self._future], seconds).done:
            return True
        self._function._require_cluster()
        return False

    def result(self) -> Result:
        """Waits for the result, or raises what the function raised."""
        while not self.wait(_LOOK_SECONDS):
            pass
        try:
            returned, value = pickle.loads(self._future.result())
        except self._function._ray.exceptions.RayError as error:
            raise XlaDataError(
                f"A Ray worker was lost, and its work could not be repeated "
                f"({type(error).__name__}). Check `ray status`, and the nodes' logs for a crash "
                "or a lack of memory."
            ) from error
        if not returned:
            raise value
        return value


def _connect() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError(
            'executor="ray" needs Ray. Install the `ray` extra, with `pip install ".[ray]"` in '
            "your clone of xla_data."
        ) from None
    if not ray.is_initialized():
        if os.environ.get("RAY_ADDRESS") == "local":
            raise UsageError(
                'RAY_ADDRESS=local asks for a new cluster, and executor="ray" starts none. Set it '
                "to a cluster's address, or call ray.init() first."
            )
        try:
            # A bare init() would quietly start a cluster on the host that is short of cores.
            ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise UsageError(
                'executor="ray" found no Ray cluster. Join one with `ray start`, set RAY_ADDRESS, '
                "or call ray.init() first."
            ) from error
    return ray


def for_the_driver(error: BaseException) -> BaseException:
    """Stands for an exception on a node, and unpickles as it."""
    return Failure.standing_for(error, f"a Ray worker on {socket.gethostname()}", _dumps)


def _dumps(value: Any) -> bytes:
    # Ray's own serializer would hand back arrays that are read-only.
    return cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)


_functions: collections.OrderedDict[str, Callable[[Any], Any]] = collections.OrderedDict()
_FUNCTIONS_KEPT = 4


class _Actor:
    def run(self, sent: tuple[str, Any], item: bytes) -> bytes:
        return _run(sent, item)


def _run(sent: tuple[str, Any], item: bytes) -> bytes:
    try:
        return _dumps((True, _load(*sent)(pickle.loads(item))))
    except Exception as error:
        return _dumps((False, for_the_driver(error)))


def _load(name: str, reference: Any) -> Callable[[Any], Any]:
    if name not in _functions:
        import ray

        try:
            _functions[name] = pickle.loads(ray.get(reference))
        except ImportError as error:
            raise UsageError(
                f"A Ray node cannot load the dataset: {error}. Install your code on every node, "
                'or send it with ray.init(runtime_env={"working_dir": "."}).'
            ) from error
        if len(_functions) > _FUNCTIONS_KEPT:
            _functions.popitem(last=False)
    _functions.move_to_end(name)
    return _functions[name]
