"""Checks and times one library's readers, in a process of its own, for `benchmarks.speed`.

A module of `benchmarks.readers` has a function `readers(workload)` that gives
{reader: {setting: batches}}. `batches()` is a generator of batches, epoch after epoch, that ends
its workers when it is closed. `PACKAGES` or `VERSIONS` say what the module measures.
Requests and answers are lines of JSON.
"""

import gc
import importlib
import importlib.metadata
import json
import os
import sys
import time
from contextlib import closing
from functools import cache
from itertools import islice

from benchmarks.harness import CORES
from benchmarks.workloads import WORKLOADS, Gzipped

CHECK_SECONDS, TRIAL_SECONDS, TURN_SECONDS = 0.3, 0.15, 0.5


class Library:
    def __init__(self, module: str) -> None:
        self._module = importlib.import_module(f"benchmarks.readers.{module}")
        self._readers = cache(lambda workload: self._module.readers(WORKLOADS[workload]))

    def versions(self) -> dict[str, str]:
        packages = getattr(self._module, "PACKAGES", [])
        found = {name: importlib.metadata.version(name) for name in packages}
        return found | getattr(self._module, "VERSIONS", {})

    def settings(self, workload: str) -> dict[str, list[str]]:
        return {reader: list(settings) for reader, settings in self._readers(workload).items()}

    def check(self, workload: str, reader: str, setting: str) -> None:
        """Raises unless the batches hold the workload's rows, shuffled and without a repeat."""
        data, numbers = WORKLOADS[workload], []
        with closing(self._readers(workload)[reader][setting]()) as batches:
            numbers += data.identify(next(batches))
            end = time.perf_counter() + CHECK_SECONDS
            whole = self._whole_epochs(workload, reader)
            while len(numbers) < data.records and (whole or time.perf_counter() < end):
                numbers += data.identify(next(batches))
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"{reader} repeated a row of {workload} within an epoch")
        if numbers[:16] == sorted(numbers[:16]):
            raise ValueError(f"{reader} did not shuffle {workload}")

    def trial(self, workload: str, reader: str, setting: str) -> float:
        """The better of two short spells, so that one stall does not rule a setting out."""
        with closing(self._readers(workload)[reader][setting]()) as batches:
            _get_going(batches)
            return max(_rate(batches, TRIAL_SECONDS) for _ in range(2))

    def turn(self, workload: str, reader: str, setting: str) -> float:
        with closing(self._readers(workload)[reader][setting]()) as batches:
            if self._whole_epochs(workload, reader):
                return _rate(batches, TURN_SECONDS, WORKLOADS[workload].records)
            _get_going(batches)
            return _rate(batches, TURN_SECONDS)

    @staticmethod
    def _whole_epochs(workload: str, reader: str) -> bool:
        """Whether starting counts. A peer's does only where the first pass is the workload."""
        return reader.startswith("xla_data") or isinstance(WORKLOADS[workload], Gzipped)


def _get_going(batches) -> None:
    """Until every worker has delivered, and what they queued meanwhile is used up."""
    for _ in islice(batches, CORES):
        pass
    _rate(batches, 0.05)


def _rate(batches, seconds: float, multiple: int = 1) -> float:
    """Rows a second, over at least that long and a multiple of that many rows."""
    rows, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or rows % multiple:
        batch = next(batches)
        rows += len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
        del batch
    return rows / elapsed


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some libraries print their progress.
    library = Library(sys.argv[1])
    gc.freeze()  # Which makes collecting quick.
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer = getattr(library, method)(*arguments)
        gc.collect()  # Some loaders end their workers only when collected.
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
