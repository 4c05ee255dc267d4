"""CSV and TSV with a header row. A record's number is the line that it starts on."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from tokenreel.builder.inputs.records import (
    MAX_DOCUMENT_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    Broken,
    Content,
    Doubtful,
    Record,
    as_text,
    bare,
    example_reader,
    no_such_key,
)
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.fields import Cell

_DELIMITERS = ",\t;|"
_NO_QUOTES = "--no-quotes (`quotes: false` in a recipe)"
_UNDECODED = re.compile("[\udc80-\udcff]")


def parse_csv(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    return _parse(text, source, ",")


def parse_tsv(text: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    return _parse(text, source, "\t")


def _parse(text: io.BufferedReader, source: SourceRecipe, usual: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    lines, before, named = _Lines(text), 0, source.delimiter
    number = 1
    needed = list(source.content_keys.values())
    paths = [field.path for field in source.named_fields]
    try:
        for header in lines:
            if re.fullmatch(r"sep=.\n", header):  # Excel's way to name the delimiter
                named = named or header[4]
            elif header.strip(f"{_DELIMITERS} \n"):
                break
            before += 1
            lines.latest.clear()
        else:
            return
        delimiter = named or _delimiter(header, usual, needed[0])
        dialect = _dialect(header, delimiter, source.quotes)
        rows = csv.reader(itertools.chain([header], lines), **dialect)
        keys = _as_asked([key.strip() for key in next(rows)], [*needed, source.id_key, *paths])
        if problem := _header_problem(keys, source):
            yield bare(before + 1, Broken(problem, fatal=True))
            return
        fields_at = [keys.index(path) if path in keys else None for path in paths]
        content = _content_reader(source, keys)
        id_at = keys.index(source.id_key) if source.id_key in keys else None
        number = before + rows.line_num + 1
        lines.latest.clear()
        for row in rows:
            if len(row) == len(keys):
                fields = [Cell(row[at]) if at is not None and row[at] else None for at in fields_at]
                name = "" if id_at is None else row[id_at]
                given = content(row) if _is_utf8(name) else NOT_UTF8
                if isinstance(given, str) and (doubt := _doubt(lines.latest, row, given, dialect)):
                    given = Doubtful.of(given, doubt)
                yield (
                    bare(number, given)
                    if given is NOT_UTF8
                    else (number, given, name or None, fields)
                )
            elif any(field.strip() for field in row):
                reason = f"it has {len(row)} fields and the header has {len(keys)}"
                if not lines.whole:
                    reason += ". It has no line end, so the file may be cut"
                yield bare(number, Broken(reason, fatal=not lines.whole))
            number = before + rows.line_num + 1
            lines.latest.clear()
    except OverflowError:
        yield bare(number, TOO_LARGE._replace(fatal=True))
    except csv.Error as error:
        reason = (
            f"the file is cut, or its quotes do not pair up ({error}). If quotes are ordinary "
            f"characters in this file, use {_NO_QUOTES}"
        )
        yield bare(number, Broken(reason, fatal=True))


def _dialect(header: str, delimiter: str, quotes: bool) -> dict[str, Any]:
    """Spaces after a delimiter are padding only if the header has them after every one."""
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    bare_header = re.sub('"[^"]*"', "x", header) if quotes else header
    cells = [cell for cell in bare_header.rstrip("\n").split(delimiter)[1:] if cell]
    padded = bool(cells) and all(cell.startswith(" ") for cell in cells)
    return {"delimiter": delimiter, "quoting": quoting, "strict": True, "skipinitialspace": padded}


def _as_asked(keys: list[str], wanted: list[str]) -> list[str]:
    """The header's keys, with those that differ from a wanted one only in case spelled as it is.

    >>> _as_asked(["ID", "Text", "text"], ["text", "id"])
    ['id', 'Text', 'text']
    """
    absent = {key.casefold(): key for key in wanted if key not in keys}
    return [key if key in wanted else absent.get(key.casefold(), key) for key in keys]


def _header_problem(keys: list[str], source: SourceRecipe) -> str | None:
    needed = source.content_keys.values()
    if missing := [key for key in needed if key not in keys]:
        return f"{no_such_key(source, missing[0], keys).reason}, or delete lines above the header"
    used = *needed, *(field.path for field in source.named_fields)
    twice = (key for key in used if keys.count(key) > 1)
    return next((f"two columns are called {key!r}; rename one" for key in twice), None)


def _doubt(lines: list[str], row: list[str], text: str, dialect: dict[str, Any]) -> str | None:
    """Why the row that these lines made may not be what the file meant."""
    delimiter = dialect["delimiter"]
    if (
        dialect["skipinitialspace"]
        and text
        and f"{delimiter}  {text.split(' ')[0]}" in _squeezed(lines[0])
    ):
        return (
            "the header has a space after each delimiter, so the spaces before this text were "
            "dropped too. If they belong to it, put the texts in quotes"
        )
    if len(lines) < 2 or len(row) < 2:
        return None
    cells = [line.split(delimiter) for line in lines]
    numbered = all(line[0].isdecimal() for line in cells)
    if all(len(line) == len(row) for line in cells) and (delimiter == "\t" or numbered):
        return (
            "a quote joins lines that each look like a row. If quotes are ordinary characters in "
            f"this file, build again with {_NO_QUOTES}"
        )
    return None


def _squeezed(line: str) -> str:
    return re.sub("  +", "  ", line)


def _content_reader(source: SourceRecipe, keys: list[str]) -> Callable[[list[str]], Content]:
    if not source.has_examples:
        at = keys.index(source.text_key)
        return lambda row: as_text(row[at], "the text") if _is_utf8(row[at]) else NOT_UTF8
    example = example_reader(source)

    def read(row: list[str]) -> Content:
        if not all(map(_is_utf8, row)):
            return NOT_UTF8
        return example({key: cell or None for key, cell in zip(keys, row, strict=True)})

    return read


def _is_utf8(cell: str) -> bool:
    return cell.isascii() or not _UNDECODED.search(cell)


def _delimiter(header: str, usual: str, text_key: str) -> str:
    """The one under which the header has the text column; failing that, the most columns."""

    def fit(delimiter: str) -> tuple[bool, int, bool]:
        keys = [key.strip() for key in next(csv.reader([header], delimiter=delimiter))]
        return text_key in _as_asked(keys, [text_key]), len(keys), delimiter == usual

    return max(_DELIMITERS, key=fit)


class _Lines(Iterator[str]):
    """Lines with any ending read as LF. Bytes that are not UTF-8 become surrogates."""

    def __init__(self, text: io.BufferedReader) -> None:
        self._file = io.TextIOWrapper(text, "utf-8", "surrogateescape")
        self.whole = True  # whether the latest line had an ending
        self.latest: list[str] = []  # those given since the caller last cleared this

    def __next__(self) -> str:
        if not (line := self._file.readline(MAX_DOCUMENT_BYTES + 2)):
            raise StopIteration
        if len(line) > MAX_DOCUMENT_BYTES + 1:
            raise OverflowError
        self.whole = line.endswith("\n")
        self.latest.append(line)
        return line

    def __del__(self) -> None:
        if not self._file.closed:
            self._file.detach()  # the stream is the caller's to close
