"""What a dataset with indices of its own asks of the dataset below it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from xla_data._ops.dataset import Dataset, Lookahead, Upcoming
from xla_data._order.order import HOLE, Indices, Order, OrderRequest


def inner_order(
    source: Dataset,
    seed: int,
    batch_size: int,
    saved: dict[str, Any] | None,
    *,
    whole_shards: bool = False,
) -> Order | None:
    """The source's own shuffle, if it has one, over all its samples and without holes."""
    request = OrderRequest(seed, True, batch_size, saved=saved, whole_shards=whole_shards)
    return source._order(request)


def saved_settings(request: OrderRequest, kind: str) -> dict[str, Any]:
    return request.saved if request.saved and request.saved.get("kind") == kind else {}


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
