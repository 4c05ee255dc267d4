"""Where documents came from. Each line of an origins file is a run of documents from one input.

A line starts with its first document's number, so one is found by bisection, with no index. A file
is read whole, so that its sha256 can be checked.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import Count
from tokenreel.store.ranges.stored import StoredFile
from tokenreel.values import Value

_LONGEST_RUN = 1024
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0)?")
_FIRST = re.compile(rb'\{"first":(\d+)')


class Origin(NamedTuple):
    """The record that a document was made from."""

    input: str
    line: int  # or row, counted from 1
    id: str | None


class Wanted(Value, frozen=True, omit_defaults=True):
    """Documents with an id, from an input, or at a line of one. All that is given must match."""

    id: str | None = None
    input: str | None = None  # a path, or its last parts
    line: Count | None = None

    def __str__(self) -> str:
        if self.input is None:
            return f"have the id {self.id!r}"
        return f"come from {self.input}" + ("" if self.line is None else f", line {self.line}")

    def ids(self) -> list[str]:
        """The ways in which its id may be recorded. A table with gaps writes 7 as 7.0.

        >>> Wanted("7").ids(), Wanted("7.0").ids(), Wanted("page-7").ids()
        (['7', '7.0'], ['7', '7.0'], ['page-7'])
        """
        if whole := _WHOLE_NUMBER.fullmatch(self.id or ""):
            return [whole[1], f"{whole[1]}.0"]
        return [] if self.id is None else [self.id]

    def matches(self, origin: Origin) -> bool:
        return (
            (self.id is None or origin.id in self.ids())
            and (self.input is None or _same_file(self.input, origin.input))
            and self.line in (None, origin.line)
        )


class Run(msgspec.Struct, omit_defaults=True):
    """Consecutive documents from one input: one line of the file."""

    first: int
    input: str
    lines: Sequence[int]
    ids: Sequence[str | None] | None = None


_decoder = msgspec.json.Decoder(Run)


def encode_origins(
    first: int, inputs: Sequence[str], lines: Sequence[int], ids: Sequence[str | None]
) -> bytes:
    """The lines for consecutive documents, from the shard's document number `first` on."""
    runs, stop = [], 0
    for name, group in itertools.groupby(inputs):
        start, stop = stop, stop + len(list(group))
        for low in range(start, stop, _LONGEST_RUN):
            part = slice(low, min(low + _LONGEST_RUN, stop))
            runs.append(Run(first + low, name, lines[part], ids[part] if any(ids[part]) else None))
    return msgspec.json.Encoder().encode_lines(runs)


class OriginsFile(NamedTuple):
    """The origins of one shard."""

    file: StoredFile
    line_offset: int

    def runs(self) -> list[Run]:
        """Their lines are without `line_offset`."""
        with _parsing(self.file):
            runs = _decoder.decode_lines(self.file.read())
            count = 0
            for run in runs:
                if run.first != count or len(run.ids or run.lines) != len(run.lines):
                    raise ValueError("its documents are out of order")
                count += len(run.lines)
        return runs

    def at(self, documents: Sequence[int]) -> list[Origin]:
        """Of some documents, by their numbers in the shard. It is quickest if those rise."""
        found, run = [], Run(0, "", ())
        data = self.file.read()
        with _parsing(self.file):
            for document in documents:
                if not 0 <= document - run.first < len(run.lines):
                    run = _run_with(data, document)
                found.append(self.origin(run, document - run.first))
        return found

    def origin(self, run: Run, index: int) -> Origin:
        name = run.ids[index] if run.ids else None
        return Origin(run.input, run.lines[index] + self.line_offset, name)


def _same_file(one: str, other: str) -> bool:
    """One path may leave out the other's leading folders."""
    pairs = zip(PurePath(one).parts[::-1], PurePath(other).parts[::-1], strict=False)
    return all(a == b for a, b in pairs)


def _run_with(data: bytes, document: int) -> Run:
    low, high = 0, len(data)
    best = _line_around(data, 0)
    while low < high:
        start, stop = _line_around(data, (low + high) // 2)
        if not (match := _FIRST.match(data[start : start + 32])):
            raise ValueError("a line does not start with its first document")
        if int(match[1]) <= document:
            best, low = (start, stop), stop
        else:
            high = start
    return _decoder.decode(data[slice(*best)])


def _line_around(data: bytes, at: int) -> tuple[int, int]:
    return data.rfind(b"\n", 0, at) + 1, data.find(b"\n", at) + 1 or len(data)


@contextlib.contextmanager
def _parsing(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, IndexError) as error:
        raise DataError(f"{file.path} is damaged: {error}. {REPAIR}") from None
