"""Whole documents, packed best-fit-decreasing within each shard. Only overlong ones are cut."""

import bisect

import numpy as np

from tokenreel.arrays import Ints, ceil_div, ranges
from tokenreel.store.indexes import Index
from tokenreel.stream.layouts.base import Indexed, Spans


class BestFit(Indexed):
    """A row is one or more documents, or a piece of one that is longer than a row."""

    index_name = "bestfit"

    def cut(self, ids: Ints) -> Spans:
        found = [np.empty((3, 0), np.int64)]
        for shard, (row_of, starts, lengths), where, rows in self._look_up(ids):
            first = row_of.searchsorted(rows)
            owner, piece = ranges(first, row_of.searchsorted(rows, "right") - first)
            base = self._array.token_starts[shard]
            found.append(np.stack([where[owner], base + starts[piece], lengths[piece]]))
        return Spans.from_table(np.concatenate(found, axis=1), len(ids))

    def rows_with(self, document: int) -> Ints:
        shard, (row_of, starts, _) = self._home(document)
        base = self._array.token_starts[shard]
        [start], [stop] = self._array.document_spans(np.array([document]))
        rows: Ints = np.unique(row_of[(start - base <= starts) & (starts < stop - base)])
        return rows + int(self._row_starts[shard])

    @staticmethod
    def index(ends: Ints, width: int) -> Index:
        """For each piece of a document, in row order: its row, start and length."""
        sizes = np.diff(ends, prepend=0)
        document, number = ranges(np.zeros_like(sizes), ceil_div(sizes, width))
        starts = (ends - sizes)[document] + number * width
        lengths = np.minimum(ends[document] - starts, width)
        longest_first = np.argsort(-lengths, kind="stable")
        starts = starts[longest_first]
        lengths = lengths[longest_first]
        rows = np.array(_pack(lengths.tolist(), width))
        table = np.stack([rows, starts, lengths])[:, np.argsort(rows, kind="stable")]
        return Index(int(rows.max()) + 1, table)


def _pack(lengths: list[int], width: int) -> list[int]:
    """Put each length in the fullest row that has room; among equals, the one added to last.

    >>> _pack([7, 5, 3, 2], width=8)
    [0, 1, 1, 2]
    """
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted
    placed, opened = [], 0
    for length in lengths:
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row, room = opened, width
            opened += 1
        else:
            room = rooms[at]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        placed.append(row)
        if room := room - length:
            if room not in rows_with_room:
                bisect.insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    return placed
