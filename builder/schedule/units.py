"""Cuts inputs into units of work, by a rule that ignores the number of workers.

A unit is a group of whole small files, or one piece of a large file. A worker reads its piece
straight from the file where it can. A file that cannot be entered in the middle (compression, other
encodings, formats that only a parser can cut) is one piece, if the feed has enough others to keep
the workers busy. Otherwise the driver reads it, and writes each piece to a spool file.
"""

import io
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenreel.builder.inputs.formats import (
    LineParser,
    choose_parser,
    is_compressed,
    is_one_document,
    parse,
    read_records,
)
from tokenreel.builder.inputs.records import (
    MAX_DOCUMENT_BYTES,
    Broken,
    Input,
    Record,
    after,
    size_of,
)
from tokenreel.builder.inputs.streams import (
    Stream,
    open_stored,
    open_text,
    read_lines,
)
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import SourceRecipe

_BLOCK = 2**20
_FILE_COST = 2048  # opening a file takes about as long as tokenizing this many bytes
_EXPANSION = 3  # of compressed text, roughly
_GROWTH = 96  # of the last units over the first
_LEAST_PIECES = 8  # the driver alone can feed about this many workers


class Whole(NamedTuple):
    skipped: int = 0  # items at its start

    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        records = read_records(input, source)
        return after(records, self.skipped) if self.skipped else records


class Lines(NamedTuple):
    """A range of bytes. Its records are numbered from 1, since the lines before are uncounted."""

    parser: LineParser
    start: int
    size: int
    spool: Path | None

    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        with open(self.spool, "rb", _BLOCK) if self.spool else open_stored(input) as file:
            assert isinstance(file, io.BufferedReader)
            if hasattr(file.raw, "expect"):  # a remote file need not read ahead past this piece
                file.raw.expect([range(self.start, self.start + self.size)])
            file.seek(0 if self.spool else self.start)
            yield from self.parser(read_lines(file, self.size), source)


class Rows(NamedTuple):
    start: int
    stop: int

    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        from tokenreel.builder.inputs.tables import read_parquet

        return read_parquet(input, source, self.start, self.stop)


class Parsed(NamedTuple):
    spool: Path

    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        with self.spool.open("rb") as file:
            while file.peek(1):
                yield from pickle.load(file)  # written a moment ago, by this build


class Piece(NamedTuple):
    input: Input
    part: Whole | Lines | Rows | Parsed
    size: int  # about how many bytes of text
    stored: float  # about how many bytes of the file as stored
    last: bool
    shard_size: int | None = None  # if set, its worker starts new shards after this much text
    resumed: bool = False  # the first of those shards are committed, so it is still their unit


class Resume(NamedTuple):
    """Where reading stopped: after `items` lines or records, `before` of them before `offset`."""

    items: int = 0
    offset: int = 0
    before: int = 0


