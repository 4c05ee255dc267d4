"""Tells a read that is stuck from work that is slow. No result depends on this.

Each call that can hang is made inside `Watched`, and long work is done inside `working`. Both are
filed under the `subject` of their thread, so that one dataset is not blamed for another.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Self, TypeVar

T = TypeVar("T")

STUCK_SECONDS = 10.0  # for one call to a file system, or one request to a bucket

NOBODY = "/"  # the subject of what no one waits for, which is therefore never stuck

subject: ContextVar[str] = ContextVar("subject", default="")

_reads: set["Watched"] = set()
_work: dict[object, tuple[str, str]] = {}  # each a subject, and what is being done


def on_behalf_of(about: str, call: Callable[[], T]) -> T:
    token = subject.set(about)
    try:
        return call()
    finally:
        subject.reset(token)


class Watched:
    """Stands around one call that reads `path`, and perhaps `others` more files.

    >>> with Watched("a.tokens"):
    ...     print(stuck(seconds=0))
    ['reading a.tokens has made no progress for 0 s']
    """

    __slots__ = ("others", "path", "since", "subject")

    def __init__(self, path: object, others: int = 0) -> None:
        self.path = path
        self.others = others

    def __enter__(self) -> Self:
        self.since = time.monotonic()
        self.subject = subject.get()
        _reads.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _reads.discard(self)

    def each(self, parts: Iterable[T]) -> Iterator[T]:
        """For a long call that gives its result in parts. Each counts as progress."""
        for part in parts:
            self.since = time.monotonic()
            yield part

    def __str__(self) -> str:
        others = f" and {self.others:,} more files" if self.others else ""
        seconds = time.monotonic() - self.since
        return f"reading {self.path}{others} has made no progress for {seconds:.0f} s"


def stuck(about: str | None = None, seconds: float = STUCK_SECONDS) -> list[str]:
    """The reads that have been under way for this long, oldest first: one subject's, or all."""
    before = time.monotonic() - seconds
    awaited = (read for read in _reads.copy() if read.subject != NOBODY)
    found = (read for read in awaited if read.since <= before and about in (None, read.subject))
    return list(map(str, sorted(found, key=lambda read: read.since)))


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    key = object()
    _work[key] = subject.get(), what
    try:
        yield
    finally:
        _work.pop(key, None)


def work_on(about: str) -> str:
    """The long work that a subject has under way, if any."""
    return next((what for own, what in _work.copy().values() if own == about), "")


os.register_at_fork(after_in_child=_reads.clear)
os.register_at_fork(after_in_child=_work.clear)
