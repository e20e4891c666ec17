"""Gets the bytes of a `RecordFormat`'s rows: in place, through the cache, or straight to memory."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, cast

import numpy as np

from xla_data._blocks.attached import AttachedRows, Attachment, source_of
from xla_data._blocks.copies import stamped
from xla_data._blocks.fetcher import MEMORY_BYTES, Copy, Fetcher, Plan
from xla_data._blocks.format import RecordFormat
from xla_data._blocks.index_file import Offsets
from xla_data._blocks.indexes import REQUESTS_AT_ONCE, SCANS_AT_ONCE, Indexes
from xla_data._blocks.table import Piece, Table
from xla_data._native import _core
from xla_data._order.order import Indices
from xla_data._parallel import in_parallel
from xla_data._storage.file_cache import Pin, key_of
from xla_data._storage.store import with_second_try


class Pieces:
    """Whatever it gets is attached. A `core` argument is a batch's own table, which gets it too."""

    def __init__(self, indexes: Indexes, table: Table, plan: Plan) -> None:
        self._indexes, self._table, self._copies = indexes, table, indexes.copies
        self._format = cast(RecordFormat, indexes.copies.format)
        self.attached = AttachedRows(table, self._format.framed)
        self.fetcher = Fetcher(table, self._copies.cache, plan, self._fetch)
        self._verified: set[int] = set()

    def offsets(self, file: int) -> Offsets:
        if self._format.whole_files:
            return np.array([0, self._indexes.files[file].size])
        index = self._indexes.exact(file)
        if index.compressed:  # A file that was known only by its count was taken for plain.
            self._table.in_place[file] = self._table.ranged[file] = False
        assert index.offsets is not None
        return index.offsets

    def can_download_rows(self, file: int) -> bool:
        """Whether any of its rows can be had without the rest."""
        unscanned = file in self._indexes.claimed and not self._indexes.known(file)
        return bool(self._table.ranged[file]) and not unscanned

    def open_in_place(self, core: _core.Files, files: list[int]) -> None:
        claimed = [file for file in files if file in self._indexes.claimed]
        in_parallel(self.offsets, claimed, SCANS_AT_ONCE)
        for file in filter(self._table.in_place.__getitem__, files):
            stored, piece = self._indexes.files[file], self._table.whole(file)
            where: dict[str, Any] = {"path": os.fsencode(stored.url), "size": stored.size}
            where["mtime_ns"] = int(stored.version)
            if self._format.whole_files:
                # A million images would fill the table, so they leave it as copies do.
                source = self.attached.attach(piece, self.offsets(file), 0, **where).source
            else:
                source = source_of(self.offsets(file), 0, **where)
                self.attached.core.add(file, source, self._table.bounds(piece))
            core.add(file, source, self._table.bounds(piece))

    def add_copy(self, core: _core.Files, copy: Copy) -> None:
        attachment = self._attachment(copy)
        # Another piece may have covered it in the shared table, and then left.
        for each in (self.attached.core, core):
            self.attached.add_to(each, attachment)

    def find(self, piece: Piece) -> Copy | None:
        """A copy that holds the piece, and perhaps more."""
        whole = self._table.whole(piece.file)
        if pin := self._copies.find(self._indexes.files[piece.file]):
            return self._copy_of(whole, pin, piece)
        if not self._table.ranged[piece.file] or piece.file in self._indexes.claimed:
            return None
        around = [each.piece_of(piece.first) for each in (self._table.chunks, self._table.blocks)]
        for each in dict.fromkeys([*around, piece]):
            covers = each != whole and each.stop >= piece.stop
            if covers and (pin := self._copies.cache._lookup(self._key(each))):
                return self._copy_of(each, pin, piece)
        return None

    def verify_once(self, file: int) -> None:
        """Removes an inflated copy that has changed on disk. The check reads all of it."""
        if file not in self._verified:
            keys = self._copies.keys(self._indexes.files[file])
            if not all([self._copies.cache._discard(key) for key in keys]):  # noqa: C419
                self._verified.add(file)

    def read_uncached(self, core: _core.Files, rows: Indices) -> None:
        table, counted = self._table, self.fetcher.counted
        files = table.file_of(rows)
        runs = table.spans(rows[table.ranged[files]], exact=True)
        parts = in_parallel(lambda run: counted(self._download, run), runs, REQUESTS_AT_ONCE)
        for _, of_file in itertools.groupby(zip(runs, parts, strict=True), lambda x: x[0].file):
            self._add_runs(core, *zip(*of_file, strict=True))

        def inflate(file: int) -> None:
            with_second_try(lambda: self._inflate(core, file, np.unique(rows[files == file])))

        compressed = np.unique(files[~table.ranged[files] & ~table.in_place[files]]).tolist()
        in_parallel(lambda file: counted(inflate, file), compressed, SCANS_AT_ONCE)

    def _offsets_in(self, piece: Piece) -> Offsets:
        first, stop = self._table.bounds(piece)
        return self.offsets(piece.file)[first : stop + 1]

    def _byte_range(self, piece: Piece) -> tuple[int, int]:
        offsets = self._offsets_in(piece)
        return int(offsets[0]), int(offsets[-1])

    def _key(self, piece: Piece) -> str:
        form = "bytes {}:{}".format(*self._byte_range(piece))
        return key_of(stamped(self._indexes.files[piece.file]), form)

    def _download(self, piece: Piece) -> bytes:
        return self._copies.read(self._indexes.files[piece.file], *self._byte_range(piece))

    def _fetch(self, piece: Piece) -> Copy:
        if piece.file in self._indexes.claimed:
            self.offsets(piece.file)  # A scan leaves a whole copy.
        if copy := self.find(piece):
            return copy
        self.fetcher.check_room(size := self._table.size_of(piece))
        copies, file = self._copies, self._indexes.files[piece.file]
        if piece == self._table.whole(piece.file):
            pin = copies.fetch(file, size)
        else:
            (start, stop), key = self._byte_range(piece), self._key(piece)
            pin = copies.cache._fetch(key, lambda: copies.stream(file, start, stop), stop - start)
        return self._copy_of(piece, pin, piece)

    def _copy_of(self, piece: Piece, pin: Pin, wanted: Piece) -> Copy:
        with pin:
            # Pinning more than was wanted could leave the window no room.
            pinned = piece == wanted and not self.fetcher.is_small
            copy = Copy(piece, pin.path, pin.size, pin.mapped() if pinned else None)
        self._attachment(copy)
        return copy

    def _attachment(self, copy: Copy) -> Attachment:
        known = self.attached.by_piece.get(copy.piece)
        if known and known.is_lost():
            self.attached.detach(known.tag)
        elif known and known.path == copy.path:
            return known
        where = {"path": os.fsencode(copy.path), "size": copy.size}
        if copy.piece == self._table.whole(copy.piece.file):
            return self._attach_whole(copy.piece, copy.size, copy.path, **where)
        offsets = self._offsets_in(copy.piece)
        return self.attached.attach(copy.piece, offsets, offsets[0], copy.path, **where)

    def _attach_whole(
        self, piece: Piece, length: int, copy: str | None, **where: Any
    ) -> Attachment:
        # Only now is the size known of an image that is stored with gzip encoding.
        offsets = np.array([0, length]) if self._format.whole_files else self.offsets(piece.file)
        return self.attached.attach(piece, offsets, 0, copy, **where)

    def _inflate(self, core: _core.Files, file: int, rows: Indices) -> None:
        """A small file stays in memory. Of a large one, each batch keeps only its own rows."""
        with closing(self._copies.chunks(self._indexes.files[file])) as chunks:
            if self._table.sizes[file] > MEMORY_BYTES // 8:
                runs = [Piece(file, row, row + 1) for row in rows.tolist()]
                return self._add_runs(core, runs, _cut_out(chunks, map(self._byte_range, runs)))
            data = np.frombuffer(b"".join(chunks), np.uint8)
        attachment = self._attach_whole(self._table.whole(file), len(data), None, data=data)
        self.attached.add_to(core, attachment)

    def _add_runs(self, core: _core.Files, runs: Any, parts: Iterable[bytes]) -> None:
        """`parts` are the bytes of these runs of one file, end to end."""
        sizes = np.concatenate([np.diff(self._offsets_in(run)) for run in runs])
        data = np.frombuffer(b"".join(parts), np.uint8)
        bounds = [bound for run in runs for bound in self._table.bounds(run)]
        core.add(runs[0].file, source_of(np.append(0, np.cumsum(sizes)), 0, data=data), bounds)


def _cut_out(chunks: Iterator[bytes], ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """The bytes of rising ranges, in parts."""
    chunk, position = b"", 0
    for start, stop in ranges:
        while True:
            yield chunk[max(start - position, 0) : stop - position]
            if stop <= position + len(chunk) or (following := next(chunks, None)) is None:
                break
            position, chunk = position + len(chunk), following
