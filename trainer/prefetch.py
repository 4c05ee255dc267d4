"""Reads a stream a few blocks ahead, in a thread. It never moves the loader's cursor."""

import threading
from collections import deque
from collections.abc import Iterator

from tokenreel.errors import UnavailableError
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting
from tokenreel.trainer.backends import Backend, Stop

_MOST_BLOCKS = 8
_MOST_BYTES = 16 * 2**20


class Stale(Exception):
    """Reading ahead failed some time ago. The cause may have passed, so try afresh."""


class Prefetcher:
    def __init__(self, backend: Backend, request: Request) -> None:
        self._stop = Stop()
        self._blocks: deque[RowBlock] = deque()
        self._changed = threading.Condition()
        self._ended = self._asked = False
        self._error: Exception | None = None
        self._reason = ""
        items = backend.stream(request, self._stop)
        self._thread = threading.Thread(
            target=self._fill, args=(items,), name="tokenreel-prefetch", daemon=True
        )
        self._thread.start()

    def take(self, timeout: float) -> RowBlock | None:
        """The next block, or None at the end of the stream."""
        with self._changed:
            if self._error and not self._blocks and self._asked:
                raise Stale
            self._asked = True
            if not self._changed.wait_for(lambda: self._blocks or self._ended, min(timeout, 1e6)):
                raise UnavailableError(
                    f"no batch came in {timeout:g} s: {self._reason or 'reading is slow'}. The "
                    "loader keeps its place: put that right and iterate again, or raise `timeout`."
                )
            if not self._blocks and self._error:
                raise self._error
            self._changed.notify_all()
            return self._blocks.popleft() if self._blocks else None

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join(1)  # it is a daemon, so even a stuck disk cannot hold up the exit

    def _fill(self, items: Iterator[RowBlock | Waiting]) -> None:
        error = None
        try:
            for item in items:
                with self._changed:
                    self._reason = item.reason if isinstance(item, Waiting) else ""
                    if isinstance(item, RowBlock):
                        self._blocks.append(item)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._has_room() or self._stop.is_set())
                if self._stop.is_set():
                    break
        except Exception as raised:
            error = raised
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify_all()

    def _has_room(self) -> bool:
        held = len(self._blocks)
        return not held or (
            held < _MOST_BLOCKS and held * self._blocks[-1].tokens.ids.nbytes < _MOST_BYTES
        )
