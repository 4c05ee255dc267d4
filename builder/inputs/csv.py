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
    Record,
    as_text,
    bare,
    example_reader,
    no_such_key,
)
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.fields import Cell

_DELIMITERS = ",\t;|"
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
    try:
        for header in lines:
            if re.fullmatch(r"sep=.\n", header):  # Excel's way to name the delimiter
                named = named or header[4]
            elif header.strip(f"{_DELIMITERS} \n"):
                break
            before += 1
        else:
            return
        delimiter = named or _delimiter(header, usual, needed[0])
        quoting: Any = csv.QUOTE_MINIMAL if source.quotes else csv.QUOTE_NONE
        rows = csv.reader(
            itertools.chain([header], lines),
            delimiter=delimiter,
            quoting=quoting,
            strict=True,
            skipinitialspace=f"{delimiter} " in header,
        )
        keys = [key.strip() for key in next(rows)]
        if missing := [key for key in needed if key not in keys]:
            reason = no_such_key(source, missing[0], keys).reason
            yield bare(
                before + 1, Broken(f"{reason}, or delete lines above the header", fatal=True)
            )
            return
        paths = [field.path for field in source.named_fields]
        for key in (*needed, *paths):
            if keys.count(key) > 1:
                reason = f"two columns are called {key!r}; rename one"
                yield bare(before + 1, Broken(reason, fatal=True))
                return
        fields_at = [keys.index(path) if path in keys else None for path in paths]
        content = _content_reader(source, keys)
        id_at = keys.index(source.id_key) if source.id_key in keys else None
        number = before + rows.line_num + 1
        for row in rows:
            if len(row) == len(keys):
                fields = [Cell(row[at]) if at is not None and row[at] else None for at in fields_at]
                name = "" if id_at is None else row[id_at]
                given = content(row) if _is_utf8(name) else NOT_UTF8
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
    except OverflowError:
        yield bare(number, TOO_LARGE._replace(fatal=True))
    except csv.Error as error:
        reason = (
            f"the file is cut, or its quotes do not pair up ({error}). If quotes are ordinary "
            "characters in this file, set `quotes: false` in a recipe"
        )
        yield bare(number, Broken(reason, fatal=True))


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
        return text_key in keys, len(keys), delimiter == usual

    return max(_DELIMITERS, key=fit)


class _Lines(Iterator[str]):
    """Lines with any ending read as LF. Bytes that are not UTF-8 become surrogates."""

    def __init__(self, text: io.BufferedReader) -> None:
        self._file = io.TextIOWrapper(text, "utf-8", "surrogateescape")
        self.whole = True  # whether the latest line had an ending

    def __next__(self) -> str:
        if not (line := self._file.readline(MAX_DOCUMENT_BYTES + 2)):
            raise StopIteration
        if len(line) > MAX_DOCUMENT_BYTES + 1:
            raise OverflowError
        self.whole = line.endswith("\n")
        return line

    def __del__(self) -> None:
        if not self._file.closed:
            self._file.detach()  # the stream is the caller's to close
