"""Fetching ahead of an iterator, and passing that through datasets with indices of their own."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Protocol

from xla_data._order.order import HOLE, Indices

Upcoming = Callable[[int], Indices | None]
"""This rank's indices in the n-th batch of an iterator, running on into later epochs."""


class Lookahead(Protocol):
    """Fetches what the coming batches need, and lets go of what the past ones did.

    One that has a `lead` asks that no more than that many batches be read ahead.
    """

    def reached(self, batch: int, stop: int) -> None:
        """Every batch before `batch` has been read, and the epoch ends before batch `stop`.

        Returns at once. Nothing is fetched before the first call, nor for a later epoch.
        """

    def close(self) -> None: ...


def translated(upcoming: Upcoming, to_source: Callable[[Indices], Indices]) -> Upcoming:
    def source_indices(batch: int) -> Indices | None:
        indices = upcoming(batch)
        return None if indices is None else to_source(indices[indices != HOLE])

    return source_indices


def joined(
    starting: Iterable[Lookahead | None], at_close: Callable[[], None] | None = None
) -> Lookahead | None:
    """Several lookaheads as one. If one fails to start, those before it are closed."""
    members = []
    with ExitStack() as stack:
        if at_close is not None:
            stack.callback(at_close)
        for member in starting:
            if member is not None:
                members.append(member)
                stack.callback(member.close)
        return _Joined(members, stack.pop_all()) if members or at_close else None


class _Joined:
    def __init__(self, members: list[Lookahead], closing: ExitStack) -> None:
        self._members, self._closing = members, closing
        leads = [getattr(member, "lead", None) for member in members]
        self.lead = min((lead for lead in leads if lead is not None), default=None)

    def reached(self, batch: int, stop: int) -> None:
        for member in self._members:
            member.reached(batch, stop)

    def close(self) -> None:
        self._closing.close()
