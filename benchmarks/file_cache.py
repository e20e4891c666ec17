"""Does a FileCache operation cost the same at 100,000 entries as at 100?

Each cache is filled to its limit with entries of 1 kB, so that bookkeeping is all of the cost. The
caches then take turns. Every insert evicts an entry, and the inserts replace the whole of the
largest cache, so their mean includes the one recount of the folder that each turnover brings.
"""

import argparse
import random
import tempfile
import time
from collections import Counter

import xla_data as xd
from benchmarks.harness import data_folder, print_table, verdict

BODY = bytes(1000)
ENTRY_BYTES = 1137  # With its note and its place in the eviction queue.
TURN = 500


class FullCache:
    def __init__(self, folder: str, entries: int) -> None:
        self.cache = xd.FileCache(folder, entries * ENTRY_BYTES + 64)
        self.entries, self.inserted = entries, 0
        for _ in range(entries):
            self.insert()

    def insert(self) -> None:
        self.cache._fetch(f"{self.inserted:07}", lambda: [BODY], len(BODY)).release()
        self.inserted += 1

    def hit(self) -> None:
        age = random.randrange(self.entries // 2)
        self.cache._lookup(f"{self.inserted - 1 - age:07}").release()

    def miss(self) -> None:
        assert self.cache._lookup(f"absent-{random.random()}") is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    sizes = (100, parser.parse_args().entries)
    seconds, calls, longest = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory(dir=data_folder("file-cache")) as folder:
        caches = [FullCache(f"{folder}/{size}", size) for size in sizes]
        for _ in range(sizes[1] // TURN + 2):
            for cache in caches:
                inserts = TURN if cache.entries == sizes[1] else TURN // 10
                for name, times in (("insert", inserts), ("hit", 20), ("miss", 20)):
                    for _ in range(times):
                        start = time.perf_counter()
                        getattr(cache, name)()
                        spent = time.perf_counter() - start
                        seconds[name, cache.entries] += spent
                        longest[cache.entries] = max(longest[cache.entries], spent)
                    calls[name, cache.entries] += times
    rows = []
    for name in ("insert", "hit", "miss"):
        small, large = (1e6 * seconds[name, size] / calls[name, size] for size in sizes)
        ratio = large / small
        target = f"at most 1.5: {verdict(ratio, at_most=1.5)}"
        rows.append([name, f"{small:.0f}", f"{large:.0f}", f"{ratio:.2f}", target])
    rows.append(["slowest call", *(f"{1e6 * longest[size]:,.0f}" for size in sizes), "", ""])
    header = ["Operation", *(f"{size:,} entries" for size in sizes), "Ratio", "Target"]
    print_table("Microseconds for one operation on a full FileCache", header, rows)


if __name__ == "__main__":
    main()
