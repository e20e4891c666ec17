"""`pack` over a stream: each chunk packs documents of its own, until its rows are nearly full."""

import numpy as np

from xla_data._ops.streams.chunks import Cursor, Lane, LazyChunk, Packed, checksum_of
from xla_data._ops.streams.endless import EndlessStream, Operation
from xla_data._ops.streams.readers import MOST_READ
from xla_data._ops.tokens.documents import Columns
from xla_data._ops.tokens.packer import Packer
from xla_data._ops.transform import Rows
from xla_data._order.order import Indices
from xla_data._order.permutation import derive_seed, random_words
from xla_data._timing import stage

# The first batch and a resume wait for a chunk of every lane, so chunks are as small as can be
# packed well. Saved loader states rely on these values.
_FEWEST_ROWS, _MOST_ROWS = 48, 256
_WANTED_FILL = 0.98
_FIRST_READ = 8
# Tokens that are already made cost so little that the work for each chunk would exceed them.
_MADE_TOKENS_IN_LANES, _MADE_TOKENS_IN_CHUNK = 1 << 24, 1 << 20


class PackedStream(Operation):
    def __init__(self, source: EndlessStream, packer: Packer) -> None:
        super().__init__(source, {"pack": packer.settings()})
        self._packer = packer
        self._tokens_are_made = not any(map(callable, source._user_objects()))

    def __repr__(self) -> str:
        return f"pack({self._source!r}, {self._packer.length})"

    @property
    def _runs_python(self) -> bool:
        return True  # Its many short native calls would keep threads waiting for the GIL.

    def _chunk(self, lane: Lane, start: Cursor, wanted: int) -> LazyChunk:
        packer = self._packer
        documents = _Documents(self._source, packer, self._source_lane(lane), start)
        rows = max(wanted, _FEWEST_ROWS)
        if self._tokens_are_made and start:
            tokens = min(_MADE_TOKENS_IN_LANES // lane.request.lanes, _MADE_TOKENS_IN_CHUNK)
            rows = max(rows, tokens // packer.length)
        while True:
            documents.read_up_to(rows * packer.length, self._patience)
            table = packer.row_table(documents.lengths, np.array([len(documents.lengths)]))
            count = int(table.group_rows.sum())
            is_full = documents.tokens >= _WANTED_FILL * count * packer.length
            if is_full or documents.ended or rows >= _MOST_ROWS:
                break
            rows = min(2 * rows, _MOST_ROWS)
        last = documents.last
        checksum = checksum_of(documents.lengths, documents.checksum)
        seed = derive_seed(last.rows.rng_key.seed, last.rows.rng_key.epoch, lane.number, checksum)
        keys = (random_words(np.arange(count), seed) >> np.uint64(1)).view(np.int64)
        order = np.argsort(keys, kind="stable") if lane.request.shuffle else np.arange(count)
        with stage("collate"):
            columns = packer.fill(documents.columns, table.pieces(order))
        packed = Rows(
            keys,
            last.rows.rng_key,
            self._random_depth,
            samples=lambda: packer.samples(columns),
            batch=lambda: packer.batch(columns),
            name=lambda row: f"a row of {self!r}",
        )
        end = {**last.end, "next_read": min(documents.read, MOST_READ)}
        return LazyChunk(
            packed, end, documents.read, last.left, checksum, packed.batch, Packed(packer, columns)
        )


class _Documents:
    """Those of one chunk, which stay within one epoch of their lane."""

    last: LazyChunk

    def __init__(self, source: EndlessStream, packer: Packer, lane: Lane, start: Cursor) -> None:
        self._source, self._packer, self._lane = source, packer, lane
        self._cursor = start
        self._first_read: int = start.get("next_read", _FIRST_READ) * 3 // 4 + 1
        self.columns: Columns = {key: [] for key in packer.spec.pad_values}
        self.lengths = np.empty(0, np.uint32)
        self.tokens = self.read = self.checksum = 0
        self.ended = False

    def read_up_to(self, tokens: int, patience: int) -> None:
        """Also takes a short rest of the epoch, which would be packed badly by itself."""
        while not self.ended and (self.tokens < tokens or self.last.left < self.read / 2):
            self._read(self._next_size(tokens))
            # An empty chunk ends soon, since the first of every lane comes before any error.
            self.ended = not self.last.left or self.read >= (patience if self.tokens else MOST_READ)

    def _next_size(self, tokens: int) -> int:
        if not self.read:
            return self._first_read
        if self.tokens >= tokens:
            return min(int(self.last.left), MOST_READ)
        estimate = (tokens - self.tokens) * self.read // max(self.tokens, 1)
        return min(estimate + self.read // 8 + 1, 8 * self.read, MOST_READ)

    def _read(self, count: int) -> None:
        self.last = chunk = self._source._chunk(self._lane, self._cursor, count)
        self._cursor, self.read = chunk.end, self.read + chunk.read
        self.checksum = checksum_of([chunk.checksum], self.checksum)
        if not len(chunk.rows.keys):
            return
        spec = self._packer.spec
        found = chunk.documents()
        with stage("collate"):
            columns = spec.read(found, chunk.rows.name)
        for key, arrays in columns.items():
            self.columns[key] += arrays
        lengths = spec.lengths(columns)
        self.lengths = np.concatenate([self.lengths, lengths.astype(np.uint32)])
        self.tokens += self._placed(lengths)

    def _placed(self, lengths: Indices) -> int:
        """How many tokens these documents put into rows."""
        packer = self._packer
        lengths = lengths + (packer.spec.eos is not None)
        return int(
            (lengths.clip(max=packer.length) if packer.mode == "truncate" else lengths).sum()
        )
