"""`mix`: several datasets interleaved in fixed proportions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from xla_data._arguments import whole_number
from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset, Lookahead, RngKey, Upcoming
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import adopt
from xla_data._ops.nesting import inner_order, joined, saved_settings, translated
from xla_data._ops.uncollate import is_batch_of
from xla_data._order.mixing import MixOrder, Mixture, whole_shares
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.permutation import derive_seed
from xla_data._timing import stage


def mix(datasets: Sequence[Any], weights: Sequence[float], *, seed: int = 0) -> Dataset:
    """Interleaves datasets so that every run of samples holds them in proportion to `weights`.

    The mixture ends once each source has been read in full; one that runs out before then starts
    again. `seed` sets the pattern. `shuffle=True` in `xla_data.DataLoader` shuffles within each
    source, and keeps the proportions of every batch.
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise UsageError(f"mix() needs a list of datasets, not {datasets!r:.80}.")
    values = weights.tolist() if isinstance(weights, np.ndarray | torch.Tensor) else weights
    if not isinstance(values, Sequence) or len(values) != len(datasets):
        raise UsageError(f"mix() needs a weight for each of {len(datasets)} datasets: {weights}.")
    if not all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in values) or not any(values):
        raise UsageError(f"weights must be finite, not negative and not all 0: {weights}.")
    seed = whole_number("seed", seed)
    sources = {number: adopt(each) for number, each in enumerate(datasets) if values[number]}
    for number, source in sources.items():
        if not len(source):
            raise UsageError(f"datasets[{number}] is empty. Leave it out, or give it weight 0.")
        if source._shapes_vary:
            raise UsageError(
                f"datasets[{number}] is bucketed, and a batch of the mixture would hold several "
                "lengths. Apply bucket() after mix()."
            )
    return MixedDataset(sources, whole_shares([float(values[n]) for n in sources]), seed)


class MixedDataset(Dataset):
    def __init__(self, sources: dict[int, Dataset], shares: list[int], seed: int) -> None:
        self._numbers, self._sources, self._seed = list(sources), list(sources.values()), seed
        self._mixture = Mixture([len(source) for source in self._sources], shares, seed)
        self._is_random = any(source._is_random for source in self._sources)

    @property
    def _runs_python(self) -> bool:
        return any(source._runs_python for source in self._sources)

    def __len__(self) -> int:
        return self._mixture.length

    def __repr__(self) -> str:
        return f"mix({self._sources}, {self._mixture.shares})"

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        reads = self._reads(indices, rng_key)
        parts = [(rows, source._samples(wanted, key)) for rows, source, wanted, key in reads]
        return _scattered(parts, len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        reads = self._reads(indices, rng_key)
        parts = [(rows, source._batch(wanted, key)) for rows, source, wanted, key in reads]
        parts.sort(key=lambda part: part[0][0])
        try:
            with stage("collate"):
                return _merged(parts, len(indices))
        except _UnlikeError:
            return collate(self._samples(indices, rng_key))

    def _reads(
        self, indices: Indices, rng_key: RngKey
    ) -> Iterator[tuple[Indices, Dataset, Indices, RngKey]]:
        for number, rows, draws in self._mixture.split(indices):
            source, wanted = self._sources[number], self._mixture.samples(number, draws)
            if not source._is_random:
                yield rows, source, wanted, rng_key
                continue
            # A sample that comes round again within an epoch is transformed anew.
            passes = draws // self._mixture.sizes[number]
            for turn in np.unique(passes).tolist():
                key = RngKey(derive_seed(rng_key.seed, number, turn), rng_key.epoch)
                yield rows[passes == turn], source, wanted[passes == turn], key

    def _origin(self, index: int) -> str | None:
        ((number, _, draws),) = self._mixture.split(np.array([index]))
        sample = int(self._mixture.samples(number, draws)[0])
        return f"{name_sample(self._sources[number], sample)} of datasets[{self._numbers[number]}]"

    def _identity(self) -> dict[str, Any]:
        sources = [source._identity() for source in self._sources]
        shares = self._mixture.shares
        return {"kind": "mix", "shares": shares, "seed": self._seed, "sources": sources}

    def _fingerprint(self) -> str:
        sources = [source._fingerprint() for source in self._sources]
        return fingerprint("mix", self._mixture.shares, self._seed, sources)

    def _order(self, request: OrderRequest) -> Order | None:
        if not request.shuffle:
            return None
        shares, orders = self._mixture.shares, []
        saved = dict(enumerate(saved_settings(request, "mix").get("sources", ())))
        for number, source in enumerate(self._sources):
            # With its part of the batch as its batch, a source's lanes fall on the same ranks.
            rows = max(1, round(request.batch_size * shares[number] / sum(shares)))
            seed = derive_seed(request.seed, number)
            orders.append(inner_order(source, seed, rows, saved.get(number)))
        return MixOrder(self._mixture, orders, request.seed)

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return joined(
            source._lookahead(translated(upcoming, partial(self._samples_of, number)))
            for number, source in enumerate(self._sources)
        )

    def _samples_of(self, source: int, indices: Indices) -> Indices:
        for number, _, draws in self._mixture.split(indices):
            if number == source:
                return self._mixture.samples(number, draws)
        return indices[:0]


class _UnlikeError(Exception):
    """The sources' batches do not show how they fit together, so their samples must."""


def _merged(parts: list[tuple[Indices, Any]], count: int) -> Any:
    """One batch from the sources' own, which spares making an object for each sample."""
    values = [value for _, value in parts]
    first = values[0]
    if len(parts) == 1:
        return first
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {
            key: _merged([(rows, v.get(key, [None] * len(rows))) for rows, v in parts], count)
            for key in keys
        }
    as_rows = all(_has_rows(value, len(rows)) for rows, value in parts)
    if as_rows and all(
        isinstance(value, torch.Tensor)
        and (value.shape[1:], value.dtype) == (first.shape[1:], first.dtype)
        for value in values
    ):
        order = np.argsort(np.concatenate([rows for rows, _ in parts]))
        return torch.cat(values).index_select(0, torch.from_numpy(order))
    # A list holds either rows that do not stack, or the fields of tuples.
    as_fields = all(
        isinstance(value, list | tuple)
        and len(value) == len(first)
        and all(is_batch_of(field, len(rows)) for field in value)
        for rows, value in parts
    )
    if as_rows == as_fields:
        raise _UnlikeError
    if as_rows:
        return _scattered(parts, count)
    fields = [_merged([(rows, v[at]) for rows, v in parts], count) for at in range(len(first))]
    return getattr(first, "_make", list)(fields)


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.shape[:1] == (count,)
    return isinstance(value, list) and len(value) == count


def _scattered(parts: list[tuple[Indices, Any]], count: int) -> list[Any]:
    merged: list[Any] = [None] * count
    for rows, values in parts:
        for row, value in zip(rows.tolist(), values, strict=True):
            merged[row] = value
    return merged
