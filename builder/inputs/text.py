"""Text and source files: a document for each file, line or paragraph, or between separators.

CRLF is read as LF.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

from tokenreel.builder.inputs.records import (
    MAX_DOCUMENT_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    Blank,
    Broken,
    Doubtful,
    Record,
    bare,
)
from tokenreel.builder.inputs.streams import Line, read_lines
from tokenreel.builder.source_recipe import SourceRecipe

_BINARY = Broken("it holds NUL bytes, so it is binary, or UTF-16 that needs --encoding")
_CR_ALONE = Broken("its lines end in CR alone; convert them to LF", fatal=True)
# <|endoftext|> or <|end_of_text|> anywhere, or </s> on a line of its own. With one first character,
# it is searched for many times faster.
_USUAL_SEPARATOR = re.compile(rb"<(?:\|end_?of_?text\||(?<![^\n]<)/s(?=>\r?$))>", re.MULTILINE)
_BLOCK = 2**20


def parse_file(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    data = text.read(2**16)  # most files end here, without a buffer of the full limit
    if len(data) == 2**16:
        data += text.read(MAX_DOCUMENT_BYTES)
    if len(data) > MAX_DOCUMENT_BYTES:
        ways = "--document paragraph or line, or at a --separator"
        yield bare(1, Broken(f"{TOO_LARGE.reason}; cut it with {ways}"))
    else:
        yield _record(1, data, source)


def parse_lines(lines: Iterable[tuple[int, Line]], source: SourceRecipe) -> Iterator[Record]:
    for number, line in lines:
        if not isinstance(line, bytes):
            yield bare(number, line or TOO_LARGE)
        elif number == 1 and not line.endswith(b"\n") and b"\r" in line.rstrip():
            yield bare(number, _CR_ALONE)
        else:
            yield _record(number, _chomped(line), source)


def parse_paragraphs(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    """A paragraph is a run of lines that are not blank."""
    lines: list[bytes] = []
    first = size = 0
    for number, line in itertools.chain(read_lines(text), [(0, Blank())]):
        if isinstance(line, Blank):
            if 0 < size <= MAX_DOCUMENT_BYTES:
                yield _record(first, _chomped(b"".join(lines)), source)
            lines, size = [], 0
        elif number == 1 and line and b"\r" in line.rstrip() and not text.peek(1):
            yield bare(number, _CR_ALONE)
        elif size <= MAX_DOCUMENT_BYTES:
            first = first if size else number
            size += MAX_DOCUMENT_BYTES + 1 if line is None else len(line)
            lines.append(line or b"")
            if size > MAX_DOCUMENT_BYTES:
                yield bare(first, TOO_LARGE)


def parse_separated(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    """The line ends next to a separator belong to neither document."""
    assert source.separator
    stretches = _between(text, source.separator.encode())
    first = list(itertools.islice(stretches, 2))
    for number, data in itertools.chain(first, stretches):
        if data is None:
            yield bare(number, TOO_LARGE)
        elif document := data.lstrip(b"\r\n"):
            number += data.count(b"\n", 0, len(data) - len(document))
            record = _record(number, document.rstrip(b"\r\n"), source)
            if len(first) == 1 and isinstance(record[1], str):
                doubt = f"the file does not have the separator {source.separator!r}"
                record = bare(number, Doubtful.of(record[1], f"{doubt}, so it is one document"))
            yield record


def _between(text: io.BufferedReader, separator: bytes) -> Iterator[tuple[int, bytes | None]]:
    """Each stretch between separators, with its first line's number. None if it is too long."""
    pattern = re.compile(rb"\r?\n".join(map(re.escape, separator.split(b"\n"))))
    overlap = 2 * len(separator)
    held = bytearray()
    number = 1
    too_long = False  # what is held is the rest of a stretch that has been refused
    while block := text.read(_BLOCK):
        searched = max(len(held) - overlap, 0)
        held += block
        start = 0
        while found := pattern.search(held, max(searched, start)):
            if not too_long:
                fits = found.start() - start <= MAX_DOCUMENT_BYTES
                yield number, bytes(held[start : found.start()]) if fits else None
            number += held.count(b"\n", start, found.end())
            start = found.end()
            too_long = False
        if len(held) - start > MAX_DOCUMENT_BYTES + overlap:
            if not too_long:
                yield number, None
            number += held.count(b"\n", start, len(held) - overlap)
            start = len(held) - overlap
            too_long = True
        del held[:start]
    if not too_long:
        yield number, bytes(held) if len(held) <= MAX_DOCUMENT_BYTES else None


def _chomped(data: bytes) -> bytes:
    return data.removesuffix(b"\n").removesuffix(b"\r")


def _record(number: int, data: bytes, source: SourceRecipe) -> Record:
    if (nul := data.find(b"\0")) >= 0:
        return bare(number + data.count(b"\n", 0, nul), _BINARY)
    try:
        text = (data.replace(b"\r\n", b"\n") if b"\r" in data else data).decode()
    except UnicodeDecodeError as error:
        return bare(number + error.object.count(b"\n", 0, error.start), NOT_UTF8)
    if b"<" in data and not source.parse_special_tokens and (name := _USUAL_SEPARATOR.search(data)):
        doubt = (
            f"{name[0].decode()} is spelled out, and stays text. If it stands between documents, "
            f"build again with --separator '{name[0].decode()}' and no --document"
        )
        text = Doubtful.of(text, doubt)
    elif number == 1 and source.document != "file" and "\r" in text and "\n" not in text:
        text = Doubtful.of(text, "a CR alone does not end a line. If it should, convert it to LF")
    return bare(number, text)
