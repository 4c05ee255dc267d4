"""Pieces of the messages that people read."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name."""
    names = sorted(known)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {listed(names, most=30)}." if names else "There are none."


def wrong_choice(name: str, value: object, choices: Iterable[object]) -> str:
    """The end of an error message about one of a few choices.

    >>> wrong_choice("layout", "pack", ["packed", "bestfit"])
    "layout cannot be 'pack'. Did you mean 'packed'? Choose from: packed, bestfit."
    """
    names = list(map(str, choices))
    near = difflib.get_close_matches(str(value).lower(), names, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return f"{name} cannot be {value!r}.{guess} Choose from: {', '.join(names)}."


def listed(items: Iterable[str], most: int = 8) -> str:
    names = list(items)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """Text from a corpus or a file name, with no control character left for a terminal to obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def file_name(path: str | os.PathLike[str]) -> str:
    r"""A path as valid text, with escapes for the bytes that are not UTF-8.

    >>> print(file_name(os.fsdecode(b"caf\xe9.txt")))
    caf\xe9.txt
    """
    return os.fsencode(path).decode(errors="backslashreplace")


def amount(count: float, units: Sequence[str] = ("", "K", "M", "B", "T")) -> str:
    """A count in about three digits: 950, 12.3M."""
    power = next(power for power in range(4, -1, -1) if count >= 1000**power or not power)
    return f"{count / 1000**power:.{1 if power else 0}f}{units[power]}"


def size(count: float) -> str:
    return amount(count, (" bytes", " KB", " MB", " GB", " TB"))
