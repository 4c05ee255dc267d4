"""The backend that reads a dataset in this process, with the code that a server would run."""

import concurrent.futures
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from tokenreel.arrays import Ints
from tokenreel.errors import NotFoundError, Outage, UnavailableError
from tokenreel.store import watch
from tokenreel.store.beats import current_info
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Info, Snapshot
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.inspect.forecast import epoch_rows
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.following import POLL_SECONDS
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Portions, Request, Waiting, stream
from tokenreel.stream.read.warnings import warning
from tokenreel.stream.settings import Settings
from tokenreel.threads import in_background
from tokenreel.trainer.backends.base import Stop, Warnings, same_tokenizer
from tokenreel.values import Value

T = TypeVar("T")

_LOOK_SECONDS = 0.25


class Embedded:
    """A `Backend` for a dataset's folder or URL. It waits for its storage until `timeout`."""

    reads_here = True

    def __init__(self, dataset: str, rank: int, timeout: float) -> None:
        self.dataset = dataset
        self._timeout = timeout
        self._warn = Warnings(rank)
        self._catalog = Catalog()
        self._binder = Binder(self._catalog)

    def exists(self) -> bool:
        try:
            self._open()
        except NotFoundError:
            return False
        return True

    def beside(self, other: str) -> str:
        return self._catalog.beside(self.dataset, other)

    def describe(self, plan: Plan) -> Info:
        return self._patiently(lambda: current_info(self._catalog.open(self.dataset)))

    def tokenizer_json(self, sha256: str) -> str:
        return same_tokenizer(self._patiently(self._open().tokenizer_json).decode(), sha256)

    def resolve(self, basis: Settings | Plan) -> Plan:
        if isinstance(basis, Plan):
            bound = self._bound(basis)
            self._patiently(bound.check_conversations)
            return bound.plan
        return self._patiently(lambda: resolve(self._catalog, self.dataset, basis))

    def stream(
        self, request: Request, portions: Portions, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        while not stop.is_set():
            try:
                self._warn(warning(self._binder.bind(self.dataset, request.plan)))
                for item in stream(self._binder, request, portions):
                    yield item
                    if isinstance(item, Waiting):
                        stop.wait(POLL_SECONDS)
                    else:
                        request = request._replace(cursor=item.steps.cursors[-1])
                        if item.pins:  # so that after an outage, other data is refused
                            request = request._replace(
                                plan=replace(request.plan, pins=tuple(item.pins))
                            )
                return
            except Outage as outage:
                yield Waiting(str(outage))
                stop.wait(POLL_SECONDS)

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        return epoch_rows(self._bound(plan), epoch, max_steps)

    def ask(self, plan: Plan, query: Value) -> Any:
        answer = QUESTIONS[type(query)].answer
        return self._patiently(lambda: answer(self._binder.bind(self.dataset, plan), query))

    def close(self) -> None:
        """Open files belong to the process, so there is nothing to release."""

    def _open(self) -> Snapshot:
        return self._patiently(lambda: self._catalog.open(self.dataset))

    def _bound(self, plan: Plan) -> BoundPlan:
        return self._patiently(lambda: self._binder.bind(self.dataset, plan))

    def _patiently(self, call: Callable[[], T]) -> T:
        """On another thread, so that this one can give up on a read that hangs."""
        deadline = time.monotonic() + self._timeout
        attempt = 0
        while True:
            future = in_background(lambda: watch.on_behalf_of(self.dataset, call))
            while not concurrent.futures.wait([future], _LOOK_SECONDS).done:
                if time.monotonic() > deadline and (
                    stuck := watch.stuck(self.dataset, self._timeout)
                ):
                    raise UnavailableError(f"{stuck[0]}. Check that disk, or raise `timeout`.")
            try:
                return future.result()
            except Outage as outage:
                if time.monotonic() > deadline:
                    raise
                if not attempt:
                    self._warn(f"trying for up to {self._timeout:g} s: {outage}")
                attempt += 1
                time.sleep(POLL_SECONDS)
