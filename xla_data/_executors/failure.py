"""Carries an exception out of a worker process, with its type, its contents and its traceback.

Plain pickling fails for a class that is local or whose constructor takes other arguments than
it stores, and it drops the traceback.
"""

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from xla_data._errors import XlaDataError


class WorkerTraceback(Exception):
    """Stands as the cause of a worker's exception, so that Python prints where it came from."""


class _ClassName(NamedTuple):
    module: str
    name: str
    address: int
    """Tells local classes of one name apart, since a fork keeps addresses."""
    pickled: bytes | None


class Failure:
    """Unpickles as the exception that it was made from.

    A `worker` that shares no memory with the receiver needs `dumps` to pickle classes by value.
    """

    def __init__(
        self, error: BaseException, worker: str, dumps: Callable[[Any], bytes] = pickle.dumps
    ) -> None:
        def pickled(value: Any) -> bytes | None:
            try:
                return dumps(value)
            except Exception:
                return None

        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        lines = "".join(traceback.format_exception(error)).rstrip()
        self._parts = (
            [_ClassName(k.__module__, k.__qualname__, id(k), pickled(k)) for k in kinds],
            pickled(error),
            pickled(error.args),
            {name: pickled(value) for name, value in vars(error).items()},
            _message(error),
            f"in {worker} (pid {os.getpid()}):\n{lines}",
        )

    @staticmethod
    def standing_for(
        error: BaseException, worker: str, dumps: Callable[[Any], bytes] = pickle.dumps
    ) -> BaseException:
        return cast(BaseException, Failure(error, worker, dumps))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    classes: list[_ClassName],
    whole: bytes | None,
    args: bytes | None,
    attributes: dict[str, bytes | None],
    message: str,
    origin: str,
) -> BaseException:
    error = _loads(whole)
    if not isinstance(error, BaseException) or _message(error) != message:
        error = _assemble(classes, _loads(args) or (message,))
        vars(error).update({name: _loads(value) for name, value in attributes.items()})
    error.__cause__ = WorkerTraceback(origin)
    return error


def _assemble(classes: list[_ClassName], args: tuple[Any, ...]) -> BaseException:
    """An instance of the nearest class that this process has, made without its constructor."""
    for wanted in classes:
        namesakes = [
            kind
            for kind in _descendants(BaseException)
            if (kind.__module__, kind.__qualname__) == (wanted.module, wanted.name)
        ]
        forked = [kind for kind in namesakes if id(kind) == wanted.address]
        # A mere namesake comes last: loading a class by value leaves an unused one behind.
        for kind in forked or filter(None, [_loads(wanted.pickled), *namesakes]):
            with contextlib.suppress(Exception):
                error = kind.__new__(kind)
                error.args = args
                return error
    return XlaDataError(*args)


def _descendants(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in type.__subclasses__(kind):
        yield from _descendants(child)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _loads(data: bytes | None) -> Any:
    try:
        return None if data is None else pickle.loads(data)
    except Exception:
        return None
