"""A run that trains on raw text: two streams, tokenised, filtered, packed and mixed as they go."""

import gzip
import itertools
import json
from collections import Counter
from dataclasses import dataclass

from tests.soak.oracle import require
from tests.soak.run import Run
from tests.soak.scenario import GLOBAL_BATCH, TEXT_LENGTH, TEXT_SHORTEST, TEXT_STEPS, Data


@dataclass(frozen=True)
class TextHistory:
    step: int = 0
    seen: frozenset = frozenset()
    """Each visit to a document, known by the random number that it got."""


class TextOracle:
    """Judges rows by their bytes alone. A document is "NUMBER words", and then its draw."""

    def __init__(self, texts):
        self.history, self.replayed = TextHistory(), 0
        self._texts, self._batches = texts, {}

    def step(self, rows_by_rank):
        now, where = self.history, f"Step {self.history.step}"
        sizes = [len(rows) for rows in rows_by_rank]
        require(set(sizes) == {GLOBAL_BATCH / len(sizes)}, f"{where}: the ranks have {sizes} rows")
        batch, seen = [row for rows in rows_by_rank for row in rows], set(now.seen)
        for document in itertools.chain(*(row.rstrip(b"\0").splitlines() for row in batch)):
            text, _, draw = document.partition(b"#")
            number = int(text.split()[0])
            require(text == self._texts[number], f"{where}: document {number} is altered")
            require(len(text) >= TEXT_SHORTEST, f"{where}: document {number} passed the filter")
            require((number, draw) not in seen, f"{where}: document {number} is repeated")
            seen.add((number, draw))
        self.replayed += now.step in self._batches
        first = self._batches.setdefault(now.step, batch)
        require(first == batch, f"{where}: the batch is another on replay")
        self.history = TextHistory(now.step + 1, frozenset(seen))

    def finish(self, epochs):
        require(self.history.step == TEXT_STEPS, f"Training ended at step {self.history.step}")
        visits = Counter(number for number, _ in self.history.seen)
        for source in range(2):
            own = range(source, len(self._texts), 2)
            counts = [visits[n] for n in own if len(self._texts[n]) >= TEXT_SHORTEST]
            low, high = min(counts), max(counts)
            require(low and high - low <= 2, f"Documents came between {low} and {high} times")


class TextRun(Run):
    def _prepare(self):
        """Even documents are one source, and odd ones the other."""
        rng, files = self._scenario.random("data"), {}
        sizes = (rng.randrange(TEXT_LENGTH // 2) for _ in range(1200))
        texts = [f"{n} {rng.randbytes(size // 2).hex()}" for n, size in enumerate(sizes)]
        for source, part in itertools.product(range(2), range(3)):
            own = texts[source::2][part::3]
            data = "".join(json.dumps({"text": text}) + "\n" for text in own).encode()
            # JSON Lines has no checksum but gzip's, by which to notice a flipped byte.
            files[f"train-{source}-{part}.jsonl.gz"] = gzip.compress(data)
        contents = [text.encode() for text in texts]
        return Data(contents, files, 8 * sum(map(len, contents))), TextOracle(contents)

    def _latest_kill(self):
        return TEXT_STEPS // 2

    def _job(self, host, **rest):
        return super()._job(host, text=True, **rest)

    def _reopen(self):
        self._crew.check_for_litter()
        self._tally.counts.update(killed_text_runs=self._kills_left < self._scenario.kills)
