"""Fills a cache in the background. No read depends on it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from tokenreel.errors import TokenreelError
from tokenreel.store.remote.cache import Cache
from tokenreel.threads import in_background

_AHEAD_SHARE = 0.25  # of the cache, for one stream's coming pieces
_MOST_FETCHES = 64
_MOST_BYTES = 2**26  # being fetched, apart from the first few large files
_LEAST_FETCHES = 4
_REST_SECONDS = 30  # after the cache's disk has failed

_lock = threading.Lock()
_under_way: dict[tuple[Cache, str], tuple[Future[None], int]] = {}
_failed: dict[Cache, float] = {}
os.register_at_fork(after_in_child=_under_way.clear)


def fetch_soon(
    cache: Cache, name: str, size: int, blocks: Callable[[], Iterable[bytes]], before: int = 0
) -> bool:
    """Start to fetch a file, unless it is here. False if there is no room for that just now."""
    if before + size > cache.limit * _AHEAD_SHARE or time.monotonic() < _failed.get(cache, 0):
        return False
    if (cache, name) in _under_way or os.path.exists(f"{cache.folder}/{name}"):
        return True
    with _lock:
        sizes = [held for _, held in _under_way.values()]
        if len(sizes) >= (_LEAST_FETCHES if sum(sizes) > _MOST_BYTES else _MOST_FETCHES):
            return False
        if (cache, name) not in _under_way:
            _under_way[cache, name] = in_background(_fetch, cache, name, size, blocks), size
    return True


def fetch_of(cache: Cache, name: str) -> Future[None] | None:
    """The one that this process has under way, if any."""
    found = _under_way.get((cache, name))
    return found[0] if found else None


def _fetch(cache: Cache, name: str, size: int, blocks: Callable[[], Iterable[bytes]]) -> None:
    try:
        if added := cache.add(name, size, blocks()):
            added.close()
    except TokenreelError:
        pass  # the read that needs it will say why
    except OSError as error:
        if cache not in _failed:
            logging.getLogger("tokenreel").warning("cannot write to the cache: %s", error)
        _failed[cache] = time.monotonic() + _REST_SECONDS
    finally:
        with _lock:
            del _under_way[cache, name]
