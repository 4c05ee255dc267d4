"""Bounds the memory of the messages that a server is making and sending, over all streams."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator


class Budget:
    """Bytes, given out in the order asked for. More than all of them is given to one alone.

    Use it from the event loop alone.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._held: dict[asyncio.Future[None], tuple[int, asyncio.TimerHandle | None]] = {}
        self._queue: deque[tuple[asyncio.Future[None], int, float | None]] = deque()

    @contextlib.contextmanager
    def asking(self, size: int, lease: float | None = None) -> Iterator[asyncio.Future[None]]:
        """Gives a future that is done once the bytes are granted. They are held until the end.

        With a `lease`, they come back after that many seconds, even from a stream that is stuck.
        """
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.append((granted, size, lease))
        self._grant()
        try:
            yield granted
        finally:
            granted.cancel()
            self._take_back(granted)

    def _take_back(self, granted: asyncio.Future[None]) -> None:
        size, timer = self._held.pop(granted, (0, None))
        if timer:
            timer.cancel()
        self._used -= size
        self._grant()

    def _grant(self) -> None:
        while self._queue:
            granted, size, lease = self._queue[0]
            if not granted.cancelled():
                if self._used and self._used + size > self._size:
                    return
                timer = None
                if lease:
                    timer = granted.get_loop().call_later(lease, self._take_back, granted)
                self._held[granted] = size, timer
                self._used += size
                granted.set_result(None)
            self._queue.popleft()
