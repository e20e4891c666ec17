"""The rows that one process has at hand, in the table from which the core reads them."""

import itertools
import os
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

from xla_data._blocks.fetcher import MEMORY_BYTES
from xla_data._blocks.index_file import Offsets
from xla_data._blocks.table import Piece, Table
from xla_data._native import _core

_MOST_ATTACHMENTS = 16384
_MOST_ROWS = 32_000_000
"""Each takes eight bytes."""


class Attachment(NamedTuple):
    piece: Piece
    source: _core.Source
    tag: int
    path: str | None
    """Of its copy in the cache, if it has one."""
    inode: int | None
    memory: int

    def is_lost(self) -> bool:
        """Whether its copy was evicted. The core stays on that file, even after a new download."""
        return self.path is not None and (self.inode is None or _inode(self.path) != self.inode)


def _inode(path: str | None) -> int | None:
    with suppress(OSError):
        return None if path is None else os.stat(path).st_ino
    return None


def source_of(offsets: Offsets, base: int, **where: Any) -> _core.Source:
    """Rows at `offsets` of a file, of which `where` has the bytes from `base` on."""
    if isinstance(offsets, range):
        return _core.Source(start=offsets.start - base, stride=offsets.step, **where)
    return _core.Source(offsets=offsets - base if base else offsets, **where)


class AttachedRows:
    """The oldest attachments leave first. Threads share it without a lock: a race repeats work."""

    def __init__(self, table: Table, framed: bool) -> None:
        self._table = table
        self.core = _core.Files(table.counts, framed)
        self.by_tag: OrderedDict[int, Attachment] = OrderedDict()
        self.by_piece: dict[Piece, Attachment] = {}
        self._tags = itertools.count(1)
        self._rows = self._memory = 0
        self._has_all: bool | None = None

    def has_all(self) -> bool:
        """Whether every row that needs a copy has one, which is still in the cache."""
        if self._covers_all():
            for attachment in filter(Attachment.is_lost, list(self.by_tag.values())):
                self.detach(attachment.tag)
        return self._covers_all()

    def _covers_all(self) -> bool:
        if (has_all := self._has_all) is None:
            table = self._table
            has_all = self._rows >= table.counts[~table.in_place].sum()
            if has_all:
                firsts = table.blocks.edges[:-1][~table.in_place[table.blocks.files]]
                has_all = bool((self.core.tags(firsts) >= 0).all())
            self._has_all = has_all = bool(has_all)
        return has_all

    def attach(
        self, piece: Piece, offsets: Offsets, base: int, copy: str | None = None, **where: Any
    ) -> Attachment:
        """`offsets` are those of the piece's rows. `where` is for `_core.Source`."""
        tag = next(self._tags)
        source = source_of(offsets, base, tag=tag, **where)
        attachment = Attachment(piece, source, tag, copy, _inode(copy), len(where.get("data", ())))
        self.add_to(self.core, attachment)
        self.by_tag[tag] = self.by_piece[piece] = attachment
        self._count(attachment, 1)
        with suppress(StopIteration, RuntimeError, KeyError):  # Another thread may be at it too.
            self._drop_oldest(tag)
        return attachment

    def add_to(self, core: _core.Files, attachment: Attachment) -> None:
        core.add(attachment.piece.file, attachment.source, self._table.bounds(attachment.piece))

    def detach(self, tag: int) -> None:
        if (attachment := self.by_tag.pop(tag, None)) is not None:
            self.by_piece.pop(attachment.piece, None)
            self.core.remove(attachment.piece.file, tag)
            self._count(attachment, -1)

    def _count(self, attachment: Attachment, sign: int) -> None:
        self._rows += sign * (attachment.piece.stop - attachment.piece.first)
        self._memory += sign * attachment.memory
        self._has_all = None

    def _drop_oldest(self, newest: int) -> None:
        while (oldest := next(iter(self.by_tag.values()))).tag != newest:
            if len(self.by_tag) <= _MOST_ATTACHMENTS and self._memory <= MEMORY_BYTES:
                if self._rows <= _MOST_ROWS:
                    return
                # A whole copy that is still there stays, since every batch may need a row of it.
                whole = oldest.piece == self._table.whole(oldest.piece.file)
                if whole and not oldest.is_lost():
                    return self.by_tag.move_to_end(oldest.tag)
            self.detach(oldest.tag)
