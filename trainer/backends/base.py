"""What a loader asks of a backend."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tokenreel.arrays import Ints
from tokenreel.errors import MismatchError
from tokenreel.store.snapshot import Info
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Portions, Request, Waiting
from tokenreel.stream.settings import Settings
from tokenreel.values import Value


class Stop(threading.Event):
    """Ends a stream from another thread, even one that is blocked in a call."""

    interrupt: Callable[[], object] | None = None

    def set(self) -> None:
        super().set()
        if self.interrupt:
            self.interrupt()


class Warnings:
    """Logs each of a backend's warnings once, on rank 0 alone."""

    def __init__(self, rank: int) -> None:
        self._speaks = rank == 0
        self._said: set[str] = set()

    def __call__(self, warning: str) -> None:
        if warning and self._speaks and warning not in self._said:
            self._said.add(warning)
            logging.getLogger("tokenreel").warning("%s", warning)

    def of_work(self, what: str) -> None:
        self(f"waiting for the server, which is {what}")


class Backend(Protocol):
    """One dataset, wherever it is. Every backend gives the same results and the same refusals."""

    dataset: str
    reads_here: bool  # its streams keep this process's interpreter busy

    def exists(self) -> bool: ...

    def beside(self, other: str) -> str:
        """The name that another dataset would have if it were next to this one."""

    def describe(self, plan: Plan) -> Info: ...

    def tokenizer_json(self, sha256: str) -> str: ...

    def resolve(self, basis: Settings | Plan) -> Plan:
        """A new plan, or an old one checked against the data and brought up to date."""

    def stream(
        self, request: Request, portions: Portions, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        """Each block is read only when it is asked for."""

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        """The sources and ids of an epoch's rows, many at a time."""

    def ask(self, plan: Plan, query: Value) -> Any:
        """The reply to one of `QUESTIONS`."""

    def close(self) -> None: ...


def same_tokenizer(definition: str, sha256: str) -> str:
    if hashlib.sha256(definition.encode()).hexdigest() != sha256:
        raise MismatchError("the dataset's tokenizer is not this run's any more. Restore it.")
    return definition
