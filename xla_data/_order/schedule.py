"""The weights of a mixture, which may change as samples are drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

from xla_data._errors import UsageError, nearest_name

# Keeps the products of two shares within int64.
_FINEST_SHARE = 2**30


class Stage(NamedTuple):
    start: int
    """Samples that all ranks together have drawn before it."""
    shares: tuple[int, ...]
    """Whole numbers in the proportion of the weights, one for each source."""


@dataclass(frozen=True)
class Schedule:
    """Sources are numbered in the order in which they first get a weight.

    Two schedules with the same past therefore number it alike.
    """

    names: tuple[int | str, ...]
    """Each source's key in the user's dict of datasets, or its place in their list."""
    stages: tuple[Stage, ...]
    """The first starts at 0, and each differs from the one before."""
    unused: tuple[int | str, ...]
    """The sources that never get a weight, which have no number."""

    @staticmethod
    def parse(weights: Any, names: Sequence[int | str]) -> "Schedule":
        """From a list of weights, a dict of them by name, or a dict of either by samples drawn."""
        if not isinstance(weights, Mapping) or all(isinstance(key, str) for key in weights):
            weights = {0: weights}
        given = {_start(key): _by_name(value, names) for key, value in weights.items()}
        if 0 not in given:
            raise UsageError(
                f"The schedule starts at {min(given)} samples. Add the weights to begin with, "
                "under the key 0."
            )
        for name in names:
            if not any(name in stage for stage in given.values()):
                raise UsageError(f"datasets[{name!r}] has no weight. Give it one, which may be 0.")
        timeline = sorted(given.items())
        used = tuple({name: 0 for _, stage in timeline for name in names if stage.get(name)})
        stages: list[Stage] = []
        for start, stage in timeline:
            shares = _whole_shares([stage.get(name, 0) for name in used])
            if not stages or stages[-1].shares != shares:
                stages.append(Stage(start, shares))
        return Schedule(used, tuple(stages), tuple(name for name in names if name not in used))

    def stats(
        self, samples: Sequence[int], passes: Sequence[float]
    ) -> dict[int | str, dict[str, float]]:
        """By name, from a figure for each numbered source."""
        figures = [*zip(self.names, samples, passes, strict=True)]
        figures += [(name, 0, 0.0) for name in self.unused]
        return {name: {"samples": count, "passes": turns} for name, count, turns in figures}

    def to_json(self) -> list[list[int]]:
        """Each stage as its start and then its shares, less those of sources that join later."""
        rows, joined = [], 0
        for start, shares in self.stages:
            joined = max(joined, *(number + 1 for number, share in enumerate(shares) if share))
            rows.append([start, *shares[:joined]])
        return rows

    def require_same_past(self, saved: Sequence[Sequence[int]], drawn: int) -> int:
        """Checks a saved `to_json()` up to `drawn` samples, and counts the sources so far."""
        then, now = (
            [list(row) for row in rows if row[0] < max(drawn, 1)]
            for rows in (saved, self.to_json())
        )
        if then != now:
            was, has = ({row[0]: row[1:] for row in rows} for rows in (then, now))
            raise UsageError(
                f"The state has drawn {drawn} samples of this mixture under the weights {was}, "
                f"but the schedule gives them {has}. Keep the past as it was, and let new weights "
                f"start at {drawn} or later."
            )
        return len(now[-1]) - 1


def _start(key: Any) -> int:
    if not isinstance(key, Real) or not 0 <= float(key) < 2**62 or float(key) % 1:
        raise UsageError(
            f"The keys of a schedule count the samples drawn, as in {{0: [7, 3], 1000: [4, 6]}}, "
            f"and {key!r:.40} is no such count."
        )
    return round(float(key))


def _by_name(weights: Any, names: Sequence[int | str]) -> dict[int | str, float]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if isinstance(values, Mapping):
        for name in values.keys() - set(names):
            hint = nearest_name(str(name), [each for each in names if isinstance(each, str)])
            raise UsageError(
                f"mix() has a weight for {name!r}, but its datasets are {list(names)}. To name "
                f"them, pass them as a dict. {hint}".rstrip()
            )
    elif isinstance(values, Sequence) and len(values) == len(names):
        values = dict(zip(names, values, strict=True))
    else:
        raise UsageError(f"mix() needs a weight for each of {len(names)} datasets: {weights}.")
    valid = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in values.values())
    if not valid or not any(values.values()):
        raise UsageError(f"weights must be finite, not negative and not all 0: {weights}.")
    return {name: float(weight) for name, weight in values.items()}


def _whole_shares(weights: Sequence[float]) -> tuple[int, ...]:
    """Integers in the proportion of the weights: 0.7 and 0.3 give 7 and 3."""
    parts = [weight / math.fsum(weights) for weight in weights]
    exact = [Fraction(part).limit_denominator(10**6) for part in parts]
    period = math.lcm(*(share.denominator for share in exact))
    if period > _FINEST_SHARE or exact.count(Fraction()) > weights.count(0) or sum(exact) != 1:
        return tuple(max(1, round(part * _FINEST_SHARE)) if part else 0 for part in parts)
    return tuple(int(share * period) for share in exact)
