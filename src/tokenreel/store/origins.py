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
from tokenreel.store.ranges.stored import StoredFile

_LONGEST_RUN = 1024
_FIRST = re.compile(rb'\{"first":(\d+)')


class Origin(NamedTuple):
    """The record that a document was made from."""

    input: str
    line: int  # or row, counted from 1
    id: str | None


class Wanted(NamedTuple):
    """Documents with an id, or else from an input, at one line or at any."""

    id: str | None
    input: str | None
    line: int | None

    def __str__(self) -> str:
        if self.input is None:
            return f"have the id {self.id!r}"
        return f"come from {self.input}" + ("" if self.line is None else f", line {self.line}")


class _Run(msgspec.Struct, omit_defaults=True):
    first: int
    input: str
    lines: Sequence[int]
    ids: Sequence[str | None] | None = None

    def origin(self, index: int, line_offset: int) -> Origin:
        name = self.ids[index] if self.ids else None
        return Origin(self.input, self.lines[index] + line_offset, name)


_decoder = msgspec.json.Decoder(_Run)


def encode_origins(
    first: int, inputs: Sequence[str], lines: Sequence[int], ids: Sequence[str | None]
) -> bytes:
    """The lines for consecutive documents, from the shard's document number `first` on."""
    runs, stop = [], 0
    for name, group in itertools.groupby(inputs):
        start, stop = stop, stop + len(list(group))
        for low in range(start, stop, _LONGEST_RUN):
            part = slice(low, min(low + _LONGEST_RUN, stop))
            runs.append(_Run(first + low, name, lines[part], ids[part] if any(ids[part]) else None))
    return msgspec.json.Encoder().encode_lines(runs)


def read_origins(file: StoredFile, line_offset: int) -> list[Origin]:
    origins: list[Origin] = []
    with _parsing(file):
        for run in _decoder.decode_lines(file.read()):
            if run.first != len(origins):
                raise ValueError("its documents are out of order")
            origins += (run.origin(i, line_offset) for i in range(len(run.lines)))
    return origins


def origins_at(file: StoredFile, line_offset: int, documents: Sequence[int]) -> list[Origin]:
    found, run = [], _Run(0, "", ())
    data = file.read()
    with _parsing(file):
        for document in documents:
            if not 0 <= document - run.first < len(run.lines):
                run = _run_with(data, document)
            found.append(run.origin(document - run.first, line_offset))
    return found


def matches(file: StoredFile, line_offset: int, wanted: Wanted) -> Iterator[int]:
    """The numbers of the matching documents. Only lines with the right bytes are parsed."""
    encode, stop = msgspec.json.encode, 0
    needle = encode(wanted.id) if wanted.input is None else encode(PurePath(wanted.input).name)[1:]
    data = file.read()
    with _parsing(file):
        while (at := data.find(needle, stop)) >= 0:
            start, stop = _line_around(data, at)
            run = _decoder.decode(data[start:stop])
            if wanted.input is None:
                yield from _numbered(run.ids or (), wanted.id, run.first)
            elif _same_file(run.input, wanted.input):
                if wanted.line is None:
                    yield from range(run.first, run.first + len(run.lines))
                else:
                    yield from _numbered(run.lines, wanted.line - line_offset, run.first)


def _numbered(values: Sequence[object], wanted: object, first: int) -> list[int]:
    return (
        [i for i, value in enumerate(values, first) if value == wanted] if wanted in values else []
    )


def _same_file(one: str, other: str) -> bool:
    """One path may leave out the other's leading folders."""
    pairs = zip(PurePath(one).parts[::-1], PurePath(other).parts[::-1], strict=False)
    return all(a == b for a, b in pairs)


def _run_with(data: bytes, document: int) -> _Run:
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
