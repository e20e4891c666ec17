"""Fetches the blocks that a rank's lanes will need, where a stream's datasets are remote."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from statistics import fmean

import numpy as np

from xla_data._ops.streams.chunks import Lane
from xla_data._ops.streams.endless import EndlessStream, Leaf
from xla_data._ops.streams.readers import Position
from xla_data._order.order import Indices
from xla_data._order.stream_lanes import LaneRequest

# To a dataset's lookahead, a batch is this many samples of every lane.
_ROUND = 128
_FIRST_ROUNDS_AHEAD, _MOST_ROUNDS_AHEAD = 2, 32


class StreamLookahead:
    def __init__(
        self, stream: EndlessStream, request: LaneRequest, positions: Mapping[int, Position]
    ) -> None:
        self._stream, self._request = stream, request
        self._closing = ExitStack()
        self._remote = []
        for number, leaves in enumerate(self._by_dataset(positions)):
            rounds = _Rounds(leaves)
            if (lookahead := leaves[0].stream._dataset._lookahead(rounds.upcoming)) is not None:
                self._closing.enter_context(closing(lookahead))
                self._remote.append((number, rounds, lookahead))

    def reached(self, positions: Callable[[], Mapping[int, Position]]) -> None:
        leaves = self._by_dataset(positions()) if self._remote else []
        for number, rounds, lookahead in self._remote:
            now = rounds.done(leaves[number])
            # Lanes drift apart as they go, and the first batch should wait for little else.
            ahead = min(_FIRST_ROUNDS_AHEAD + now, _MOST_ROUNDS_AHEAD, rounds.in_epoch)
            lookahead.reached(now, now + ahead)

    def close(self) -> None:
        self._closing.close()

    def _by_dataset(self, positions: Mapping[int, Position]) -> list[tuple[Leaf, ...]]:
        stream, request = self._stream, self._request
        by_lane = [stream._leaves(Lane(lane, request), at) for lane, at in positions.items()]
        return list(zip(*by_lane, strict=True))


class _Rounds:
    """One dataset's samples, as if all lanes went on from these places at the same pace."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._shares = leaves[0].stream._shares_for(leaves[0].lane.request)
        self.in_epoch = -(-self._shares.longest // _ROUND)
        self._firsts = {leaf.lane.number: self._round_of(leaf) for leaf in leaves}

    def upcoming(self, number: int) -> Indices:
        parts = []
        for lane, first in self._firsts.items():
            epoch, turn = divmod(first + number, self.in_epoch)
            stop = min((turn + 1) * _ROUND, self._shares.length(epoch, lane))
            parts.append(self._shares.take(epoch, lane, np.arange(turn * _ROUND, stop)))
        return np.concatenate(parts)

    def done(self, leaves: Sequence[Leaf]) -> int:
        return int(fmean(self._round_of(leaf) - self._firsts[leaf.lane.number] for leaf in leaves))

    def _round_of(self, leaf: Leaf) -> int:
        return leaf.epoch * self.in_epoch + leaf.offset // _ROUND
