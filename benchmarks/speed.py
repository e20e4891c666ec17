"""Every workload beside its peers: `python -m benchmarks.speed [WORKLOAD...] [--peers tf_data]`.

Each library runs in a process of its own. A short trial picks each reader's fastest setting, and
its batches are then checked against the generated data. Readers take turns of half a second,
round after round. A rate is the median of the rounds, and a ratio the median of those within each.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.harness import REPOSITORY, print_table, verdict, warm
from benchmarks.libraries import peers_python, running
from benchmarks.workloads import WORKLOADS

WARM_SECONDS = 20
LIMIT, FILES = "memmap gather", "torch.save files"

_CACHES = ["litdata_peer", "mosaic_peer", "grain_peer", "spdl_peer", "plain"]
PEERS = {
    "tabular": ["tf_data", "grain_peer", "tfrecord_package"],
    "tabular-arrays": ["tf_data", "grain_peer", "tfrecord_package"],
    "tokens": ["tf_data", "grain_peer", "tfrecord_package"],
    "images": ["tf_data", "grain_peer", "spdl_peer", "plain"],
    "gzipped": ["tf_data"],
    "gzipped-arrays": ["tf_data"],
    "cached-images": _CACHES,
    "cached-tokens": _CACHES,
}


@dataclass(frozen=True)
class Goal:
    title: str
    workload: str
    against: str
    """The fastest reader whose name starts with this. Empty takes any but the limit."""
    must: float | None = None
    push: float | None = None
    ours: str = "xla_data"


_STREAM, _DATASET = "xla_data, TFRecordStream", "xla_data, TFRecordDataset"
GOALS = [
    Goal("Tabular", "tabular", "tf.data", 16, 25),
    Goal("Tabular, as 3 arrays", "tabular-arrays", "tf.data"),
    Goal("Tokens", "tokens", "tf.data", 10, 15),
    Goal("Images", "images", "tf.data", 1.9, 2.5),
    Goal("Images", "images", ""),
    Goal("Gzipped tabular, stream", "gzipped", "tf.data", 3, 5, _STREAM),
    Goal("Gzipped tabular, indexed", "gzipped", "tf.data", 3, 6, _DATASET),
    Goal("Gzipped, as 3 arrays, stream", "gzipped-arrays", "tf.data", ours=_STREAM),
    Goal("Gzipped, as 3 arrays, indexed", "gzipped-arrays", "tf.data", ours=_DATASET),
    Goal("Cached images", "cached-images", "", 3),
    Goal("Cached images", "cached-images", FILES, 10),
    Goal("Cached images", "cached-images", LIMIT, push=0.5),
    Goal("Cached tokens", "cached-tokens", "", 3),
    Goal("Cached tokens", "cached-tokens", FILES, 100),
    Goal("Cached tokens", "cached-tokens", LIMIT, 0.8, 1),
]


@dataclass
class Reader:
    name: str
    setting: str
    ask: Callable
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: "Reader") -> list[float]:
        return [mine / theirs for mine, theirs in zip(self.rates, other.rates, strict=True)]


class Track:
    """Gives turns at one workload, and keeps its files in the page cache between them."""

    def __init__(self, workload: str) -> None:
        self.workload, self._warmed = workload, -float("inf")

    def rate(self, ask: Callable, kind: str, reader: str, setting: str) -> float:
        if time.monotonic() - self._warmed > WARM_SECONDS:
            warm(WORKLOADS[self.workload].folders())
            self._warmed = time.monotonic()
        return ask(kind, self.workload, reader, setting)


def fastest_setting(track: Track, ask: Callable, reader: str, settings: list[str]) -> str:
    """The best two go again if they are close, since one short turn is noisy."""
    if len(settings) == 1:
        return settings[0]
    rates = {each: track.rate(ask, "trial", reader, each) for each in settings}
    best, second = sorted(settings, key=rates.get, reverse=True)[:2]
    if rates[second] > 0.8 * rates[best]:
        for each in (best, second):
            rates[each] = max(rates[each], track.rate(ask, "trial", reader, each))
    for each, rate in rates.items():
        print(f"{track.workload}: {reader} ({each}): {rate:,.0f} in a trial", file=sys.stderr)
    return max(settings, key=rates.get)


def race(workload: str, libraries: list[Callable], rounds: int) -> dict[str, Reader]:
    track, readers = Track(workload), []
    offers = {ask: ask("settings", workload) for ask in libraries}  # Each writes its own data.
    for ask, offer in offers.items():
        for name, settings in offer.items():
            readers.append(Reader(name, fastest_setting(track, ask, name, settings), ask))
            ask("check", workload, name, readers[-1].setting)
    for _ in range(rounds):
        for reader in readers:
            reader.rates.append(track.rate(reader.ask, "turn", reader.name, reader.setting))
    return {reader.name: reader for reader in readers}


def rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 5 else 2}f}x"


def print_goals(results: dict[str, dict[str, Reader]]) -> None:
    rows = []
    for goal in GOALS:
        readers = results.get(goal.workload, {})
        others = [each for name, each in readers.items() if not name.startswith("xla_data")]
        if goal.against:
            others = [each for each in others if each.name.startswith(goal.against)]
        else:
            others = [each for each in others if each.name != LIMIT]
        if not others:
            continue
        ours, peer = readers[goal.ours], max(others, key=lambda each: each.rate)
        ratios = ours.over(peer)
        ratio = statistics.median(ratios)
        rows.append(
            [
                goal.title,
                rounded(ours.rate),
                goal.against or f"the best peer, {peer.name.partition(',')[0]}",
                rounded(peer.rate),
                f"**{times(ratio)}** ({times(min(ratios))} to {times(max(ratios))})",
                f"{goal.must}x, {verdict(ratio, at_least=goal.must)}" if goal.must else "",
                f"{goal.push}x, {'met' if ratio >= goal.push else 'short'}" if goal.push else "",
            ]
        )
    header = ["Workload", "xla_data", "Against", "Its rate", "Ratio (range)", "Target", "Aim"]
    print_table("Samples a second, against each peer's fastest pipeline", header, rows)


def print_readers(results: dict[str, dict[str, Reader]]) -> None:
    rows = []
    for workload, readers in results.items():
        ours = next(iter(readers.values()))
        for each in sorted(readers.values(), key=lambda each: -each.rate):
            ratio = statistics.median(ours.over(each))
            lead = (
                "" if each.name.startswith("xla_data") else times(ratio) + ", SLOWER" * (ratio < 1)
            )
            rows.append([workload, each.name, each.setting, rounded(each.rate), lead])
    header = ["Workload", "Reader", "Fastest setting", "Samples/s", "xla_data is"]
    print_table("Every reader", header, rows, page=False)


def draw(results: dict[str, dict[str, Reader]], path: str) -> None:
    rates = {
        WORKLOADS[workload].title: {name: each.rates for name, each in readers.items()}
        for workload, readers in results.items()
    }
    command = [peers_python(), "-m", "benchmarks.chart", path]
    subprocess.run(command, input=json.dumps(rates), text=True, cwd=REPOSITORY, check=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(PEERS)}")
    everyone = sorted({peer for peers in PEERS.values() for peer in peers})
    parser.add_argument("--peers", nargs="*", choices=everyone, default=everyone)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="a file to draw the rates in, from the repository's root")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(PEERS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    fields = {
        workload: ["ours", *(peer for peer in PEERS[workload] if peer in options.peers)]
        for workload in options.workloads or PEERS
    }
    for workload in fields:
        WORKLOADS[workload].prepare()
    with contextlib.ExitStack() as stack:
        modules = dict.fromkeys(module for each in fields.values() for module in each)
        asks = {module: stack.enter_context(running(module)) for module in modules}
        versions = dict(pair for ask in asks.values() for pair in ask("versions").items())
        results = {
            workload: race(workload, [asks[module] for module in each], options.rounds)
            for workload, each in fields.items()
        }
    print_goals(results)
    if options.chart:
        draw(results, options.chart)
    print_readers(results)
    named = ", ".join(f"{name} {version}" for name, version in versions.items()) or "no peer"
    print(f"\nMedians of {options.rounds} interleaved rounds, with {named}.")


if __name__ == "__main__":
    main()
