"""Chooses the order of a dataset from its layout and the loader's arguments."""

from xla_data._order.lanes import LaneOrder, choose_lanes
from xla_data._order.layout import BlockLayout
from xla_data._order.order import Order, OrderRequest


def choose_order(layout: BlockLayout | None, request: OrderRequest) -> Order | None:
    """The block order, or None for the plain one: as stored, or shuffled as a whole."""
    if layout is None or layout.stored is not None or not request.shuffle or not len(layout):
        return None
    return LaneOrder(layout.counts, request, *choose_lanes(request.batch_size, 1024))
