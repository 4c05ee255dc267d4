"""The backend that reads a folder in this process, with the code that a server would run."""

from collections.abc import Iterator
from typing import Any

from tokenreel.arrays import Ints
from tokenreel.errors import NotFoundError
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Info
from tokenreel.stream.bound import Binder
from tokenreel.stream.inspect.forecast import epoch_rows
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.following import POLL_SECONDS
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Portions, Request, Waiting, stream
from tokenreel.stream.settings import Settings
from tokenreel.trainer.backends.base import Stop, same_tokenizer
from tokenreel.values import Value


class Embedded:
    """A `Backend` for a dataset's folder."""

    reads_here = True

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self._catalog = Catalog()
        self._binder = Binder(self._catalog)

    def exists(self) -> bool:
        try:
            self._catalog.open(self.dataset)
        except NotFoundError:
            return False
        return True

    def beside(self, other: str) -> str:
        return self._catalog.beside(self.dataset, other)

    def describe(self, plan: Plan) -> Info:
        return self._catalog.open(self.dataset).info

    def tokenizer_json(self, sha256: str) -> str:
        return same_tokenizer(self._catalog.open(self.dataset).tokenizer_json().decode(), sha256)

    def resolve(self, basis: Settings | Plan) -> Plan:
        if isinstance(basis, Plan):
            return self._binder.bind(self.dataset, basis).plan
        return resolve(self._catalog, self.dataset, basis)

    def stream(
        self, request: Request, portions: Portions, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        for item in stream(self._binder, request, portions):
            yield item
            if isinstance(item, Waiting):
                stop.wait(POLL_SECONDS)

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        return epoch_rows(self._binder.bind(self.dataset, plan), epoch, max_steps)

    def ask(self, plan: Plan, query: Value) -> Any:
        return QUESTIONS[type(query)].answer(self._binder.bind(self.dataset, plan), query)

    def close(self) -> None:
        """Open files belong to the process, so there is nothing to release."""
