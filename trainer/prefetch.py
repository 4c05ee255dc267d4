"""Reads a stream a few chunks ahead, in a thread. It never moves the loader's cursor."""

import threading
import time
from collections import deque

from tokenreel.errors import UnavailableError
from tokenreel.stream.chunks import Chunk, Request, Waiting
from tokenreel.trainer.backends import Backend, Stop

_MOST_CHUNKS = 8
_MOST_BYTES = 64 * 2**20
# A loop that is back for more this soon has nothing to overlap the reading with. If the backend is
# local, the loop then reads for itself: two threads trading the interpreter are a quarter slower.
_BUSY_LOOP_SECONDS = 0.01


class Stale(Exception):
    """Reading ahead failed some time ago. The cause may have passed, so try afresh."""


class Prefetcher:
    def __init__(self, backend: Backend, request: Request) -> None:
        self._stop = Stop()
        self._items, self._local = backend.stream(request, self._stop), backend.local
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._reading = self._ended = False
        self._asked_at: float | None = None
        self._error: Exception | None = None
        self._reason = "reading is slow"
        self._thread = threading.Thread(target=self._fill, name="tokenreel-prefetch", daemon=True)
        self._thread.start()

    def take(self, timeout: float) -> Chunk | None:
        """The next chunk, or None at the end of the stream."""
        with self._changed:
            if self._error and not self._chunks and self._asked_at:
                raise Stale
            self._asked_at = time.monotonic()
            while not self._chunks and not self._ended:
                if (left := self._asked_at + timeout - time.monotonic()) < 0:
                    raise UnavailableError(
                        f"no batch came in {timeout:g} s: {self._reason}. The loader keeps its "
                        "place, so iterate again once that is put right, or raise `timeout`."
                    )
                if self._local and not self._reading:
                    self._read_one()
                else:
                    self._changed.wait(min(left, 60))
            if not self._has_room():
                self._changed.notify_all()
            if not self._chunks and self._error:
                raise self._error
            return self._chunks.popleft() if self._chunks else None

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join(1)  # it is a daemon, so even a stuck disk cannot hold up the exit

    def _fill(self) -> None:
        with self._changed:
            while not self._ended and not self._stop.is_set():
                away = time.monotonic() - (self._asked_at or 0)
                if not self._has_room():
                    self._changed.wait()
                elif self._reading or (self._local and away < _BUSY_LOOP_SECONDS):
                    self._changed.wait(_BUSY_LOOP_SECONDS)
                else:
                    self._read_one()

    def _read_one(self) -> None:
        """Call it holding the lock, which it lets go of while it reads."""
        item = None
        self._reading = True
        self._changed.release()
        try:
            item = next(self._items, None)
        except Exception as error:
            self._error = error
        finally:
            self._changed.acquire()
            self._reading = False
        if isinstance(item, Chunk):
            self._chunks.append(item)
        self._reason = item.reason if isinstance(item, Waiting) else "reading is slow"
        self._ended = item is None
        if threading.current_thread() is self._thread:
            self._changed.notify_all()

    def _has_room(self) -> bool:
        held = len(self._chunks)
        return not held or (
            held < _MOST_CHUNKS and held * self._chunks[-1].tokens.nbytes < _MOST_BYTES
        )
