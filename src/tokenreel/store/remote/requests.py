"""Keeps hundreds of small range requests in flight, and asks again for those that lag."""

import asyncio
import atexit
import functools
import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from tokenreel.store.remote.stores import (
    Expired,
    Faltering,
    check_process,
    forget_stores,
    store_at,
    translating,
)
from tokenreel.store.watch import Watched

_MOST_IN_FLIGHT = 256  # each takes a socket, and a trainer may be allowed only 1,024 files
_MOST_REPEATS = 32  # at once, so that a store which is slow for all is not asked for twice as much
_ATTEMPTS = 3  # for a reply that breaks off
_SAMPLE = 64
_LAG = 4  # a request lags once it has taken this many times as long as is usual
_FIRST_PATIENCE = 1.0  # seconds, until it is known what is usual
_LEAST_PATIENCE = 0.1
_SLOW_BYTES_A_SECOND = 10e6

_starting = threading.Lock()


def request_range(url: str, path: str, start: int, stop: int) -> Future[Any]:
    """Some bytes of the object at `path` under `url`, as a buffer. It may end sooner."""
    check_process()
    with _starting:
        requests = _requests()
    return asyncio.run_coroutine_threadsafe(requests.get(url, path, start, stop), requests.loop)


class _Requests:
    """An event loop on a thread of its own. The library's threads do the talking."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._repeats: set[asyncio.Task[Any]] = set()
        self._seconds: deque[float] = deque()
        self._patience = _FIRST_PATIENCE
        threading.Thread(target=self.loop.run_forever, name="tokenreel-bucket", daemon=True).start()
        atexit.register(self._stop, os.getpid())

    async def get(self, url: str, path: str, start: int, stop: int) -> Any:
        attempt = functools.partial(_attempt, url, path, start, stop)
        async with self._slots:
            started = time.monotonic()
            with Watched(f"{url}/{path}"):
                data = await self._first(attempt, (stop - start) / _SLOW_BYTES_A_SECOND)
            self._note(time.monotonic() - started)
            return data

    async def _first(self, attempt: Callable[[], Coroutine[Any, Any, Any]], transfer: float) -> Any:
        """The first result of one attempt or more. `transfer` is the time that its size needs."""
        running = {asyncio.create_task(attempt())}
        patience = self._patience + transfer
        try:
            while True:
                done, running = await asyncio.wait(
                    running, timeout=patience, return_when=asyncio.FIRST_COMPLETED
                )
                good = [task for task in done if not task.exception()]
                if good or not running:
                    return (good or list(done))[0].result()
                if not done and len(self._repeats) < _MOST_REPEATS:
                    repeat = asyncio.create_task(attempt())
                    repeat.add_done_callback(self._repeats.discard)
                    self._repeats.add(repeat)
                    running.add(repeat)
                    patience *= 2
        finally:
            for task in running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log it

    def _note(self, seconds: float) -> None:
        self._seconds.append(seconds)
        if len(self._seconds) == _SAMPLE:
            self._patience = max(_LAG * statistics.median(self._seconds), _LEAST_PATIENCE)
            self._seconds.clear()

    def _stop(self, process: int) -> None:
        """A reply that came while the interpreter shut down would make the library panic."""

        async def cancel_all() -> None:
            self._slots = asyncio.Semaphore(0)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0.05)

        if os.getpid() == process:
            asyncio.run_coroutine_threadsafe(cancel_all(), self.loop).exception()


@functools.cache
def _requests() -> _Requests:
    return _Requests()


async def _attempt(url: str, path: str, start: int, stop: int) -> Any:
    for left in reversed(range(_ATTEMPTS)):
        try:
            with translating(f"{url}/{path}"):
                return await store_at(url).get_range_async(path, start=start, end=stop)
        except (Faltering, Expired) as error:
            if not left:
                raise
            if isinstance(error, Expired):
                forget_stores()
    raise AssertionError
