"""The page that shows a source's documents, by number or by id."""

import shlex
from typing import Any, NamedTuple

import numpy as np

from tokenreel.arrays import Ints, by_shard
from tokenreel.dataserver.web.forms import Fields, whole_number
from tokenreel.errors import UsageError
from tokenreel.store.array import TokenArray
from tokenreel.store.finding import find_documents
from tokenreel.store.origins import Wanted
from tokenreel.store.parts import Part
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.inspect.documents import Decoder, Document, decoder, describe_documents

_DOCUMENTS = 20  # on a page
_PREVIEW_TOKENS = 200
_MOST_TOKENS = 50_000
_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4  # tokens


class Place(NamedTuple):
    """Where a document is in a dataset."""

    source: str
    split: str
    number: int


class Shown(NamedTuple):
    """A document, and the tokens of it that the page has."""

    split: str
    document: Document
    fields: dict[str, Any]
    parts: tuple[Part, ...]
    tokens: range


def documents_page(snapshot: Snapshot, fields: Fields, values: dict[str, Any]) -> None:
    """Fills in `values` as it goes, so that a mistake leaves the forms in place."""
    source = fields.get("source", min(snapshot.info.sources))
    split = fields.get("split", "train")
    named, _, number = fields.get("first", "").strip().rpartition(":")
    if named in snapshot.info.sources:  # as the page prints one
        source = named
    else:
        number = fields.get("first", "")
    total = TokenArray.of(snapshot.split(source, split)).documents
    at = {"dataset": fields["dataset"], "source": source, "split": split}
    values |= {"at": at, "total": total, "boundaries": snapshot.info.boundaries}

    whole = "whole" in fields
    per_page = 1 if whole else _DOCUMENTS
    if wanted := fields.get("id"):
        matches = _with_id(snapshot, wanted) or _with_id(snapshot, wanted.strip())
        first = whole_number(fields.get("match", ""), "match") or 0
        count, places = len(matches), matches[first : first + per_page]
    else:
        first = whole_number(number, "From number") or 0
        if first >= total > 0:
            raise UsageError(f"“From number” is {first:,}, and the last document is {total - 1:,}.")
        count = total
        places = [Place(source, split, n) for n in range(first, total)[:per_page]]
    start = whole_number(fields.get("token", ""), "token") or 0
    length = _MOST_TOKENS if whole else _PREVIEW_TOKENS
    text = decoder(snapshot)
    values |= {
        "documents": [_shown(snapshot, place, text, start, length) for place in places],
        "first": first,
        "count": count,
        "per_page": per_page,
        "note": text.note,
    }


def _with_id(snapshot: Snapshot, wanted: str) -> list[Place]:
    return [
        Place(source, split, number)
        for (source, split), table in sorted(snapshot.tables.items())
        for number in find_documents(TokenArray.of(table), [Wanted(wanted)]).documents.tolist()
    ]


def _shown(snapshot: Snapshot, place: Place, text: Decoder, start: int, length: int) -> Shown:
    array = TokenArray.of(snapshot.split(place.source, place.split))
    numbers = np.array([place.number], np.int64)
    [document] = describe_documents(array, place.source, numbers)
    offset = int(array.document_spans(numbers)[0][0])
    start = min(start, document.tokens - 1)
    stop = min(start + length, document.tokens)

    def ends_whole(stop: int) -> bool:
        first = max(stop - _LONGEST_CHARACTER, start)
        last = array.read(np.array([offset + first]), np.array([stop - first]))
        return stop == document.tokens or not text.decode(last.tolist()).endswith(_BROKEN)

    later = range(stop, min(stop + 4 * _LONGEST_CHARACTER, document.tokens + 1))
    stop = next(filter(ends_whole, later), stop)
    parts = text.read(array, offset + start, stop - start)
    [values] = field_values(snapshot, array, numbers)
    return Shown(place.split, document, values, parts, range(start, stop))


def field_values(snapshot: Snapshot, array: TokenArray, numbers: Ints) -> list[dict[str, Any]]:
    """Each document's fields that are not null. Without pyarrow, there are none."""
    found: list[dict[str, Any]] = [{} for _ in numbers]
    if not (types := snapshot.field_types):
        return found
    try:
        from tokenreel.store.field_files import read_fields
    except ImportError:
        return [{"fields": "install tokenreel[build] on the server to see them"} for _ in numbers]
    stored = array.stored
    if stored is not array:
        numbers = stored.document_at(array.stored_starts(numbers))
    for shard, where, own in by_shard(stored.document_starts, numbers):
        count = int(stored.document_starts[shard + 1] - stored.document_starts[shard])
        for name, column in read_fields(stored.shards[shard], types, count).items():
            for index, number in zip(where.tolist(), own.tolist(), strict=True):
                if (value := column[number].as_py()) is not None:
                    found[index][name] = value
    return found


def quarantine_command(dataset: str, document: Document) -> str:
    name = shlex.quote(f"{document.source}:{document.number}")
    flags = f"--server HOST:PORT --state RUN --quarantine {name}"
    return f"tokenreel amend {shlex.quote(dataset)} {flags}"
