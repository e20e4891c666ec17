"""Shuffles a source in which random access is dear, by an external sort through temporary files.

Each run of the source is read once, in its stored order, and written sorted by its records' places
in the output. Any stretch of the output is then one range of bytes from each run.
"""

from collections.abc import Callable

import numpy as np

from xla_data._errors import StorageError
from xla_data._formats.tfrecord.framing import FRAMING_BYTES
from xla_data._native import _core
from xla_data._order.edges import edges_of
from xla_data._order.order import Indices
from xla_data._parallel import in_parallel
from xla_data._storage.files import StoredFile
from xla_data._storage.store import Storage

_READS_AT_ONCE = 16


class ExternalShuffle:
    """`sort_run` every run, `add` the results, and then `read`."""

    def __init__(self, storage: Storage, folder: str, order: Indices, runs: list[Indices]) -> None:
        """`order` is the output, and `runs` divide the source, each as its indices."""
        self._storage, self._folder, self._runs = storage, folder, runs
        self._places = np.argsort(order)
        self._files: list[StoredFile] = []
        # For each index: its run, and where it lies in that run's file.
        self._run, self._start, self._size = np.zeros((3, len(order)), np.int64)

    def sort_run(
        self, encode: Callable[[Indices], list[bytes]], run: int
    ) -> tuple[StoredFile, Indices]:
        """Writes one run, and gives its file with the size of each record there."""
        payloads = encode(self._runs[run])
        payloads = [payloads[row] for row in self._sorting(run)]
        with self._storage.writer(self._url(run)) as file:
            file.write(_core.frame(payloads))
        sizes = np.fromiter(map(len, payloads), np.int64) + FRAMING_BYTES
        return self._storage.stat(self._url(run)), sizes

    def add(self, file: StoredFile, sizes: Indices) -> None:
        run = len(self._files)
        self._files.append(file)
        indices = self._runs[run][self._sorting(run)]
        self._run[indices], self._start[indices] = run, edges_of(sizes)[:-1]
        self._size[indices] = sizes

    def read(self, indices: Indices) -> list[bytes]:
        """The records of a stretch of the output."""
        starts, sizes = self._start[indices], self._size[indices]
        runs, first_rows, slots = np.unique(self._run[indices], True, True)
        firsts, lengths = starts[first_rows], np.bincount(slots, sizes).astype(np.int64)

        def fetch(slot: int) -> bytes:
            first = int(firsts[slot])
            return self._storage.read(self._files[runs[slot]], first, first + int(lengths[slot]))

        pieces = in_parallel(fetch, range(len(runs)), _READS_AT_ONCE)
        try:
            return _core.payloads(
                _core.Selection.of_buffers(pieces, slots, starts - firsts[slots], sizes)
            )
        except _core.RecordError as error:
            url = self._files[runs[slots[error.args[0]]]].url
            raise StorageError(f"{url} came back damaged. Call write() again.") from None

    def _sorting(self, run: int) -> Indices:
        return np.argsort(self._places[self._runs[run]])

    def _url(self, run: int) -> str:
        return f"{self._folder}/run-{run}"
