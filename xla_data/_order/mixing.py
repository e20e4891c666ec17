"""Which source a mixture draws on at each index.

The sources are halved again and again. Each split deals its slots to the two halves as evenly as
whole numbers allow, so any index is resolved by arithmetic alone, and so is its inverse.
Saved loader states rely on these exact values.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed, permute, spread_evenly
from xla_data._order.schedule import Schedule

_PHASES = 4096
_PASSES_TOLD_APART = 1 << 16


class _Split:
    """Gives the first half `shares[0]` of every `period` slots."""

    def __init__(self, shares: Sequence[tuple[int, int]], seed: int, lanes: Indices) -> None:
        halves = shares[: len(shares) // 2], shares[len(shares) // 2 :]
        sums = [sum(share for _, share in half) for half in halves]
        self.shares = [each // math.gcd(*sums) for each in sums]
        self.period = sum(self.shares)
        self.boundary = halves[1][0][0]
        self.halves = [
            _tree(half, derive_seed(seed, side), permute(lanes, len(lanes), seed, side))
            for side, half in enumerate(halves)
        ]
        self._by_lane = len(lanes) > 1
        if self._by_lane:
            # The sum over l of floor(x + l / L) is floor(L x), so the lanes' roundings cancel.
            self._phases = lanes * self.period // len(lanes)
        else:
            self._phases = (
                permute(np.arange(_PHASES), max(self.period, _PHASES), seed) % self.period
            )

    def before(self, slots: Indices, lanes: Indices, side: int) -> Indices:
        """How many of the slots before each of these go to `side`."""
        turn, slot = np.divmod(slots, self.period)
        share, phase = self.shares[side], self._phase(lanes if self._by_lane else turn, side)
        return turn * share + (slot * share + phase) // self.period

    def slot_of(self, draws: Indices, side: int) -> Indices:
        share = self.shares[side]
        turn, draw = np.divmod(draws, share)
        within = ((draw + 1) * self.period - self._phase(turn, side) - 1) // share
        return turn * self.period + within

    def _phase(self, which: Indices, side: int) -> Indices:
        phase = self._phases[which & _PHASES - 1]
        return self.period - 1 - phase if side else phase


def _tree(shares: Sequence[tuple[int, int]], seed: int, lanes: Indices) -> "_Split | int":
    return shares[0][0] if len(shares) == 1 else _Split(shares, seed, lanes)


class Pattern:
    """Deals the endless slots of each lane to sources. A source's slots are its draws, from 0."""

    def __init__(self, shares: Sequence[int], seed: int, lanes: int = 1) -> None:
        self.shares = list(shares)
        used = [(source, share) for source, share in enumerate(shares) if share]
        self._root = _tree(used, seed, spread_evenly(lanes))

    def split(self, slots: Indices, lanes: Indices) -> list[tuple[int, Indices, Indices]]:
        """For each source that these slots use: its number, their rows, and their draws."""
        found, pending = [], [(self._root, np.arange(len(slots)), slots)]
        while pending:
            node, rows, slots = pending.pop()
            if not len(rows):
                continue
            if isinstance(node, int):
                found.append((node, rows, slots))
                continue
            before = node.before(slots, lanes[rows], 0)
            first = node.before(slots + 1, lanes[rows], 0) > before
            pending.append((node.halves[1], rows[~first], (slots - before)[~first]))
            pending.append((node.halves[0], rows[first], before[first]))
        return found

    def counts(self, slots: Indices) -> Indices:
        """The draws, of shape (sources, lanes), in the first `slots[l]` slots of each lane l."""
        counts = np.zeros((len(self.shares), len(slots)), np.int64)
        for source in np.flatnonzero(self.shares):
            counts[source] = slots
            for node, side in self._path(int(source)):
                counts[source] = node.before(counts[source], np.arange(len(slots)), side)
        return counts

    def slot_of(self, source: int, draws: Indices) -> Indices:
        """The inverse of `split`, for a pattern of one lane."""
        for node, side in reversed(self._path(source)):
            draws = node.slot_of(draws, side)
        return draws

    def _path(self, source: int) -> list[tuple[_Split, int]]:
        path, node = [], self._root
        while not isinstance(node, int):
            side = int(source >= node.boundary)
            path.append((node, side))
            node = node.halves[side]
        return path


class _Stage(NamedTuple):
    pattern: Pattern
    starts: Indices
    """Its first slot in each lane."""
    earlier: Indices
    """The draws before it, of shape (sources, lanes)."""


