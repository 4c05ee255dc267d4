"""Files that list documents: on each line an id, or a JSON object with `id`, `input` or `line`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from tokenreel.errors import InputError, NotFoundError, require
from tokenreel.store.origins import Origin, Wanted
from tokenreel.values import convert


def read_list(path: str | os.PathLike[str]) -> list[Wanted]:
    lines = list(read_lines(path))
    is_table = Path(path).suffix.lower() in (".csv", ".tsv")
    if is_table and any(mark in line for _, line in lines[:1] for mark in ",;\t"):
        raise InputError(f"{path} has several columns. Give one id on each line, and nothing else.")
    wanted = (_entry(line, path, number) for number, line in lines)
    return list(dict.fromkeys(wanted))


def read_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, and without the spaces around it."""
    try:
        text = Path(path).read_text(encoding="utf-8")
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as that, with one entry on each line.")
    # Byte order marks may start any line, since `cat` leaves them between files.
    lines = enumerate((line.lstrip("\ufeff").strip() for line in text.split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def list_line(origin: Origin, id_is_enough: bool) -> str:
    """The line for a document: its id, or all of its origin if that would name others too."""
    name = origin.id or ""
    plain = name.isprintable() and name == name.strip() and not name.startswith(("{", "[", '"'))
    if name and plain and id_is_enough:
        return name
    return json.dumps({key: value for key, value in origin._asdict().items() if value is not None})


def as_wanted(name: object) -> Wanted:
    """The documents with an id, which may be given as a number."""
    require(
        not isinstance(name, list | tuple | set),
        f"an id is a string or a number, not {name!r:.80}.",
    )
    return Wanted(str(name).encode(errors="replace").decode())


def _entry(line: str, path: object, number: int) -> Wanted:
    if not line.startswith(("{", "[", '"')):
        return Wanted(line)
    where = f"{path}, line {number}"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, str):
        return as_wanted(value)
    given = value if isinstance(value, dict) else {}
    fields = {key: given[key] for key in Origin._fields if given.get(key) is not None}
    if "id" in fields:
        fields["id"] = as_wanted(fields["id"]).id
    elif "input" not in fields:
        raise InputError(
            f"{where} names no document. Give one id a line, or one JSON object with an `id`."
        )
    return convert(fields, Wanted, where)
