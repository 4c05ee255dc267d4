"""JSON Lines, and JSON that spreads over lines: an array, or one value after another."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tokenreel.builder.inputs.records import (
    MAX_DOCUMENT_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    Blank,
    Broken,
    Record,
    bare,
    record_reader,
)
from tokenreel.builder.inputs.streams import Line
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.wording import listed

_SPREAD = re.compile(rb"\s*(\[\s*([\"{\]]|null|$)|\{[ \t\r]*\n\s*\"(?:[^\"\\\n]|\\.)*\"\s*:)")
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = msgspec.json.Decoder().decode
_lenient = json.JSONDecoder(strict=False)  # NaN, lone surrogates, and raw tabs in strings


def is_spread(text: io.BufferedReader) -> bool:
    return bool(_SPREAD.match(text.peek(4096)))


def parse_lines(lines: Iterable[tuple[int, Line]], source: SourceRecipe) -> Iterator[Record]:
    record = record_reader(source)
    for number, line in lines:
        if not isinstance(line, bytes):
            yield bare(number, line or Broken(TOO_LARGE.reason + _if_wrapped(number)))
            continue
        try:
            value = _decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError):
            value = _second_look(line)
            if isinstance(value, Broken | Blank):
                yield bare(number, value)
                continue
        yield record(number, value)


def _second_look(line: bytes) -> Any:
    try:
        text = line.decode("utf-8-sig").strip()  # `cat` leaves byte order marks between files
        return _lenient.decode(text) if text else Blank()
    except UnicodeDecodeError:
        problem = NOT_UTF8
    except (ValueError, RecursionError) as error:
        problem = Broken(f"it is not valid JSON ({_said(error)})")
    if line.endswith(b"\n"):
        return problem
    if b"}\r" in line.rstrip():
        return Broken("its lines end in CR alone; convert them to LF", fatal=True)
    return Broken(
        f"{problem.reason}. It is the last line and has no line end, so the file may be cut: "
        "fetch it again, or mend or delete that line",
        fatal=True,
    )


def parse_spread(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    """Records are numbered by row. Nothing after a syntax error can be trusted."""
    record, scanner, number = record_reader(source), _Scanner(text), 0
    try:
        for value in _values(scanner, source):
            number += 1
            yield record(number, value)
    except LookupError as error:
        yield bare(number + 1, Broken(error.args[0], fatal=True))
    except UnicodeDecodeError:
        yield bare(number + 1, NOT_UTF8._replace(fatal=True))
    except OverflowError:
        reason = f"{TOO_LARGE.reason}, or is not valid JSON{_if_wrapped(number + 1)}"
        yield bare(number + 1, Broken(reason, fatal=True))
    except (ValueError, RecursionError) as error:
        reason = f"the file is cut, or is not valid JSON at line {scanner.line} ({_said(error)})"
        yield bare(number + 1, Broken(reason, fatal=True))


def _if_wrapped(number: int) -> str:
    return ". If it holds the records, name their key with --records-key" if number == 1 else ""


def _values(scanner: "_Scanner", source: SourceRecipe) -> Iterator[Any]:
    if source.records_key:
        while scanner.peek():
            yield from _inside(scanner, source.records_key.removeprefix("."), source.text_key)
    elif scanner.peek() == "[":
        yield from (scanner.value() for _ in scanner.members())
        if scanner.peek():
            raise ValueError("more follows the array; a line must be an object or a string")
    else:
        while scanner.peek():
            yield scanner.value()


def _inside(scanner: "_Scanner", path: str, text_key: str) -> Iterator[Any]:
    """The values of the list or object at a dotted path in the next value."""
    if scanner.peek() not in (("{",) if path else ("{", "[")):
        scanner.value()
        raise LookupError("--records-key must lead through objects to a list or an object")
    keys: list[str] = []
    found = not path
    for key in scanner.members():
        if not path and key == text_key:
            raise LookupError(
                f"what --records-key names has the key {key!r}, so it is one record, or a table's "
                f"columns. Add .{key} to it, and for one record, give that as --text-key instead"
            )
        if not path:
            yield scanner.value()
        elif f"{path}.".startswith(f"{key}."):
            found = True
            yield from _inside(scanner, path[len(key) + 1 :], text_key)
        else:
            keys = [*keys, repr(key)][:20]
            scanner.skip()
    if not found:
        raise LookupError(f"there is no key {path!r} (found: {listed(keys)}); set --records-key")


def _said(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)


class _Scanner:
    """Reads JSON values from a stream, holding little more than one at a time."""

    def __init__(self, text: io.BufferedReader) -> None:
        self._stream, self._decoder = text, codecs.getincrementaldecoder("utf-8")()
        self._text, self._at, self._lines_before = "", 0, 0

    @property
    def line(self) -> int:
        return self._lines_before + self._text.count("\n", 0, self._at) + 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _lenient.raw_decode(self._text, self._at)
                if end < len(self._text) - 2 or not self._read_more():  # a number may go on
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not (unfinished and self._read_more()):
                    self._at = error.pos
                    raise

    def members(self) -> Iterator[str]:
        """Goes through a list or an object. It gives each key, and the caller takes the value."""
        closing = "]" if self.peek() == "[" else "}"
        self._at += 1
        mark = self.peek()
        while mark != closing:
            yield self._key() if closing == "}" else ""
            if (mark := self.peek()) not in (",", closing):
                raise ValueError("expected a comma or a closing bracket")
            self._at += mark == ","
        self._at += 1

    def skip(self) -> None:
        """Pass a value, which may be far larger than a record."""
        if self.peek() not in ("[", "{"):
            self.value()
            return
        for _ in self.members():
            self.value()

    def _key(self) -> str:
        key = self.value()
        if not isinstance(key, str) or self.peek() != ":":
            raise ValueError("expected a key and a colon")
        self._at += 1
        return key

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_DOCUMENT_BYTES:
            raise OverflowError
        data = self._stream.read(max(held, 2**18))
        more = self._decoder.decode(data, final=not data)
        if data:
            self._lines_before = self.line - 1
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(data)
