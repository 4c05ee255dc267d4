"""The table of input formats, and the one way to read all of a file's records."""

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from tokenreel.builder.inputs import csv, json, text
from tokenreel.builder.inputs.records import Broken, Input, Record, bare
from tokenreel.builder.inputs.signatures import LFS_POINTER
from tokenreel.builder.inputs.streams import (
    COMPRESSED_SUFFIXES,
    Line,
    NotData,
    open_text,
    read_lines,
)
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError

_TEXT = """txt text md markdown rst tex adoc org html htm xml css scss sql sh bash zsh ps1 py pyi
pyx c h cc cpp cxx hpp cu cuh rs go java kt scala swift m cs js jsx mjs ts tsx vue rb php pl pm lua
r jl hs ml ex exs erl clj lisp dart zig f90 asm s v proto cmake toml yaml yml ini cfg"""
_SUFFIXES = {
    "json": ("json", "jsonl", "ndjson", "jsonlines", "ldjson"),
    "parquet": ("parquet", "parq", "pq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "csv": ("csv", "tsv", "tab"),
    "text": tuple(_TEXT.split()),
}
_FORMATS = {f".{suffix}": name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_STORED_AS_IS = ("parquet", "arrow")

LineParser = Callable[[Iterable[tuple[int, Line]], SourceRecipe], Iterator[Record]]
StreamParser = Callable[[io.BufferedReader, SourceRecipe], Iterator[Record]]


class Parser(NamedTuple):
    """Exactly one is set. A line parser yields one item a line, so its file can be cut at any."""

    lines: LineParser | None = None
    stream: StreamParser | None = None


def format_of(name: str) -> str | None:
    return _FORMATS.get(_suffix(name))


def choose_parser(input: Input, stream: io.BufferedReader, source: SourceRecipe) -> Parser:
    if input.format == "json":
        spread = source.records_key or json.is_spread(stream)
        return Parser(stream=json.parse_spread) if spread else Parser(json.parse_lines)
    if input.format == "csv":
        return Parser(
            stream=csv.parse_tsv if _suffix(input.name) in (".tsv", ".tab") else csv.parse_csv
        )
    if source.has_examples:
        raise InputError(
            f"{input.name} is plain text, with no keys for {min(source.content_keys)} to name. "
            "Leave it out, or name its --format."
        )
    if source.separator:
        return Parser(stream=text.parse_separated)
    if source.document == "line":
        return Parser(text.parse_lines)
    return Parser(stream=text.parse_file if source.document == "file" else text.parse_paragraphs)


def read_records(input: Input, source: SourceRecipe) -> Iterator[Record]:
    if input.format in _STORED_AS_IS:
        from tokenreel.builder.inputs import tables

        yield from (tables.read_parquet if input.format == "parquet" else tables.read_arrow)(
            input, source
        )
        return
    try:
        with open_text(input, source.encoding) as (stream, _):
            yield from parse(choose_parser(input, stream, source), stream, source)
    except NotData as error:  # in a folder of code, an archive is one more file to skip
        if error.what == LFS_POINTER or not is_one_document(input, source):
            raise
        yield bare(1, Broken(f"it is {error.what}"))


def is_one_document(input: Input, source: SourceRecipe) -> bool:
    return input.format == "text" and source.document == "file" and not source.separator


def is_compressed(input: Input) -> bool:
    return input.name.lower().endswith(COMPRESSED_SUFFIXES)


def parse(parser: Parser, stream: io.BufferedReader, source: SourceRecipe) -> Iterator[Record]:
    if parser.lines:
        return parser.lines(read_lines(stream), source)
    assert parser.stream
    return parser.stream(stream, source)


def place(input: Input, number: int) -> str:
    """Where a record is, for a message."""
    word = "row" if input.format in _STORED_AS_IS else "line"
    if input.format == "json" and _suffix(input.name) == ".json":
        word = "line or row"  # which one depends on the content
    return f"{input.name}, {word} {number}"


def _suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix
