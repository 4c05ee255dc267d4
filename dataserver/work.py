"""Runs all that may block, off the event loop. A dataset that hangs takes only its own threads."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenreel.errors import Outage
from tokenreel.store import watch
from tokenreel.threads import Threads

T = TypeVar("T")
Say = Callable[[str], Awaitable[None]]  # tells a client what it is waiting for

# Starting a stream can take minutes of indexing, so it has threads of its own, and never holds up
# the streams that are under way.
_STARTING_THREADS = 64
_LOOK_SECONDS = 1


class Work:
    """Use it from the event loop alone."""

    def __init__(self, reading_threads: int) -> None:
        self._reading_threads = reading_threads
        # Any name may be asked for, so threads are kept only while they run.
        self._threads = weakref.WeakValueDictionary[tuple[str, bool], Threads]()

    async def run(
        self, dataset: str, call: Callable[[], T], say: Say | None = None, reading: bool = False
    ) -> T:
        """`reading` is for the next rows of a stream that is under way."""
        if not (threads := self._threads.get((dataset, reading))):
            threads = Threads(self._reading_threads if reading else _STARTING_THREADS)
            self._threads[dataset, reading] = threads
        future = asyncio.wrap_future(threads.submit(lambda: watch.on_behalf_of(dataset, call)))
        try:
            return await until_done(future, dataset, say)
        finally:
            future.cancel()


async def until_done(future: asyncio.Future[T], dataset: str, say: Say | None) -> T:
    """Its result, unless a read of the dataset is stuck: then the client should go elsewhere."""
    while not future.done():
        await asyncio.wait([future], timeout=_LOOK_SECONDS)
        if future.done():
            break
        if stuck := watch.stuck(dataset):
            raise Outage(f"{stuck[0]}. Check the server's disk or bucket.")
        if say and (what := watch.work_on(dataset)):
            await say(what)
    return future.result()
