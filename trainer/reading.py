"""Two threads ahead of the training loop: one fetches blocks, and one makes them into batches."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenreel.errors import UnavailableError
from tokenreel.store import watch
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting
from tokenreel.trainer.appetite import Appetite
from tokenreel.trainer.backends.base import Backend, Stop
from tokenreel.trainer.batches import Batches

_MOST_MADE = 2


class Stale(Exception):
    """Reading ahead failed some time ago. The cause may have passed, so try afresh."""


class Ready(NamedTuple):
    """Some steps of a block."""

    batches: Batches
    steps: range


class Reading:
    """One stream, from one cursor on. It holds narrow tokens, and widens only the next few."""

    def __init__(
        self,
        backend: Backend,
        request: Request,
        prepare: Callable[[RowBlock], Batches],
        appetite: Appetite,
    ) -> None:
        self._dataset = request.dataset
        self._prepare = prepare
        self._appetite = appetite
        # A third busy thread would cost more in waits for the interpreter than it saves the loop.
        self._makes_ahead = not backend.reads_here
        self._stop = Stop()
        self._fetched: deque[RowBlock | Exception | None] = deque()  # None ends the stream
        self._made: deque[Ready] = deque()
        self._held = 0  # steps that were fetched and are not yet taken
        lock = threading.Lock()
        self._may_fetch = threading.Condition(lock)
        self._may_make = threading.Condition(lock)
        self._may_take = threading.Condition(lock)
        self._asked = False
        self._ended = False
        self._error: Exception | None = None
        self._reason = ""  # why nothing comes, if that is known
        items = backend.stream(request, appetite.portion, self._stop)
        self._threads = [
            threading.Thread(target=self._fetch, args=(items,), name="tokenreel-prefetch"),
            threading.Thread(target=self._make, name="tokenreel-collate"),
        ]
        for thread in self._threads:
            thread.daemon = True  # so that even a stuck disk cannot hold up the exit
            thread.start()

    def take(self, timeout: float) -> Ready | None:
        """The next steps' batches, or None at the end of the stream."""
        with self._may_take:
            if self._error and not self._made and self._asked:
                raise Stale
            self._asked = True
            if not self._may_take.wait_for(lambda: self._made or self._ended, min(timeout, 1e6)):
                raise UnavailableError(
                    f"no batch came in {timeout:g} s: {self._delay(timeout)}. The "
                    "loader keeps its place: put that right and iterate again, or raise `timeout`."
                )
            if not self._made:
                if self._error:
                    raise self._error
                return None
            ready = self._made.popleft()
            self._held -= len(ready.steps)
            self._appetite.took(len(ready.steps))
            self._may_make.notify()
            if self._appetite.has_room(self._held):
                self._may_fetch.notify()
            return ready

    def close(self) -> None:
        self._stop.set()
        if threading.current_thread() in self._threads:  # the collector may run on those, too
            threading.Thread(target=self._wake, daemon=True).start()
            return
        self._wake()
        for thread in self._threads:
            thread.join(1)

    def _delay(self, timeout: float) -> str:
        stuck = watch.stuck(self._dataset, min(timeout / 2, watch.STUCK_SECONDS))
        reasons = self._reason, *stuck, watch.work_on(self._dataset), "reading is slow"
        return next(filter(None, reasons)).rstrip(".")

    def _wake(self) -> None:
        with self._may_fetch:
            self._may_fetch.notify()
            self._may_make.notify()

    def _fetch(self, items: Iterator[RowBlock | Waiting]) -> None:
        watch.subject.set(self._dataset)
        end = None
        try:
            for item in items:
                if isinstance(item, Waiting):
                    self._reason = item.reason
                else:
                    self._put_fetched(item)
                if self._stop.is_set():
                    break
        except Exception as error:
            end = error
        with self._may_make:
            self._fetched.append(end)
            self._may_make.notify()

    def _put_fetched(self, block: RowBlock) -> None:
        steps = len(block.steps.rows)
        with self._may_fetch:
            self._reason = ""
            self._fetched.append(block)
            self._held += steps
            self._appetite.saw(steps, block.nbytes)
            self._may_make.notify()
            self._may_fetch.wait_for(
                lambda: self._appetite.has_room(self._held) or self._stop.is_set()
            )

    def _make(self) -> None:
        end = None
        try:
            while block := self._next_fetched():
                batches = self._prepare(block)
                at_once = self._appetite.steps_to_make() if self._makes_ahead else 0
                for steps in batches.in_turn(at_once):
                    if not self._put_made(Ready(batches, steps)):
                        return
        except Exception as error:
            end = error
        with self._may_take:
            self._ended = True
            self._error = end
            self._may_take.notify()

    def _next_fetched(self) -> RowBlock | None:
        with self._may_make:
            self._may_make.wait_for(lambda: self._fetched or self._stop.is_set())
            item = None if self._stop.is_set() else self._fetched.popleft()
        if isinstance(item, Exception):
            raise item
        return item

    def _put_made(self, ready: Ready) -> bool:
        """False once it is closed."""
        with self._may_make:
            self._made.append(ready)
            self._may_take.notify()
            self._may_make.wait_for(lambda: len(self._made) < _MOST_MADE or self._stop.is_set())
        return not self._stop.is_set()
