"""Objects under a URL. A request that fails for a passing reason is made again."""

import contextlib
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from tokenreel.errors import AccessError, NotFoundError, Outage, TokenreelError, UsageError
from tokenreel.store.remote.stores import (
    Expired,
    Faltering,
    forget_stores,
    is_cloud_website,
    split_url,
    store_at,
    translating,
)
from tokenreel.store.watch import Watched

T = TypeVar("T")

_BLOCK = 2**24
_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss", "http", "https")
_RETRY_VARIABLE = "TOKENREEL_RETRY_SECONDS"
_LONGEST_PAUSE = 30
_QUIET_SECONDS = 10  # of trying again, before that is logged
HASTY = 2.0  # seconds of trying again, where something else will do so after that

_reached: set[str] = set()  # the buckets and hosts that have answered this process
_private: set[str] = set()  # the web hosts that turned out to need credentials


class Listed(NamedTuple):
    """What a listing says of an object."""

    size: int
    stamp: str  # changes when the content does


class Bucket:
    """The objects under one URL. Failed requests are made again for `patience` seconds.

    A store that has never answered gets no such time, since its address may be wrong, unless the
    caller knows that it has been `reached`.
    """

    def __init__(self, url: str, patience: float | None = None, reached: bool = False) -> None:
        self.url = url.rstrip("/")
        self._top = split_url(self.url)[0]
        self._patience = _usual_patience() if patience is None else patience
        self._reached = reached
        if self.url.partition("://")[0] not in _SCHEMES:
            raise UsageError(f"cannot use {url}. Give a path, or an s3, gs, az or https URL.")

    def __str__(self) -> str:
        return self.url

    def list(self, folder: str = "", prefix: str = "") -> dict[str, Listed]:
        """The objects under a folder whose paths in it have a prefix, by path from the URL."""
        start = f"{folder}/{prefix}" if folder else prefix
        in_order = not self._top.endswith("--x-s3")  # a directory bucket lists in no order

        def call(store: Any, watched: Watched) -> dict[str, Listed]:
            after = _just_before(start) if prefix and in_order else ""
            # After the folder's own name, SeaweedFS lists nothing.
            inside = len(after) > len(folder)
            pages = store.list(folder or None, offset=after if inside else None, chunk_size=1000)
            metas: Iterator[Any] = itertools.chain.from_iterable(watched.each(pages))
            if prefix and in_order:
                metas = itertools.takewhile(lambda m: m["path"][: len(start)] <= start, metas)
            return _by_path(meta for meta in metas if meta["path"].startswith(start))

        return self._call(folder, call)

    def children(self, folder: str = "") -> tuple[dict[str, Listed], tuple[str, ...]]:
        """The objects and the folders directly in a folder, by their paths from the URL."""
        found = self._call(folder, lambda store, _: store.list_with_delimiter(folder or None))
        folders = tuple(name.rstrip("/") for name in found["common_prefixes"])
        return _by_path(found["objects"]), folders

    def find(self, path: str) -> Listed | None:
        with contextlib.suppress(NotFoundError):
            return _listed(self._get(path, lambda store, _: store.head(path)))
        return None

    def read(self, path: str, start: int, stop: int, stamp: str | None = None) -> bytes:
        """With `stamp`, an object that has changed is refused."""

        def call(store: Any, watched: Watched) -> bytes:
            reply = store.get(path, options={"range": (start, stop)})
            if stamp and _listed(reply.meta).stamp != stamp:
                raise NotFoundError(f"{self.url}/{path} was replaced while being read.")
            return b"".join(watched.each(reply.stream(min_chunk_size=2**20)))

        return self._get(path, call)

    def blocks(self, path: str, size: int) -> Iterator[bytes]:
        return (self.read(path, at, min(at + _BLOCK, size)) for at in range(0, size, _BLOCK))

    def write(self, path: str, blocks: Callable[[], Iterable[bytes]], size: int) -> None:
        """The object appears whole, or, if `blocks` raises, not at all."""
        raised: list[Exception] = []

        def recorded() -> Iterator[bytes]:
            try:
                yield from blocks()
            except Exception as error:
                raised.append(error)
                raise

        def call(store: Any, _: Watched) -> None:
            try:
                if size <= _BLOCK:
                    store.put(path, b"".join(recorded()), use_multipart=False)
                else:
                    store.put(path, recorded(), chunk_size=_BLOCK, max_concurrency=2)
            except Exception:
                if not raised:
                    raise

        self._call(path, call)
        if raised:
            raise raised[0]

    def create(self, path: str, data: bytes) -> bool:
        """Write a small object unless there is one. Gives whether it now has this content."""
        with contextlib.suppress(FileExistsError):
            self._call(path, lambda store, _: store.put(path, data, mode="create"))
            return True
        found = self.find(path)  # the first attempt may have landed, with its reply lost
        return found is not None and self.read(path, 0, found.size) == data

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call(path, lambda store, _: store.delete(path))

    def _get(self, path: str, call: Callable[[Any, Watched], T]) -> T:
        """A web URL is tried as a browser would, and only then with a cloud's credentials."""
        if self._top in _private or not is_cloud_website(self.url):
            return self._call(path, call)
        try:
            return self._call(path, call, public=True)
        except Outage:
            raise
        except TokenreelError as refusal:
            try:
                return self._call(path, call)
            except (AccessError, Outage):
                raise refusal from None

    def _call(self, path: str, call: Callable[[Any, Watched], T], public: bool = False) -> T:
        what = f"{self.url}/{path}".rstrip("/")
        started = time.monotonic()
        renewed = False
        for attempt in itertools.count():
            try:
                with Watched(what) as watched, translating(what):
                    result = call(store_at(self.url, public), watched)
                break
            except Expired:  # something else may have renewed them since they were read
                if renewed:
                    raise
                forget_stores()
                renewed = True
            except Outage as error:
                known = self._reached or self._top in _reached or isinstance(error, Faltering)
                waited = time.monotonic() - started
                if not known or waited >= self._patience:
                    raise
                if waited > _QUIET_SECONDS:
                    left = self._patience - waited
                    logging.getLogger("tokenreel").warning(
                        "trying for %.0f s more: %s", left, error
                    )
                time.sleep(min(2**attempt / 10, _LONGEST_PAUSE) * random.Random().uniform(0.5, 1))
        _reached.add(self._top)
        if not public:
            _private.add(self._top)
        return result


def _usual_patience() -> float:
    text = os.environ.get(_RETRY_VARIABLE) or "300"
    if not text.isdecimal():
        raise UsageError(f"{_RETRY_VARIABLE} is {text!r}. Give a whole number of seconds.")
    return int(text)


def _just_before(path: str) -> str:
    """A path that sorts a little before this one, and that the library takes as it is."""
    last = chr(ord(path[-1]) - 1)
    return path[:-1] + last if last.isascii() and last.isalnum() else path[:-1].rstrip("/.")


def _by_path(metas: Iterable[Any]) -> dict[str, Listed]:
    """The library gives a folder's marker, `a/`, the path `a`. A real object there comes first."""
    found: dict[str, Listed] = {}
    for meta in metas:
        found.setdefault(meta["path"], _listed(meta))
    return found


def _listed(meta: Any) -> Listed:
    return Listed(meta["size"], (meta["e_tag"] or "").strip('"') or str(meta["last_modified"]))
