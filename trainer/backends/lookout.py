"""Ends a stream's call if its replica has gone silent, or if the rank's own replica is back."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from tokenreel.threads import in_background
from tokenreel.trainer.backends.base import Stop
from tokenreel.wire.placement import Replica
from tokenreel.wire.replicas import SILENCE_SECONDS, Failure, Replicas

T = TypeVar("T")

_LOOK_SECONDS = 0.5
_DRIFT_SECONDS = 10  # on average, between looks for a better replica


class Visit:
    """One call to one replica. `stop` ends it, and `failure` is then why, if it was at fault."""

    def __init__(self, replica: Replica, alone: bool) -> None:
        self.replica = replica
        self.alone = alone  # there is no other to go to
        self.stop = Stop()
        self.failure: Failure | None = None
        self._asked: float | None = None

    def timed(self, items: Iterator[T]) -> Iterator[T]:
        self._asked = time.monotonic()
        try:
            for item in items:
                self._asked = None
                yield item
                self._asked = time.monotonic()
        finally:
            self._asked = None

    @property
    def silence(self) -> float:
        """How long the next message has been waited for."""
        asked = self._asked
        return 0 if asked is None else time.monotonic() - asked


class Lookout:
    """A thread that watches a stream's visits, until its `with` block or `stop` ends it.

    A rank leaves a replica that works only for one that has just served it too, when asked by
    `rehearse`. Health alone would not show that it has other data, or no indexes yet.
    """

    def __init__(
        self, replicas: Replicas[Any], rehearse: Callable[[Visit], bool], stop: Stop
    ) -> None:
        self._replicas = replicas
        self._rehearse = rehearse
        self._stop = stop
        self._visit: Visit | None = None
        self._rehearsal: tuple[Visit, Future[bool]] | None = None
        self._drift_at = _next_drift()
        self._silences: dict[Replica, float] = {}  # allowed to those silent since the last block
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        self._stop.interrupt = self._end
        threading.Thread(target=self._watch, name="tokenreel-lookout", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def visit(self, replica: Replica, alone: bool) -> Visit:
        visit = self._visit = Visit(replica, alone)
        if self._stop.is_set():
            visit.stop.set()
        return visit

    def served(self) -> None:
        self._silences.clear()

    def _end(self) -> None:
        self._ended.set()
        if self._visit:
            self._visit.stop.set()

    def _watch(self) -> None:
        while not self._ended.wait(_LOOK_SECONDS):
            if (visit := self._visit) and not visit.stop.is_set():
                self._check_silence(visit)
                self._drift(visit)
        if self._rehearsal:
            self._rehearsal[0].stop.set()

    def _check_silence(self, visit: Visit) -> None:
        """All may be slow, or too old to say so. Then each round gives them longer."""
        allowed = self._silences.get(visit.replica, SILENCE_SECONDS)
        if visit.silence > allowed and not visit.alone:
            self._silences[visit.replica] = 2 * allowed
            visit.failure = Failure.silent(visit.replica, allowed)
            visit.stop.set()

    def _drift(self, current: Visit) -> None:
        if not self._rehearsal:
            if time.monotonic() > self._drift_at:
                self._drift_at = _next_drift()
                if better := self._replicas.better_than(current.replica):
                    visit = Visit(better, alone=False)
                    self._rehearsal = visit, in_background(self._rehearse, visit)
            return
        visit, result = self._rehearsal
        if visit.silence > SILENCE_SECONDS:
            visit.stop.set()
        if result.done():
            self._rehearsal = None
            if result.exception() or not result.result():
                self._replicas.set_aside(Failure(visit.replica, "it did not serve", None))
            elif visit.replica != current.replica:
                self._replicas.succeeded(visit.replica)
                current.stop.set()


def _next_drift() -> float:
    """At random, so that the ranks of a run do not all move at once."""
    return time.monotonic() + _DRIFT_SECONDS * random.Random().uniform(0.5, 1.5)
