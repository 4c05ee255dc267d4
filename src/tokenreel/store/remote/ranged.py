"""A file in a bucket, read from the cache where that has it, and otherwise by range."""

import concurrent.futures
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from tokenreel.arrays import ceil_div
from tokenreel.errors import DataError, NotFoundError
from tokenreel.store.manifest import File
from tokenreel.store.mended import discard_damaged
from tokenreel.store.ranges.pread import read_parts
from tokenreel.store.ranges.stored import Access, Parts, StoredFile
from tokenreel.store.remote.cache import PIECE, Cache
from tokenreel.store.remote.fetching import fetch_of, fetch_soon
from tokenreel.store.remote.requests import request_range
from tokenreel.store.watch import Watched

_NEAR = 2**13  # ranges with no more than this between them are one request
_PATIENCE = 2  # seconds of waiting for a piece that is on its way
_FIX = "Push a good copy with --force."


class RangedFile(StoredFile):
    """A piece is cached when it is announced or, with `kept`, whenever it is read."""

    def __init__(self, cache: Cache, url: str, file: File, kept: bool) -> None:
        self.path = f"{url}/{file.path}"
        self.size = file.size
        self.sha256 = file.sha256
        self.access = Access.DISTANT
        self.checksums = None
        self._cache = cache
        self._place = url, file.path
        self._kept = kept

    @property
    def piece_size(self) -> int:
        return min(self.size, PIECE)

    def read_into(self, parts: Parts) -> None:
        self.request(parts)()

    def request(self, parts: Parts) -> Callable[[], None]:
        absent: list[tuple[int, memoryview]] = []
        coming = []
        for piece, own in _by_piece(parts).items():
            if self._from_cache(piece, own):
                continue
            if self._kept:
                self.fetch_soon(piece, before=0)
            if fetch := fetch_of(self._cache, self._name(piece)):
                coming.append((fetch, piece, own))
            else:
                absent += own
        asked = self._ask(absent)
        deadline = time.monotonic() + _PATIENCE

        def finish() -> None:
            late: list[tuple[int, memoryview]] = []
            for fetch, piece, own in coming:
                concurrent.futures.wait([fetch], max(deadline - time.monotonic(), 0))
                if not self._from_cache(piece, own):
                    late += own
            for receive in asked + self._ask(late):
                receive()

        return finish

    def fetch_soon(self, piece: int, before: int) -> bool:
        span = self._span(piece)

        def blocks() -> Iterator[bytes]:
            yield self._received(request_range(*self._place, span.start, span.stop), len(span))

        return fetch_soon(self._cache, self._name(piece), len(span), blocks, before)

    def forget(self) -> None:
        names = map(self._name, range(ceil_div(self.size, PIECE)))
        discard_damaged("cache", *(self._cache.folder / name for name in names))

    def mismatch(self) -> DataError:
        other = f", or else {self.checksums.file.path} is" if self.checksums else ""
        return DataError(f"{self.path} is damaged{other}: a block has the wrong checksum. {_FIX}")

    def _name(self, piece: int) -> str:
        return f"{self.sha256}-{piece}"

    def _span(self, piece: int) -> range:
        return range(piece * PIECE, min((piece + 1) * PIECE, self.size))

    def _from_cache(self, piece: int, parts: Parts) -> bool:
        span = self._span(piece)
        try:
            if not (file := self._cache.open(self._name(piece), len(span))):
                return False
            with file, Watched(file.name):
                return read_parts(file.fileno(), -span.start, parts)
        except OSError:  # the bucket has it too
            return False

    def _ask(self, parts: Parts) -> list[Callable[[], None]]:
        """For each request that is made, what waits for it and fills its parts."""

        def receive(reply: concurrent.futures.Future[Any], span: range, own: Parts) -> None:
            data = memoryview(self._received(reply, len(span)))
            for start, memory in own:
                memory[:] = data[start - span.start :][: len(memory)]

        return [
            functools.partial(
                receive, request_range(*self._place, span.start, span.stop), span, own
            )
            for span, own in _joined(parts)
        ]

    def _received(self, reply: concurrent.futures.Future[Any], size: int) -> Any:
        try:
            data = reply.result()
        except NotFoundError:
            raise DataError(f"{self.path} is missing. Push the dataset again.") from None
        if len(data) != size:
            raise DataError(f"{self.path} is shorter than it should be. {_FIX}")
        return data


def _by_piece(parts: Parts) -> dict[int, list[tuple[int, memoryview]]]:
    """The parts, cut at the edges of pieces."""
    found: dict[int, list[tuple[int, memoryview]]] = {}
    for start, memory in parts:
        while memory:
            piece, inside = divmod(start, PIECE)
            found.setdefault(piece, []).append((start, memory[: PIECE - inside]))
            start += PIECE - inside
            memory = memory[PIECE - inside :]
    return found


def _joined(parts: Parts) -> list[tuple[range, list[tuple[int, memoryview]]]]:
    """Spans of up to a piece that cover the parts, each with those that it has."""
    spans: list[tuple[range, list[tuple[int, memoryview]]]] = []
    for start, memory in sorted(parts, key=lambda part: part[0]):
        span = range(start, start + len(memory))
        own: list[tuple[int, memoryview]] = []
        if spans and start <= spans[-1][0].stop + _NEAR and span.stop <= spans[-1][0].start + PIECE:
            earlier, own = spans.pop()
            span = range(earlier.start, max(earlier.stop, span.stop))
        own.append((start, memory))
        spans.append((span, own))
    return spans
