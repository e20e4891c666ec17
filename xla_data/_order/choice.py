"""Chooses the order of a dataset from its layout and the loader's arguments."""

from collections.abc import Callable

from xla_data._order import released
from xla_data._order.blocks import BlockOrder, uses_blocks
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Indices, Order, OrderRequest


def choose_order(
    request: OrderRequest, layout: BlockLayout | None, shard_counts: Callable[[], Indices]
) -> Order | None:
    """The order that a restored state followed, or else the block order for remote data.

    None stands for the plain order: as stored, or shuffled as a whole. `shard_counts` gives the
    samples in each file, for the states of release 0.1.
    """
    if request.shuffle and request.saved and request.saved.get("kind") == released.LANES:
        return released.lanes(shard_counts(), request)
    if layout is not None and uses_blocks(request, layout):
        return BlockOrder(layout, request)
    return None
