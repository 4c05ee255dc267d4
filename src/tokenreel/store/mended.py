"""Counts the cached files that fail a check, and so are fetched or derived again."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Literal

Kind = Literal["cache", "index"]

listeners: list[Callable[[Kind], None]] = []


def note_damage(kind: Kind, what: object) -> None:
    logging.getLogger("tokenreel").warning("the cached %s failed a check, and is made again", what)
    for listener in listeners:
        listener(kind)


def discard_damaged(kind: Kind, *paths: str | os.PathLike[str]) -> None:
    """Delete a file, or its pieces. Of all who find it damaged, only the first counts it."""
    deleted = []
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
            deleted.append(path)
    if deleted:
        note_damage(kind, deleted[0])
