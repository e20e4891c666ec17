"""The order of a mixture, which shuffles each pass of each source and leaves the pattern alone.

With remote sources every lane follows a pattern of its own, and draws on its own blocks of each.
Saved loader states rely on these exact values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from xla_data._errors import UsageError
from xla_data._order import blocks, released
from xla_data._order.edges import edges_of
from xla_data._order.epochs import RecentEpochs
from xla_data._order.layout import BlockLayout
from xla_data._order.mix_timeline import Draws, Timeline
from xla_data._order.mixing import Mixture
from xla_data._order.order import HOLE, PLAIN_SHUFFLE, Indices, Order, OrderRequest
from xla_data._order.permutation import derive_seed, permute
from xla_data._order.schedule import Schedule
from xla_data._order.tracks import Tracks


class Source(Protocol):
    def _identity(self) -> dict[str, Any]: ...

    def _content_digest(self) -> str | None: ...

    def _layout(self) -> BlockLayout | None: ...

    def _order(self, request: OrderRequest) -> Order | None: ...


class MixOrder:
    def __init__(
        self, mixture: Mixture, schedule: Schedule, sources: Sequence[Source], request: OrderRequest
    ) -> None:
        self._mixture, self._schedule, self._request = mixture, schedule, request
        saved = request.saved
        # Release 0.1 gave the partial pass to the same samples in every epoch.
        self._rotates = request.indices != "each once" if saved is None else "lanes" in saved
        self._scheduled = len(schedule.stages) > 1
        layouts = [source._layout() if request.shuffle else None for source in sources]
        lanes = _choose_lanes(layouts, request)
        self._timeline = Timeline(mixture, schedule, request, lanes)
        self.lanes = self._timeline.lanes
        stages = schedule.to_json()
        joining = [
            [source._identity(), source._content_digest()]
            for source in sources[len(stages[0]) - 1 :]
        ]
        known = self._check_past(joining)
        self._settings: dict[str, Any] = {"kind": "mix" if saved is None else saved["kind"]}
        if self._rotates:
            self._settings["lanes"] = lanes
        if self._scheduled:
            self._settings |= {"schedule": stages, "joining": joining}

        self._shares = [self._lane_shares(number) for number in range(len(sources))]
        self._orders: list[Tracks | Order | None] = [None] * len(sources)
        self._released_passes: list[RecentEpochs[Indices]] = [RecentEpochs() for _ in sources]
        if request.shuffle:
            followed = [each or PLAIN_SHUFFLE for each in (saved or {}).get("sources", [])[:known]]
            self._settings["sources"] = [
                self._order_source(number, source, layouts[number], *followed[number : number + 1])
                for number, source in enumerate(sources)
            ]
            now = [each or PLAIN_SHUFFLE for each in self._settings["sources"][:known]]
            if now != followed:
                raise UsageError(
                    f"The state shuffled the sources of this mixture as {followed!r:.200}, which "
                    "cannot be continued on this data. Open them as they were opened then."
                )

    @property
    def length(self) -> int:
        return self.lanes.positions

    def settings(self) -> dict[str, Any]:
        return dict(self._settings)

    def sources(self, epoch: int, step: int) -> dict[int | str, dict[str, float]]:
        """What all ranks have drawn from each source before this step."""
        drawn = self._timeline.drawn_by_source(epoch, step)
        return self._schedule.stats(drawn.tolist(), (drawn / self._mixture.sizes).tolist())

    def take(self, epoch: int, positions: Indices) -> Indices:
        indices = np.full(len(positions), HOLE, np.int64)
        for draws in self._timeline.draws(epoch, positions):
            if len(self._shares[draws.source]) < self.lanes.count:
                numbers = draws.numbers * self.lanes.count + draws.lanes
                draws = draws._replace(numbers=numbers, lanes=np.zeros_like(numbers))
            for rows, number, places in self._passes(draws):
                indices[draws.rows[rows]] = self._indices(draws, draws.lanes[rows], number, places)
        return indices

    def _check_past(self, joining: list[Any]) -> int:
        """How many sources the restored state has drawn on."""
        if (saved := self._request.saved) is None:
            return 0
        first = self._schedule.to_json()[0]
        drawn = self._timeline.drawn(*self._request.resumed_at)
        known = self._schedule.require_same_past(saved.get("schedule", [first]), drawn)
        joined = known - (len(first) - 1)
        if saved.get("joining", [])[:joined] != joining[:joined]:
            raise UsageError(
                f"The state belongs to other data: the sources that joined its mixture were "
                f"{saved.get('joining')!r:.200} and are now {joining!r:.200}. Build it as it was."
            )
        return known

    def _lane_shares(self, source: int) -> Indices:
        """How many of a source's samples each lane reads in a pass: in proportion to its draws.

        A small source that is often repeated has one share for all, since lanes with one sample
        and with two would repeat theirs unequally often.
        """
        draws, size = self._timeline.per_epoch[source], self._mixture.sizes[source]
        if size < 8 * len(draws) and (draws.min() * len(draws) >= 3 * size or not draws.any()):
            return np.array([size])
        edges = edges_of(draws if draws.any() else draws + 1).tolist()
        return np.diff([edge * size // edges[-1] for edge in edges])

    def _order_source(
        self,
        number: int,
        source: Source,
        layout: BlockLayout | None,
        saved: dict[str, Any] | None = None,
    ) -> dict[str, Any] | None:
        request = replace(self._request, seed=derive_seed(self._request.seed, number), saved=saved)
        shares = self._shares[number]
        by_lane = len(shares) == self.lanes.count and shares.all()
        if layout is not None and blocks.uses_blocks(request, layout) and by_lane:
            settings = blocks.block_settings(layout, request, len(shares))
            self._orders[number] = Tracks(layout, shares, settings["window"], request.seed)
            return settings
        # With its part of the batch as its batch, a source's released lanes fall on the same ranks.
        weights = self._mixture.pattern.shares
        rows = max(1, round(request.batch_size * weights[number] / sum(weights)))
        inner = OrderRequest(request.seed, True, rows, saved=saved)
        if self._rotates and (layout is None or layout.local):
            inner = replace(inner, indices="repeats")
        self._orders[number] = order = source._order(inner)
        return None if order is None else order.settings()

    def _passes(self, draws: Draws) -> Iterator[tuple[Indices, int, Indices]]:
        """For each pass among the draws: their rows, its number, and their places in it."""
        passes, places = np.divmod(draws.numbers, self._shares[draws.source].clip(1)[draws.lanes])
        order = np.argsort(passes, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(passes[order])) + 1):
            yield rows, int(passes[rows[0]]), places[rows]

    def _indices(self, draws: Draws, lanes: Indices, number: int, places: Indices) -> Indices:
        mixture, source, seed = self._mixture, draws.source, self._request.seed
        size, order = mixture.sizes[source], self._orders[source]
        whole, rest = divmod(mixture.draws[source], size)
        per_epoch = max(whole + (rest > 0), 1)
        serial = draws.epoch * per_epoch + number  # differs for every pass that the source makes
        # With lanes or an order of the source's, a partial pass is simply the start of a whole one.
        is_partial = number == whole and rest > 0 and self.lanes.count == 1
        is_partial &= order is None or not self._rotates
        if isinstance(order, Tracks):
            # A lane keeps its blocks for a whole epoch, so that its host downloads them once.
            later, repeat = divmod(number, per_epoch + 1)
            samples = order.take(draws.epoch + later, lanes, places, repeat)
        elif is_partial:
            places = self._shuffle_partial(source, places, serial)
            if not self._rotates and not self._scheduled:
                return mixture.index(source, number, places)
            samples = self._partial_samples(source, places, draws.epoch)
        else:
            samples = (edges_of(self._shares[source])[lanes] + places) % size
            if order is not None:
                samples = order.take(serial, samples)
            elif self._request.shuffle:
                samples = permute(samples, size, seed, source, serial)
        if self._scheduled or (number >= whole and self._request.indices == "aliases"):
            return mixture.alias(source, number, samples)
        return mixture.index(source, min(number, whole - 1), samples)

    def _shuffle_partial(self, source: int, places: Indices, serial: int) -> Indices:
        """Under new weights the pass goes on beyond its end, with the samples that it left out."""
        mixture, order, seed = self._mixture, self._orders[source], self._request.seed
        if not self._request.shuffle:
            return places
        size = mixture.sizes[source]
        rest = mixture.draws[source] % size
        within, places = places < rest, places.copy()
        places[~within] = rest + permute(places[~within] - rest, size - rest, seed, source, serial)
        if order is None or isinstance(order, Tracks):
            places[within] = permute(places[within], rest, seed, source, serial)
        else:
            build = partial(released.partial_pass, mixture, source, order, serial)
            places[within] = self._released_passes[source].get(serial, build)[places[within]]
        return places

    def _partial_samples(self, source: int, places: Indices, epoch: int) -> Indices:
        size = self._mixture.sizes[source]
        if self._rotates and self._request.shuffle:
            # The epochs' partial passes follow each other through one shuffle of the source.
            start = epoch * self._mixture.draws[source] % size
            return permute((start + places) % size, size, self._request.seed, source)
        return (self._mixture.spread(source, places) + epoch * self._rotates) % size


def _choose_lanes(layouts: Sequence[BlockLayout | None], request: OrderRequest) -> int:
    if request.saved is not None:
        return blocks.saved_count({"lanes": 1, **request.saved}, "lanes", request.batch_size)
    remote = [layout for layout in layouts if layout is not None and not layout.local]
    if not remote:
        return 1
    # The source with the most bytes has the most to lose from sharing its blocks among hosts.
    largest = max(remote, key=lambda layout: int(layout.sizes.sum()))
    return blocks.choose_lanes(request.batch_size, blocks.window_blocks(largest))
