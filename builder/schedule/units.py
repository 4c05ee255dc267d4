"""Cuts inputs into units of work, by a rule that ignores the number of workers.

A unit is a group of whole small files, or one piece of a large file. A worker reads its piece
straight from the file where it can. Otherwise (compression, other encodings, formats that only a
parser can cut) this one reader writes the piece to a spool file, so that memory stays flat.
"""

import io
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenreel.builder.inputs.formats import LineParser, choose_parser, parse, read_records
from tokenreel.builder.inputs.records import MAX_DOCUMENT_BYTES, Broken, Input, Record, size_of
from tokenreel.builder.inputs.streams import (
    COMPRESSED_SUFFIXES,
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


class Whole(NamedTuple):
    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        return read_records(input, source)


class Lines(NamedTuple):
    """A range of bytes. Its records are numbered from 1, since the lines before are uncounted."""

    parser: LineParser
    start: int
    size: int
    spool: Path | None

    def records(self, input: Input, source: SourceRecipe) -> Iterator[Record]:
        with open(self.spool, "rb", _BLOCK) if self.spool else open_stored(input) as file:
            assert isinstance(file, io.BufferedReader)
            if hasattr(file.raw, "stop"):  # a remote file need not read ahead past this piece
                file.raw.stop = self.start + self.size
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


class Resume(NamedTuple):
    """Where reading stopped: after `items` lines or records, `before` of them before `offset`."""

    items: int = 0
    offset: int = 0
    before: int = 0


def unit_size(first_size: int, number: int) -> int:
    """Small at first, so that training can start; about 100M tokens by the 1,500th unit."""
    return min(first_size + number * first_size // 16, 96 * first_size)


class Cutter:
    """Yields one feed's units in order. The first input is read from `resume`."""

    def __init__(
        self, inputs: Sequence[Input], resume: Resume, source: SourceRecipe, recipe: Recipe
    ) -> None:
        self._source, self._first_size = source, recipe.unit_bytes
        # Finding the end of an overlong record can take hours, and is of no use if it is fatal.
        self._past_broken = recipe.on_error == "skip"
        self._size, self._spool = recipe.unit_bytes, Path()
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
            packed = input.format == "parquet" or input.name.lower().endswith(COMPRESSED_SUFFIXES)
            size = input.size * (_EXPANSION if packed else 1)
            if group and (grouped >= self._size or size > self._size):
                yield group
                group, grouped = [], 0
            one_document = input.format == "text" and self._source.document == "file"
            if (size <= self._size or one_document) and not resume.items:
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
        elif input.format == "arrow":
            rest = itertools.islice(read_records(input, self._source), resume.items, None)
            yield from self._parsed(input, rest, lambda size: size)
        else:
            with open_text(input, self._source.encoding) as stream:
                parser = choose_parser(input, stream.text, self._source)
                if parser.lines:
                    yield from self._lines(input, stream, parser.lines, resume)
                else:
                    records = parse(parser, stream.text, self._source)
                    rest = itertools.islice(records, resume.items, None)
                    yield from self._parsed(input, rest, _meter(stream))

    def _parquet(self, input: Input, start: int) -> Iterator[Piece]:
        from tokenreel.builder.inputs.tables import read_parquet, row_groups

        groups = row_groups(input)
        stored_share = input.size / max(sum(size for _, size in groups), 1)
        if any(size > 4 * self._first_size for _, size in groups):  # too few to keep the cores busy
            records = read_parquet(input, self._source, start)
            yield from self._parsed(input, records, lambda size: size * stored_share)
            return
        total, stop, held = sum(rows for rows, _ in groups), 0, 0
        for rows, size in groups:
            stop += rows
            held += size if stop > start else 0
            if held >= self._size and stop < total:
                yield Piece(input, Rows(start, stop), held, held * stored_share, last=False)
                start, held = stop, 0
        yield Piece(input, Rows(start, total), held, held * stored_share, last=True)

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
