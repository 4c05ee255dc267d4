"""Keeps the batches at a loader's position ready. It never moves that position."""

import functools
import os
import time

from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.read.stream import Request
from tokenreel.trainer.appetite import Appetite
from tokenreel.trainer.backends.base import Backend
from tokenreel.trainer.batches import Batches
from tokenreel.trainer.devices import Device
from tokenreel.trainer.pace import Pace
from tokenreel.trainer.position import Position
from tokenreel.trainer.ranks.find import misuse
from tokenreel.trainer.reading import Reading, Ready, Stale


class Prefetcher:
    """All that a loader holds open. It does not refer to the loader, so a dropped one is closed."""

    def __init__(
        self, backend: Backend, pace: Pace, device: Device, timeout: float, steps: int | None
    ) -> None:
        self._backend = backend
        self.pace = pace  # after a change to this or `device`, call `discard`
        self.device = device
        self._timeout = timeout
        self._steps = steps  # how many to hold, if not by the loop's pace
        self._process = os.getpid()
        self._closed = False
        self._reading: Reading | None = None
        self._current: Ready | None = None
        self._next: Cursor | None = None  # where `_reading` goes on
        self._waits: tuple[float, float | None] = 0, None  # their sum, and when this one began

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def waited(self) -> float:
        """The seconds that the loop has waited for batches. Any thread may ask."""
        ended, began = self._waits
        return ended if began is None else ended + time.monotonic() - began

    @property
    def backend(self) -> Backend:
        self.check()
        return self._backend

    def check(self) -> None:
        if os.getpid() != self._process:
            raise misuse("after a fork, as in a DataLoader worker")
        if self._closed:
            raise UsageError("this Loader is closed. Make a new one, and load its state_dict().")

    def batches_at(self, position: Position) -> Batches | None:
        """Those of the block that has the position's step, or None if the run ends there."""
        self.check()
        if not self._current or position.step not in self._current.steps:
            self._waits = self.waited, time.monotonic()
            try:
                self._current = self._take(position)
            finally:
                self._waits = self.waited, None
            if self._current and self._current.batches.pins:
                position.learn(self._current.batches.pins)
        return self._current.batches if self._current else None

    def discard(self) -> None:
        """Forget what was read ahead."""
        self.check()
        if self._reading:
            self._reading.close()
        self._reading = None
        self._current = None

    def close(self) -> None:
        if os.getpid() == self._process and not self._closed:  # a fork must not touch gRPC
            self.discard()
            self._backend.close()
        self._closed = True

    def _take(self, position: Position) -> Ready | None:
        while not position.finished:
            if not self._reading or self._next != position.cursor:
                self.discard()
                self._reading = self._start(position)
            self._next = None  # if anything interrupts this, the next call starts afresh
            try:
                ready = self._reading.take(self._timeout)
            except Stale:
                continue
            self._next = ready.batches.cursor_after(ready.steps[-1]) if ready else None
            return ready
        return None

    def _start(self, position: Position) -> Reading:
        plan = position.plan
        dataset = self._backend.dataset
        request = Request(dataset, plan, position.cursor, self.pace.share, position.max_steps)
        prepare = functools.partial(
            Batches, ordering=position.ordering, pace=self.pace, device=self.device
        )
        appetite = Appetite(request.share.rank, self._steps)
        return Reading(self._backend, request, prepare, appetite)
