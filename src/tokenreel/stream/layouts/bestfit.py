"""Whole documents, packed best-fit-decreasing within each shard. Only overlong ones are cut."""

import bisect

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.store.indexes.file import Index
from tokenreel.stream.layouts.base import Indexed, Spans


class BestFit(Indexed):
    """A row is one or more documents, or a piece of one that is longer than a row.

    A shard's first rows are the full pieces of its long documents. What is left of every document
    is packed into the rows after those.
    """

    index_name = "bestfit2"
    index_columns = 2
    keeps_order = False

    def cut(self, first_shards: Ints, ids: Ints) -> Spans:
        width = self._settings.width
        long = self._indexes.parts
        listed, row_starts = self._indexes.columns
        shards, rows = self._shards_of(first_shards, ids)
        packed_rows = rows - (long.bases[shards + 1] - long.bases[shards])
        full = packed_rows < 0
        firsts = np.empty_like(ids)  # of each row's documents, in its shard's list
        counts = np.ones_like(ids)
        pieces = np.full_like(ids, -1)  # which of its document's full pieces each is

        places = (long.bases[shards] + rows)[full]
        parts = long.parts_at(places)
        firsts[full] = parts - long.ends.starts[shards[full]]
        pieces[full] = places - long.spans(parts, np.ones_like(parts))[0]

        places = (row_starts.starts[shards] + packed_rows)[~full]
        first, stop = row_starts.take(places, np.full_like(places, 2)).reshape(-1, 2).T
        firsts[~full] = first
        counts[~full] = stop - first

        documents = listed.take(listed.starts[shards] + firsts, counts)
        documents = documents + np.repeat(self._array.document_starts[shards], counts)
        starts, stops = self._array.document_spans(documents)
        sizes = stops - starts
        pieces = np.repeat(pieces, counts)
        offsets = np.where(pieces < 0, sizes // width, pieces) * width
        lengths = np.minimum(sizes - offsets, width)
        return Spans(counts, starts + offsets, lengths, documents, offsets)

    def rows_with(self, document: int) -> Ints:
        shard, number, ends = self._home(document)
        pieces, rest = np.divmod(np.diff(ends, prepend=0), self._settings.width)
        rows = pieces[:number].sum() + np.arange(pieces[number])
        if rest[number]:
            listed, row_starts = (column.of_shard(shard) for column in self._indexes.columns)
            place = np.flatnonzero(listed == number)[-1]
            rows = np.append(rows, pieces.sum() + row_starts.searchsorted(place, "right") - 1)
        found: Ints = rows + self._indexes.row_starts[shard]
        return found

    @staticmethod
    def index(ends: Ints, width: int) -> Index:
        """Its parts are the long documents. One column lists those, and then the documents of each
        packed row. The other has where each of those rows starts in that list.

        >>> rows, ends, (listed, row_starts) = BestFit.index(np.array([3, 21, 26]), width=8)
        >>> rows, ends.tolist(), listed.tolist(), row_starts.tolist()
        (4, [2], [1, 2, 0, 1], [1, 3, 4])
        """
        pieces, rest = np.divmod(np.diff(ends, prepend=0), width)
        long = np.flatnonzero(pieces)
        longest_first = np.argsort(-rest, kind="stable")[: np.count_nonzero(rest)]
        rows = np.array(_pack(rest[longest_first].tolist(), width), np.int64)
        listed = np.concatenate([long, longest_first[np.argsort(rows, kind="stable")]])
        counts = np.bincount(rows)
        columns = listed, len(long) + starts_of(counts)
        return Index(int(pieces.sum()) + len(counts), np.cumsum(pieces[long]), columns)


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
