"""Text and source files: a document for each file, line or paragraph. CRLF is read as LF."""

import io
from collections.abc import Iterable, Iterator

from tokenreel.builder.inputs.records import (
    MAX_DOCUMENT_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    Blank,
    Broken,
    Record,
    bare,
)
from tokenreel.builder.inputs.streams import read_lines
from tokenreel.builder.source_recipe import SourceRecipe

_BINARY = Broken("it holds NUL bytes, so it is binary, or UTF-16 that needs --encoding")


def parse_file(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    data = text.read(2**16)  # most files end here, without a buffer of the full limit
    if len(data) == 2**16:
        data += text.read(MAX_DOCUMENT_BYTES)
    if len(data) > MAX_DOCUMENT_BYTES:
        yield bare(1, Broken(f"{TOO_LARGE.reason}; cut it with --document paragraph or line"))
    else:
        yield _record(1, data)


def parse_lines(lines: Iterable[bytes | None], source: SourceRecipe) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line is None:
            yield bare(number, TOO_LARGE)
        elif line.isspace():
            yield bare(number, Blank.LINE)
        elif number == 1 and not line.endswith(b"\n") and b"\r" in line.rstrip():
            yield bare(number, Broken("its lines end in CR alone; convert them to LF", fatal=True))
        else:
            yield _record(number, _chomped(line))


def parse_paragraphs(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    """A paragraph is a run of lines that are not blank."""
    lines: list[bytes] = []
    first = size = 0
    for number, line in enumerate(_then_blank(read_lines(text)), 1):
        if line is not None and line.isspace():
            if 0 < size <= MAX_DOCUMENT_BYTES:
                yield _record(first, _chomped(b"".join(lines)))
            lines, size = [], 0
        elif size <= MAX_DOCUMENT_BYTES:
            first = first if size else number
            size += MAX_DOCUMENT_BYTES + 1 if line is None else len(line)
            lines.append(line or b"")
            if size > MAX_DOCUMENT_BYTES:
                yield bare(first, TOO_LARGE)


def _then_blank(lines: Iterable[bytes | None]) -> Iterator[bytes | None]:
    yield from lines
    yield b"\n"


def _chomped(data: bytes) -> bytes:
    return data.removesuffix(b"\n").removesuffix(b"\r")


def _record(number: int, data: bytes) -> Record:
    if (nul := data.find(b"\0")) >= 0:
        return bare(number + data.count(b"\n", 0, nul), _BINARY)
    try:
        return bare(number, (data.replace(b"\r\n", b"\n") if b"\r" in data else data).decode())
    except UnicodeDecodeError as error:
        return bare(number + error.object.count(b"\n", 0, error.start), NOT_UTF8)
