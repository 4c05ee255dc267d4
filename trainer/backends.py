"""Where a loader's rows come from: a folder in this process, or a data server (remote.py)."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tokenreel.arrays import Ints
from tokenreel.errors import MismatchError, NotFoundError
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Info
from tokenreel.stream.bound import Binder
from tokenreel.stream.inspect.forecast import epoch_rows
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.following import POLL_SECONDS
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting, stream
from tokenreel.stream.settings import Settings
from tokenreel.values import Value

# Large, so that the reading thread seldom takes the interpreter from the training loop.
BLOCK_BYTES = 2**22


class Stop(threading.Event):
    """Ends a stream from another thread, even one that is blocked in a call."""

    interrupt: Callable[[], object] | None = None

    def set(self) -> None:
        super().set()
        if self.interrupt:
            self.interrupt()


class Backend(Protocol):
    def exists(self) -> bool: ...

    def describe(self, plan: Plan) -> Info: ...

    def tokenizer_json(self, sha256: str) -> str: ...

    def resolve(self, basis: Settings | Plan) -> Plan:
        """A new plan, or an old one checked against the data and brought up to date."""

    def stream(self, request: Request, stop: Stop) -> Iterator[RowBlock | Waiting]: ...

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]: ...

    def ask(self, plan: Plan, query: Value) -> Any:
        """The reply to one of `QUESTIONS`."""

    def close(self) -> None: ...


def same_tokenizer(definition: str, sha256: str) -> str:
    if hashlib.sha256(definition.encode()).hexdigest() != sha256:
        raise MismatchError("the dataset's tokenizer is not this run's any more. Restore it.")
    return definition


class Embedded:
    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._catalog = Catalog()
        self._binder = Binder(self._catalog)

    def exists(self) -> bool:
        try:
            self._catalog.open(self._dataset)
        except NotFoundError:
            return False
        return True

    def describe(self, plan: Plan) -> Info:
        return self._catalog.open(self._dataset).info

    def tokenizer_json(self, sha256: str) -> str:
        return same_tokenizer(self._catalog.open(self._dataset).tokenizer_json().decode(), sha256)

    def resolve(self, basis: Settings | Plan) -> Plan:
        if isinstance(basis, Plan):
            return self._binder.bind(self._dataset, basis).plan
        return resolve(self._catalog, self._dataset, basis)

    def stream(self, request: Request, stop: Stop) -> Iterator[RowBlock | Waiting]:
        for item in stream(self._binder, request, lambda: BLOCK_BYTES):
            yield item
            if isinstance(item, Waiting):
                stop.wait(POLL_SECONDS)

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        return epoch_rows(self._binder.bind(self._dataset, plan), epoch, max_steps)

    def ask(self, plan: Plan, query: Value) -> Any:
        return QUESTIONS[type(query)].answer(self._binder.bind(self._dataset, plan), query)

    def close(self) -> None:
        """Mappings belong to the process, so there is nothing to release."""