def unit_size(first_size: int, number: int) -> int:
    """Small at first, so that training can start; about 100M tokens by the 1,500th unit."""
    return min(first_size + number * first_size // 16, _GROWTH * first_size)


def cuts_may_differ(inputs: Sequence[Input], source: SourceRecipe, first_size: int) -> bool:
    """Whether `cuts: 1` might cut a feed elsewhere, as far as a listing can tell."""
    feed_size = sum(input.size for input in inputs)
    return any(
        input.format == "parquet" or _is_one_piece(input, source, feed_size)
        for input in inputs
        if _text_size(input) > first_size and not is_one_document(input, source)
    )


def _text_size(input: Input) -> int:
    return input.size * (_EXPANSION if input.format == "parquet" or is_compressed(input) else 1)


def _is_one_piece(input: Input, source: SourceRecipe, feed_size: int) -> bool:
    by_line = not source.records_key if input.format == "json" else source.document == "line"
    enterable = by_line and input.format in ("json", "text") and source.encoding in (None, "utf-8")
    has_one_reader = not enterable or is_compressed(input) or input.on_hub
    return has_one_reader and 0 < input.size * _LEAST_PIECES <= feed_size


class Cutter:
    """Yields one feed's units in order. The first input is read from `resume`.

    `feed_size` is the bytes of all the feed's inputs, read or not. With 0, it cuts as 0.1 did.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        resume: Resume,
        source: SourceRecipe,
        recipe: Recipe,
        feed_size: int,
    ) -> None:
        self._source = source
        self._feed_size = feed_size
        self._first_size = self._size = recipe.unit_bytes
        self._largest = _GROWTH * recipe.unit_bytes
        # Finding the end of an overlong record can take hours, and is of no use if it is fatal.
        self._past_broken = recipe.on_error == "skip"
        self._spool = Path()
        self._units = self._cut(inputs, resume)

    def take(self, number: int, folder: Path) -> list[Piece] | None:
        """Unit `number`, with any spool file in `folder`, or None at the end."""
        self._size, self._spool = unit_size(self._first_size, number), folder / "spool"
        return next(self._units, None)

    def close(self) -> None:
        self._units.close()

    def _cut(self, inputs: Sequence[Input], resume: Resume) -> Generator[list[Piece], None, None]:
        group: list[Piece] = []
        grouped = 0
        for input in inputs:
            size = _text_size(input)
            if group and (grouped >= self._size or size > self._size):
                yield group
                group, grouped = [], 0
            if (size <= self._size or is_one_document(input, self._source)) and not resume.items:
                group.append(Piece(input, Whole(), size, input.size, last=True))
                grouped += size + _FILE_COST
            else:
                yield from ([piece] for piece in self._pieces(input, resume))
            resume = Resume()
        if group:
            yield group

    def _pieces(self, input: Input, resume: Resume) -> Iterator[Piece]:
        if input.format == "parquet":
            yield from self._parquet(input, resume.items)
        elif _is_one_piece(input, self._source, self._feed_size):
            whole = Piece(input, Whole(resume.items), _text_size(input), input.size, last=True)
            yield whole._replace(shard_size=self._largest, resumed=resume.items > 0)
        elif input.format == "arrow":
            rest = after(read_records(input, self._source), resume.items)
            yield from self._parsed(input, rest, lambda size: size)
        else:
            with open_text(input, self._source.encoding) as stream:
                parser = choose_parser(input, stream.text, self._source)
                if parser.lines:
                    yield from self._lines(input, stream, parser.lines, resume)
                else:
                    rest = after(parse(parser, stream.text, self._source), resume.items)
                    yield from self._parsed(input, rest, _meter(stream))

    def _parquet(self, input: Input, start: int) -> Iterator[Piece]:
        from tokenreel.builder.inputs.tables import read_parquet, row_groups

        groups = row_groups(input)
        stored_share = input.size / max(sum(size for _, size in groups), 1)
        largest = max((size for _, size in groups), default=0)
        too_few = largest * stored_share * _LEAST_PIECES > self._feed_size
        if largest > 4 * self._first_size and too_few:
            records = read_parquet(input, self._source, start)
            yield from self._parsed(input, records, lambda size: size * stored_share)
            return
        total = sum(rows for rows, _ in groups)
        stop = held = 0
        piece = Piece(input, Rows(start, total), 0, 0, last=True)
        for rows, size in groups:
            first, stop = stop, stop + rows
            if stop <= start:
                continue
            alone = size > self._largest
            if alone and start < first:
                yield piece
                start, held = first, 0
            held += size
            piece = Piece(input, Rows(start, stop), held, held * stored_share, stop == total)
            if alone:
                piece = piece._replace(shard_size=self._largest, resumed=start > first)
            if piece.last:
                break
            if alone or held >= self._size:
                yield piece
                start, held = stop, 0
        yield piece

    def _lines(
        self, input: Input, stream: Stream, parser: LineParser, resume: Resume
    ) -> Iterator[Piece]:
        text = stream.text
        in_place = text is stream.stored and not input.on_hub  # the Hub allows too few requests
        start = text.tell() if text is stream.stored else 0
        if resume.offset > start:
            start += _pass_bytes(text, resume.offset - start, None)
        for _ in range(resume.items - resume.before):
            start += _pass_line(text)
        meter, last = _meter(stream), False
        while not last:
            spool = None if in_place else self._spool
            with spool.open("wb") if spool else io.BytesIO() as copy:
                size = _pass_bytes(text, self._size, copy if spool else None)
                end = text.readline(MAX_DOCUMENT_BYTES + 2)
                copy.write(end)
            size, last = size + len(end), not text.peek(1)
            yield Piece(input, Lines(parser, start, size, spool), size, meter(size), last)
            start += size
            if not last and not end.endswith(b"\n"):  # the piece ends inside an overlong line
                if not self._past_broken:
                    return
                start += _pass_line(text)

    def _parsed(
        self, input: Input, records: Iterator[Record], stored: Callable[[int], float]
    ) -> Iterator[Piece]:
        records = records if self._past_broken else _through_first_broken(records)
        record, last = next(records, None), False
        while not last:
            size = 0
            with self._spool.open("wb") as spool:
                while record and size < self._size:
                    batch, full = [], min(size + _BLOCK, self._size)
                    while record and size < full:
                        batch.append(record)
                        size += 16 + size_of(record[1])
                        record = next(records, None)
                    pickle.dump(batch, spool)
            last = record is None
            yield Piece(input, Parsed(self._spool), size, stored(size), last)


def _through_first_broken(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        yield record
        if isinstance(record[1], Broken):
            return


def _meter(stream: Stream) -> Callable[[int], float]:
    """Gives the stored bytes read since it was last called."""
    marks = [stream.stored.tell()]

    def read_since(size: int) -> float:
        marks[:] = marks[-1], stream.stored.tell()
        return marks[1] - marks[0]

    return read_since


def _pass_bytes(text: io.BufferedReader, count: int, copy: io.BufferedIOBase | None) -> int:
    """Move on by `count` bytes or to the end, copying them if asked. Gives how many there were."""
    if copy is None and text.seekable():
        here = text.tell()
        return text.seek(min(here + count, text.seek(0, io.SEEK_END))) - here
    passed = 0
    while block := text.read(min(count - passed, _BLOCK)):
        passed += len(block)
        if copy:
            copy.write(block)
    return passed


def _pass_line(text: io.BufferedReader) -> int:
    passed = 0
    while block := text.readline(_BLOCK):
        passed += len(block)
        if block.endswith(b"\n"):
            break
    return passed
