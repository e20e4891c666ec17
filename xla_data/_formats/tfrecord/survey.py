"""Tallies the features that records hold, and infers specs that read all of those records."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from xla_data._formats.tfrecord.features import Bytes, Feature, Float, Int64, Sequence
from xla_data._native import _core

_UNSET = 0
_KINDS: dict[int, tuple[str, type[Feature], Any]] = {
    Bytes._kind: ("bytes", Bytes, b""),
    Float._kind: ("float", Float, 0.0),
    Int64._kind: ("int64", Int64, 0),
}


@dataclass
class _Tally:
    """Over the features, or the steps of feature lists, that share a name and a kind."""

    entries: int = 0
    values: int = 0
    fewest: int = 0
    most: int = 0


class Survey:
    def __init__(self) -> None:
        self.records = 0
        self._tallies: dict[tuple[str, bool], dict[int, _Tally]] = defaultdict(dict)

    def add(self, selection: _core.Selection) -> None:
        """Counts these records; on `_core.RecordError`, none of them."""
        for name, is_list, kind, entries, values, fewest, most in _core.survey(selection):
            tally = self._tallies[name, is_list].setdefault(kind, _Tally(fewest=fewest))
            tally.entries += entries
            tally.values += values
            tally.fewest = min(tally.fewest, fewest)
            tally.most = max(tally.most, most)
        self.records += len(selection)

    def summary(self) -> list[dict[str, Any]]:
        """A row for each name and kind. For a feature list, `present` and `no_kind` count steps."""
        rows = []
        for (name, is_list), kinds in sorted(self._tallies.items()):
            for kind in sorted(kinds.keys() - {_UNSET}) or [_UNSET]:
                tally = kinds[kind] if kind else _Tally()
                rows.append(
                    {
                        "name": name,
                        "feature_list": is_list,
                        "kind": _KINDS[kind][0] if kind else None,
                        "present": tally.entries,
                        "no_kind": kinds.get(_UNSET, _Tally()).entries,
                        "values": tally.values,
                        "min_len": tally.fewest,
                        "max_len": tally.most,
                    }
                )
        return rows

    def features(self) -> dict[str, Feature | Sequence]:
        """A spec for each feature that can have one; `as_code` says why the others cannot."""
        return {name: spec for name, spec, _ in self._inferred() if spec is not None}

    def as_code(self) -> str:
        lines = []
        for name, spec, remark in self._inferred():
            quoted = json.dumps(name, ensure_ascii=not name.isprintable())
            if spec is None:
                lines.append(f"    # {quoted} is left out: {remark}")
            else:
                lines.append(f"    {quoted}: {spec!r}," + (f"  # {remark}" if remark else ""))
        return "\n".join(["features = {", *lines, "}"])

    def _inferred(self) -> list[tuple[str, Feature | Sequence | None, str]]:
        return [(key[0], *self._infer(*key)) for key in sorted(self._tallies)]

    def _infer(self, name: str, is_list: bool) -> tuple[Feature | Sequence | None, str]:
        tallies = self._tallies[name, is_list]
        kinds = sorted(tallies.keys() - {_UNSET})
        if not kinds:
            return None, "no record gives it a kind"
        if len(kinds) > 1:
            return None, "it holds " + " and ".join(_KINDS[kind][0] for kind in kinds) + " values"
        if is_list and (name, False) in self._tallies:
            return None, "this feature list has the name of a context feature"
        _, make, blank = _KINDS[kinds[0]]
        tally = tallies[kinds[0]]
        total = sum(each.entries for each in tallies.values()) if is_list else self.records
        remark = ""
        if tally.most == 1:
            lacking = total - tally.values
            feature = make(default=blank if lacking else None)
            if lacking:
                remark = (
                    f"missing from {lacking:,} of {total:,} {'steps' if is_list else 'records'}"
                )
        elif tally.fewest == tally.most > 0 and tally.entries == total:
            feature = make((tally.most,))
        else:
            # Without a default, a record that has only the list of this name would be refused.
            feature = make((None,), () if (name, not is_list) in self._tallies else None)
            remark = f"{tally.fewest if tally.entries == total else 0:,} to {tally.most:,} values"
        return Sequence(feature) if is_list else feature, remark
