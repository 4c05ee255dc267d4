"""Where a loader is in its run. It counts only what the training loop has received."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tokenreel.order.timeline import Cursor
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.plan.state import SavedPlan

Visit = tuple[int, int]  # a step, and which time the loader has come to it


class Position:
    """A plan, and a place in it. All that it answers is the same on every rank.

    Only `ordering` may differ: while a build is followed, it has what this rank last heard.
    """

    plan: Plan  # as it is saved
    ordering: Ordering
    step: int  # the next to be handed over, or the one under way
    cursor: Cursor  # where that step starts
    under_way: bool  # the loop has been given that step, or some of it
    handed: int  # of its micro-batches

    def __init__(self, plan: Plan, max_steps: int | None) -> None:
        self.max_steps = max_steps
        self.steps_ended = 0  # by this loader, wherever they were
        self.moves = 0  # so that a loop under way notices a seek
        self.adopt(plan)
        self.move(0)

    @property
    def global_batch_size(self) -> int:
        return self.ordering.timeline.batch_size(self.step)

    @property
    def next_step(self) -> int:
        """The first that has not begun."""
        return self.step + 1 if self.under_way else self.step

    @property
    def restarts(self) -> bool:
        """Whether the next loop starts again: a held-out split does, unless it was just moved."""
        return self.plan.settings.split != "train" and not self.just_moved

    @property
    def epoch(self) -> int:
        """That of the next loop."""
        return 0 if self.restarts else self.cursor.epoch

    @property
    def finished(self) -> bool:
        return self.ordering.ended_by(self.step, self.max_steps)

    @property
    def visit(self) -> Visit:
        return self.step, self.moves

    def state(self) -> dict[str, Any]:
        return self._saved.state(self.cursor)

    def adopt(self, plan: Plan, ordering: Ordering | None = None) -> None:
        """Take another plan. `move` or `settle` must follow if it changes the steps."""
        self.ordering = ordering or ordering_of(plan)
        self.plan = plan
        self._saved = SavedPlan.of(plan)

    def learn(self, pins: Sequence[Pin]) -> None:
        """Hear how far the followed build has got."""
        heard = self.ordering.plan
        if heard.growing and heard.pins != pins:
            self.ordering = ordering_of(replace(self.plan, pins=tuple(pins)))

    def move(self, step: int) -> None:
        """Go to the start of a step."""
        self.ordering.check_place(step)
        self.step = step
        self.under_way = False
        self.handed = 0
        self.moves += 1
        self.just_moved = True
        self.settle()

    def settle(self) -> None:
        """Pass over steps that are skipped, and find the cursor."""
        timeline = self.ordering.timeline
        self.step = timeline.unskipped(self.step)
        self.cursor = timeline.cursor(self.plan.settings.seed, self.step)

    def begin_step(self) -> Visit:
        """The loop is given the whole step, even if it had some of its batches before."""
        self.under_way = True
        self.handed = 0
        self.just_moved = False
        return self.visit

    def hand_over(self) -> None:
        """A batch that is not the step's last has been handed over."""
        self.under_way = True
        self.handed += 1

    def end_step(self, following: Cursor | None = None) -> None:
        """Go on to the next step. Its cursor is worked out, unless it is given."""
        timeline = self.ordering.timeline
        self.steps_ended += 1
        self.step = timeline.unskipped(self.step + 1)
        self.cursor = following or timeline.cursor(self.cursor.seed, self.step)
        self.under_way = False
        self.handed = 0
