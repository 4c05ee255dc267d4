"""The file of passages that a search reads, and the list of documents that it gives."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tokenreel.curate.documents import Documents
from tokenreel.curate.search.search import FoundDocument
from tokenreel.errors import InputError, require
from tokenreel.store.finding import find_documents
from tokenreel.store.lists import list_line, read_lines
from tokenreel.store.origins import Origin, Wanted
from tokenreel.wording import listed

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_passages(path: Path, key: str) -> dict[int, str]:
    """By line. A line of JSON Lines is a string, or an object that has one under `key`."""
    require(
        path.suffix.lower() not in (".csv", ".tsv", ".parquet"),
        f"{path} is a table. Give a passage on each line, as text or as JSON Lines: `tokenreel "
        "query --out` can write those from it.",
    )
    passages = dict(read_lines(path))
    if path.suffix.lower() in _JSON_LINES:
        passages = {n: _in_json(line, key, f"{path}, line {n}") for n, line in passages.items()}
    if not passages:
        raise InputError(f"{path} has no passages. Give one on each line.")
    return passages


def list_lines(documents: Documents, found: Sequence[FoundDocument]) -> Iterator[str]:
    """What `--exclude-ids` and `--quarantine` take. An id that others have too is not enough."""
    ids = list({one.id: None for one in found if one.id is not None})
    holders = find_documents(documents.array, list(map(Wanted, ids)))
    firsts = {
        (p.source, str(p.split)): at
        for p, at in zip(documents.parts, documents.row_starts, strict=False)
    }
    others = ~np.isin(
        holders.documents, [firsts[one.source, one.split] + one.number for one in found]
    )
    shared = {ids[name] for name in holders.names[others].tolist()}
    lines = (list_line(Origin(one.input, one.line, one.id), one.id not in shared) for one in found)
    return iter(dict.fromkeys(lines))


def _in_json(line: str, key: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        raise InputError(f"{where} is not JSON. Give one whole value on each line.") from None
    if isinstance(value, dict):
        if key not in value:
            raise InputError(
                f"{where} has no key {key!r} (found: {listed(value)}). Set --text-key."
            )
        value = value[key]
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{where} has no text to find. Mend or delete that line.")
    return value
