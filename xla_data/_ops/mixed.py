"""`mix`: several datasets interleaved in given proportions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xla_data._arguments import whole_number
from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import as_dataset
from xla_data._ops.merge import UnlikeError, merged, scattered
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.base import Stream
from xla_data._ops.streams.endless import as_endless
from xla_data._ops.streams.mixed import MixedStream
from xla_data._order.edges import edges_of
from xla_data._order.layout import BlockLayout, concatenate
from xla_data._order.mix_order import MixOrder
from xla_data._order.mixing import Mixture
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.schedule import Schedule

Weights = Sequence[float] | Mapping[str, float]


def mix(
    datasets: Sequence[Any] | Mapping[str, Any],
    weights: Weights | Mapping[int, Weights],
    *,
    seed: int = 0,
) -> Any:
    """Interleaves datasets so that every run of samples holds them in proportion to `weights`.

    An epoch ends once each source has been read in full; one that runs out before then starts
    again. `seed` sets the pattern. `shuffle=True` in `xla_data.DataLoader` shuffles within each
    source, and keeps the proportions of every batch. If any source is a stream, so is the mixture.

    Args:
        datasets: A list, or a dict that names them for `weights` and `loader.stats()`.
        weights: One for each dataset, or a schedule such as `{0: [7, 3], 1000: [4, 6]}`, whose
            keys count the samples that all ranks have drawn in all epochs.
    """
    named: dict[Any, Any] = dict(enumerate(datasets)) if isinstance(datasets, list | tuple) else {}
    if isinstance(datasets, Mapping) and all(isinstance(name, str) for name in datasets):
        named = dict(datasets)
    if not named:
        raise UsageError(
            f"mix() needs a list of datasets, or a dict by name, not {datasets!r:.80}."
        )
    schedule, seed = Schedule.parse(weights, list(named)), whole_number("seed", seed)
    given = [named[name] for name in schedule.names]
    if any(isinstance(each, Stream) for each in named.values()):
        streams = [s if isinstance(s, Stream) else as_dataset(s).stream() for s in given]
        return MixedStream([as_endless(stream, "mix") for stream in streams], schedule, seed)
    sources = list(map(as_dataset, given))
    for name, source in zip(schedule.names, sources, strict=True):
        if not len(source):
            raise UsageError(f"datasets[{name!r}] is empty. Leave it out, or give it weight 0.")
        source._require_any_order(f"datasets[{name!r}]", "mix")
    return MixedDataset(sources, schedule, seed)


class MixedDataset(Dataset):
    """Its length and identity come from the first weights alone, so that later ones may change."""

    def __init__(self, sources: list[Dataset], schedule: Schedule, seed: int) -> None:
        self._sources, self._schedule = sources, schedule
        self._mixture = Mixture(list(map(len, sources)), schedule.stages[0].shares, seed)
        self._first_shares = schedule.to_json()[0][1:]
        self._first_sources = sources[: len(self._first_shares)]

    def __len__(self) -> int:
        return self._mixture.length

    def __repr__(self) -> str:
        stages = {start: list(shares) for start, shares in self._schedule.stages}
        return f"mix({self._sources}, {stages if self._is_scheduled else stages[0]})"

    def _parents(self) -> Sequence[BaseDataset]:
        return self._sources

    def _parent_indices(self, parent: int, indices: Indices) -> Indices:
        found = [samples for number, _, samples, _ in self._resolve(indices) if number == parent]
        return found[0] if found else indices[:0]

    @property
    def _is_scheduled(self) -> bool:
        return len(self._schedule.stages) > 1

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        reads = self._reads(indices, rng_key)
        parts = [(rows, source._samples(wanted, key)) for rows, source, wanted, key in reads]
        return scattered(parts, len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        reads = self._reads(indices, rng_key)
        parts = [(rows, source._batch(wanted, key)) for rows, source, wanted, key in reads]
        try:
            return merged(parts, len(indices))
        except UnlikeError:
            return collate(self._samples(indices, rng_key))

    def _reads(
        self, indices: Indices, rng_key: RngKey
    ) -> Iterator[tuple[Indices, Dataset, Indices, RngKey]]:
        for number, rows, samples, passes in self._resolve(indices):
            source = self._sources[number]
            if not (source._is_random or source._runs_python):
                yield rows, source, samples, rng_key
                continue
            # A sample that comes round again within an epoch is transformed anew.
            for turn in np.unique(passes).tolist():
                chosen = passes == turn
                yield rows[chosen], source, samples[chosen], rng_key.derive(number, turn)

    def _resolve(self, indices: Indices) -> list[tuple[int, Indices, Indices, Indices]]:
        if self._is_scheduled and (plain := indices < len(self)).any():
            indices = indices.copy()
            indices[plain] = self._in_order.take(0, indices[plain])
        return self._mixture.resolve(indices)

    def _in_epoch(self, indices: Indices, epoch: int) -> Indices:
        return self._in_order.take(epoch, indices)

    @functools.cached_property
    def _in_order(self) -> MixOrder:
        request = OrderRequest(0, False, 1, indices="aliases")
        return MixOrder(self._mixture, self._schedule, self._sources, request)

    def _origin(self, index: int) -> str | None:
        ((number, _, (sample,), _),) = self._resolve(np.array([index]))
        name = self._schedule.names[number]
        return f"{name_sample(self._sources[number], int(sample))} of datasets[{name!r}]"

    def _identity(self) -> dict[str, Any]:
        sources = [source._identity() for source in self._first_sources]
        shares, seed = self._first_shares, self._mixture.seed
        return {"kind": "mix", "shares": shares, "seed": seed, "sources": sources}

    def _content_digest(self) -> str | None:
        return fingerprint([source._content_digest() for source in self._first_sources])

    def _fingerprint(self) -> str:
        sources = [source._fingerprint() for source in self._sources]
        weights = self._schedule.to_json() if self._is_scheduled else self._first_shares
        return fingerprint("mix", weights, self._mixture.seed, sources)

    def _layout(self) -> BlockLayout | None:
        """For operations on top of a remote mixture. It takes a table of all its samples."""
        layout = concatenate([each._layout() for each in self._sources], self._mixture.sizes)
        if layout is None or layout.local:
            return None
        joint, firsts = np.empty(len(self), np.int64), edges_of(np.array(self._mixture.sizes))
        for number, rows, samples, _ in self._resolve(np.arange(len(self))):
            joint[rows] = firsts[number] + samples
        return layout.select(joint)

    def _order(self, request: OrderRequest) -> Order | None:
        if self._is_scheduled and request.indices != "aliases":
            self._require_any_order("The dataset", "CachedDataset")
        if request.indices == "each once" and (order := super()._order(request)):
            return order
        return MixOrder(self._mixture, self._schedule, self._sources, request)
