"""What a loader holds open. It has no reference to the loader, so a dropped one is cleaned up."""

import os

from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request
from tokenreel.trainer.backends import Backend
from tokenreel.trainer.prefetch import Prefetcher, Stale
from tokenreel.trainer.ranks import misuse


class Connection:
    def __init__(self, backend: Backend, timeout: float) -> None:
        self._backend = backend
        self._timeout, self._process, self._closed = timeout, os.getpid(), False
        self._prefetcher: Prefetcher | None = None
        self._next: Cursor | None = None  # where the prefetcher's next block starts

    @property
    def backend(self) -> Backend:
        self.check()
        return self._backend

    def check(self) -> None:
        if os.getpid() != self._process:
            raise misuse("after a fork, as in a DataLoader worker")
        if self._closed:
            raise UsageError("this Loader is closed. Make a new one, and load its state_dict().")

    def next_block(self, request: Request) -> RowBlock | None:
        """The block that starts at the request's cursor, or None if the run ends there."""
        while True:
            if not self._prefetcher or self._next != request.cursor:
                self.stop_reading()
                self._prefetcher = Prefetcher(self.backend, request)
            self._next = None  # if anything interrupts this, the next call starts afresh
            try:
                block = self._prefetcher.take(self._timeout)
            except Stale:
                continue
            self._next = block.steps.cursors[-1] if block else None
            return block

    def stop_reading(self) -> None:
        self.check()
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None

    def close(self) -> None:
        if os.getpid() == self._process and not self._closed:  # a fork must not touch gRPC
            self.stop_reading()
            self._backend.close()
        self._closed = True