class Interleaving:
    """A `Pattern` that follows a schedule. Each source's draws count on from stage to stage.

    Every step takes equally many slots of each lane, unless `slots_before` says otherwise.
    """

    def __init__(
        self,
        schedule: Schedule,
        seed: int,
        batch_size: int,
        lanes: int,
        slots_before: Callable[[int], Indices] | None = None,
    ) -> None:
        slots_before = slots_before or partial(slots_in_lanes, batch_size=batch_size, lanes=lanes)
        (_, shares), *changes = schedule.stages
        none = np.zeros((len(shares), lanes), np.int64)
        self._stages = [stage := _Stage(Pattern(shares, seed, lanes), none[0], none)]
        for start, shares in changes:
            starts = slots_before(start)
            earlier = stage.earlier + stage.pattern.counts(starts - stage.starts)
            self._stages.append(stage := _Stage(Pattern(shares, seed, lanes), starts, earlier))
        self._starts = np.stack([stage.starts for stage in self._stages])  # (stages, lanes)

    def split(self, slots: Indices, lanes: Indices) -> list[tuple[int, Indices, Indices]]:
        """As `Pattern.split`. A source comes once for each stage that the slots reach."""
        numbers, found = self._stage_of(slots, lanes), []
        for number in np.unique(numbers):
            pattern, starts, earlier = self._stages[number]
            inside = np.flatnonzero(numbers == number)
            own = lanes[inside]
            for source, rows, draws in pattern.split(slots[inside] - starts[own], own):
                found.append((source, inside[rows], draws + earlier[source, own[rows]]))
        return found

    def counts(self, slots: Indices) -> Indices:
        """As `Pattern.counts`."""
        numbers = self._stage_of(slots, np.arange(len(slots)))
        counts = self._stages[0].earlier
        for number in np.unique(numbers):
            pattern, starts, earlier = self._stages[number]
            counts = np.where(numbers == number, earlier + pattern.counts(slots - starts), counts)
        return counts

    def _stage_of(self, slots: Indices, lanes: Indices) -> Indices:
        return np.count_nonzero(self._starts[1:, lanes] <= slots, axis=0)


def slots_in_lanes(drawn: int, batch_size: int, lanes: int) -> Indices:
    """How many of the first `drawn` samples each lane gives."""
    step, column = divmod(drawn, batch_size)
    width = batch_size // lanes
    return step * width + np.clip(column - width * np.arange(lanes), 0, width)


class Mixture:
    """Runs until every source has been read in full. One that runs out before that starts again.

    A source's draws go through it in whole passes, and then in a partial pass that is spread evenly
    over it, so that the start of a sorted source is not favoured.

    An index from `length` on is an alias: it names any sample in any pass, so that an order can
    give the partial pass to other samples in each epoch.
    """

    def __init__(self, sizes: Sequence[int], shares: Sequence[int], seed: int) -> None:
        self.sizes, self.seed, self.pattern = list(sizes), seed, Pattern(shares, seed)
        self.length = 1 + max(
            int(self.pattern.slot_of(source, np.array([size - 1]))[0])
            for source, size in enumerate(sizes)
            if shares[source]
        )
        self.draws: list[int] = self.pattern.counts(np.array([self.length]))[:, 0].tolist()

    def resolve(self, indices: Indices) -> list[tuple[int, Indices, Indices, Indices]]:
        """For each source that these indices use: its number, their rows, samples and passes."""
        rest, passes = np.divmod(indices - self.length, _PASSES_TOLD_APART)
        samples, sources = np.divmod(rest, len(self.sizes))
        plain = np.flatnonzero(indices < self.length)
        for source, rows, draws in self.pattern.split(indices[plain], np.zeros_like(plain)):
            number, places = np.divmod(draws, self.sizes[source])
            if (last := number == self.draws[source] // self.sizes[source]).any():
                places[last] = self.spread(source, places[last])
            sources[plain[rows]], samples[plain[rows]], passes[plain[rows]] = source, places, number
        used = np.flatnonzero(np.bincount(sources)).tolist()
        found = [(source, np.flatnonzero(sources == source)) for source in used]
        return [(source, rows, samples[rows], passes[rows]) for source, rows in found]

    def index(self, source: int, number: int, samples: Indices) -> Indices:
        """The indices of samples in a whole pass, or of places in the partial one."""
        return self.pattern.slot_of(source, number * self.sizes[source] + samples)

    def alias(self, source: int, number: int, samples: Indices) -> Indices:
        named = samples * len(self.sizes) + source
        return self.length + named * _PASSES_TOLD_APART + number % _PASSES_TOLD_APART

    def spread(self, source: int, places: Indices) -> Indices:
        """The samples of the partial pass, rising. Places beyond it give the others, rising."""
        size = self.sizes[source]
        rest = self.draws[source] % size

        def member(number: Indices) -> Indices:
            # Floats, since the product can pass int64. The stride is above 1, so no two coincide.
            return (number * (size / rest)).astype(np.int64)

        samples = member(places)
        if (beyond := places >= rest).any():
            others = places[beyond] - rest
            below = np.zeros_like(others)  # members of the partial pass, found by bisection
            for bit in reversed(range(rest.bit_length())):
                last = below + (1 << bit) - 1
                below[(last < rest) & (member(last) - last <= others)] += 1 << bit
            samples[beyond] = others + below
        return samples
