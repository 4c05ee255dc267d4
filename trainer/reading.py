"""A thread that reads a stream a few blocks ahead, and makes each ready to hand over."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from tokenreel.errors import UnavailableError
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting
from tokenreel.trainer.backends.base import Backend, Stop
from tokenreel.trainer.batches import Batches

_MOST_BLOCKS = 8
_MOST_BYTES = 16 * 2**20


class Stale(Exception):
    """Reading ahead failed some time ago. The cause may have passed, so try afresh."""


class Reading:
    """One stream, from one cursor on."""

    def __init__(
        self, backend: Backend, request: Request, prepare: Callable[[RowBlock], Batches]
    ) -> None:
        self._prepare = prepare
        self._stop = Stop()
        self._ready: deque[Batches] = deque()
        self._changed = threading.Condition()
        self._asked = False
        self._ended = False
        self._error: Exception | None = None
        self._reason = ""  # why nothing comes, if that is known
        items = backend.stream(request, self._stop)
        self._thread = threading.Thread(
            target=self._fill, args=(items,), name="tokenreel-prefetch", daemon=True
        )
        self._thread.start()

    def take(self, timeout: float) -> Batches | None:
        """The next block's batches, or None at the end of the stream."""
        with self._changed:
            if self._error and not self._ready and self._asked:
                raise Stale
            self._asked = True
            if not self._changed.wait_for(lambda: self._ready or self._ended, min(timeout, 1e6)):
                raise UnavailableError(
                    f"no batch came in {timeout:g} s: {self._reason or 'reading is slow'}. The "
                    "loader keeps its place: put that right and iterate again, or raise `timeout`."
                )
            if not self._ready and self._error:
                raise self._error
            self._changed.notify_all()
            return self._ready.popleft() if self._ready else None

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
                if isinstance(item, Waiting):
                    self._reason = item.reason
                else:
                    self._put(self._prepare(item))
                if self._stop.is_set():
                    break
        except Exception as raised:
            error = raised
        with self._changed:
            self._ended = True
            self._error = error
            self._changed.notify_all()

    def _put(self, batches: Batches) -> None:
        with self._changed:
            self._reason = ""
            self._ready.append(batches)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._has_room() or self._stop.is_set())

    def _has_room(self) -> bool:
        held = len(self._ready)
        return not held or (held < _MOST_BLOCKS and held * self._ready[-1].nbytes < _MOST_BYTES)
