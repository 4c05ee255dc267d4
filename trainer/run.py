"""A run's plan and cursor: saving, resuming, amending and explaining them. It reads no batches."""

import logging
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from msgspec.structs import replace

from tokenreel.errors import MismatchError, TokenreelError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.snapshot import Info
from tokenreel.stream.amend import Amended, Amendment
from tokenreel.stream.inspect import digest
from tokenreel.stream.inspect.documents import Document
from tokenreel.stream.inspect.explain import Explanation, StepQuery
from tokenreel.stream.inspect.locate import DocumentQuery, Location
from tokenreel.stream.plan.following import POLL_SECONDS
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.plan import Plan, Steps
from tokenreel.stream.plan.state import plan_text, restore_state, save_state
from tokenreel.stream.settings import Settings
from tokenreel.trainer.arguments import as_reference, as_steps, several, whole
from tokenreel.trainer.backends import Backend
from tokenreel.trainer.connection import Connection
from tokenreel.trainer.ranks import Ranks
from tokenreel.values import Value, convert, plain
from tokenreel.wording import file_name

log = logging.getLogger("tokenreel")

DocumentName = Document | Location | tuple[str, int]


class Run:
    """The half of `Loader` that is the same on every rank."""

    info: Info

    def __init__(
        self,
        backend: Backend,
        basis: Settings | Plan,
        ranks: Ranks,
        limits: tuple[int | None, float],
    ) -> None:
        self._ranks, (self._max_steps, timeout) = ranks, limits
        self._connection = Connection(backend, timeout)
        self._finalizer = weakref.finalize(self, self._connection.close)
        self._adopt(basis if isinstance(basis, Plan) else _resolve(backend, basis, timeout))
        self._pinned_now = self.settings.allow_unfinished
        self._handed = 0  # of this step's micro-batches
        self._move(0)

    @property
    def settings(self) -> Settings:
        """As the run began. Amendments do not change them."""
        return self._plan.settings

    @property
    def sources(self) -> list[str]:
        """The names of the sources that this run reads, or has read."""
        return self._plan.names

    @property
    def cursor(self) -> Cursor:
        """Where the next step starts; in the middle of a step, where that one did."""
        return self._cursor

    @property
    def step(self) -> int:
        """The number of the step at `cursor`."""
        return self._step

    @property
    def global_batch_size(self) -> int:
        """That of the step at `cursor`."""
        return self._ordering.timeline.batch_size(self._step)

    @property
    def finished(self) -> bool:
        """No step is left: `max_steps` is reached, or the sources are known to be exhausted."""
        ordering = self._ordering
        exhausted = not ordering.plan.growing and self._step >= ordering.ready_steps
        return exhausted or (self._max_steps is not None and self._step >= self._max_steps)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank."""
        return save_state(self._plan_text, self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at any world size. Changed data or settings are refused, and change nothing."""
        plan, cursor = restore_state(state, self._plan)
        try:
            ordering = ordering_of(self._connection.backend.resolve(plan))
        except MismatchError as error:
            raise MismatchError(f"cannot resume: {error}") from None
        step = ordering.step_at(cursor)
        self._check_pace(ordering, step)
        self._adopt(plan, ordering)
        self._pinned_now = False
        self._move(step)

    def seek(
        self, *, epoch: int | None = None, offset: int | None = None, step: int | None = None
    ) -> None:
        """Go to a step, by its number or by the epoch (this one by default) and offset."""
        if (step is None) == (epoch is None and offset is None):
            raise UsageError("seek needs either `step`, or `epoch` and `offset`.")
        ordering, number = self._current_ordering(), whole("step", step)
        if number is None:
            within = self._epoch if epoch is None else whole("epoch", epoch) or 0
            number = ordering.step_at(Cursor(0, within, whole("offset", offset) or 0))
        self._move(number)

    def amend(
        self,
        *,
        weights: Mapping[str, float] | None = None,
        temperature: float | None = None,
        sources: Mapping[str, str] | None = None,
        global_batch_size: int | None = None,
        skip: range | None = None,
        quarantine: Iterable[DocumentName] | None = None,
        step: int | None = None,
    ) -> int:
        """Change the run from the next step on, or from `step`. Gives the first step that differs.

        Every rank must make the same call at the same step. docs/steering.md has the details.
        """
        now, change, problem = self._step + bool(self._handed), None, None
        try:
            fields = {
                "step": now if step is None else whole("step", step, now),
                "weights": weights,
                "temperature": temperature,
                "sources": sources or {},
                "global_batch_size": global_batch_size,
                "skip": as_steps("skip", skip),
                "quarantine": list(map(as_reference, several(quarantine))),
            }
            if now and self.settings.split != "train":
                raise UsageError("a held-out split starts again each time. First seek(step=0).")
            change = convert(fields, Amendment, "amend")
            change = replace(change, quarantine=tuple(sorted(set(change.quarantine))))
        except TokenreelError as error:
            problem = error
        # First, so that a rank whose own call is wrong leaves no other waiting.
        self._agree(plain(change) if change else {"amend's error": str(problem)})
        if not change:
            raise problem or AssertionError
        amended: Amended = self._ranks.first_decides(lambda: self._ask(change))
        plan = amended.plan
        if plan.growing:  # it names the build alone, as before
            plan = replace(plan, pins=self._plan.pins)
        ordering = ordering_of(amended.plan)
        self._check_pace(ordering, now)
        self._adopt(plan, ordering)
        self._place(self._step)
        return amended.step

    def explain(self, step: int, *, world_size: int | None = None) -> Explanation:
        """Any step's rows over all ranks, with their documents' origins and text."""
        fields = {"step": step, "world_size": self._world_size(world_size)}
        query = convert(fields, StepQuery, "explain")
        found: Explanation = self._ask(query)
        while len(found.rows) < found.step_rows:
            more: Explanation = self._ask(replace(query, first_row=len(found.rows)))
            found = replace(found, rows=found.rows + more.rows)
        return found

    def locate(
        self,
        document: DocumentName | None = None,
        *,
        id: str | int | None = None,
        input: str | os.PathLike[str] | None = None,
        line: int | None = None,
        steps: range | None = None,
        world_size: int | None = None,
    ) -> list[Location]:
        """Each matching document, with the steps and rows that have it.

        Without `steps`, it looks up to `max_steps`, or else through the next whole pass.
        """
        if steps is None and self._max_steps is not None:
            steps = range(self._max_steps)
        fields = {
            "id": None if id is None else str(id).encode(errors="replace").decode(),
            "input": input and file_name(input),
            "line": line,
            "document": None if document is None else as_reference(document),
            "steps": as_steps("steps", steps),
            "step": self._step,
            "world_size": self._world_size(world_size),
        }
        return list(self._ask(convert(fields, DocumentQuery, "locate")).locations)

    def digest(self, steps: range) -> int:
        """The sum of `batch.digest` over these steps and all ranks, modulo 2**64."""
        if not (left := as_steps("steps", steps)):
            raise UsageError("give a range of steps, such as range(100, 200).")
        total = 0
        while left.start < left.stop:
            part: digest.Digest = self._ask(digest.DigestQuery(left))
            left, total = Steps(part.steps.stop, left.stop), total + int(part.digest, 16)
        return total % digest.MODULUS

    def row_ids(self, epoch: int | None = None) -> Iterator[tuple[str, int]]:
        """The (source, id) of each row that an epoch delivers, in order, over all ranks."""
        names = self._plan.names
        epoch = self._epoch if epoch is None else whole("epoch", epoch) or 0
        self._epoch_steps(epoch)
        blocks = self._connection.backend.epoch_rows(self._plan, epoch, self._max_steps)
        return (
            (names[source], row_id)
            for sources, ids in blocks
            for source, row_id in zip(sources.tolist(), ids.tolist(), strict=True)
        )

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._connection.backend.tokenizer_json(self.info.tokenizer_sha256)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, query: Value) -> Any:
        return self._connection.backend.ask(self._plan, query)

    def _world_size(self, asked: int | None) -> int:
        return whole("world_size", asked, 1) or self._ranks.share.world_size

    def _adopt(self, plan: Plan, ordering: Ordering | None = None) -> None:
        self._plan, self._plan_text = plan, plan_text(plan)
        self._ordering = ordering or ordering_of(plan)

    def _agree(self, others: dict[str, Any]) -> None:
        """Compare with the other ranks, on the plan, the cursor and `others`."""
        own = {"max_steps": self._max_steps, "cursor": tuple(self._cursor)} | others
        plan = self._ranks.agree(self._plan, own, self._pinned_now)
        self._pinned_now = False
        if plan is not self._plan:
            self._adopt(plan)

    def _current_ordering(self) -> Ordering:
        if self._ordering.plan.growing:
            self._ordering = ordering_of(self._connection.backend.resolve(self._plan))
        return self._ordering

    def _epoch_steps(self, epoch: int) -> range:
        return self._current_ordering().epoch_steps(epoch, self._max_steps)

    @property
    def _epoch(self) -> int:
        return self._cursor.epoch

    def _check_pace(self, ordering: Ordering, step: int) -> None:
        """Refuse a run whose coming steps this process could not read."""

    def _move(self, step: int) -> None:
        """Go to the start of a step."""
        self._ordering.check_place(step)
        self._handed = 0
        self._place(step)

    def _place(self, step: int) -> None:
        """Forget what was read ahead."""
        self._connection.stop_reading()
        timeline = self._ordering.timeline
        self._step = timeline.unskipped(step)
        self._cursor = timeline.cursor(self.settings.seed, self._step)


def _resolve(backend: Backend, settings: Settings, timeout: float) -> Plan:
    """A follower may well start before the builder has made the dataset."""
    deadline, said = time.monotonic() + timeout, False
    while settings.follow and not backend.exists() and time.monotonic() < deadline:
        if not said:
            log.warning("waiting up to %g s for the dataset to appear", timeout)
        said = True
        time.sleep(POLL_SECONDS)
    return backend.resolve(settings)
