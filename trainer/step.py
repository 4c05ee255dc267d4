"""A step of the optimizer, and the count of targets that its loss is divided by."""

from collections.abc import Callable, Iterator

from tokenreel.stream.inspect.targets import Targets, TargetsQuery, all_targets
from tokenreel.stream.plan.plan import Plan
from tokenreel.trainer.backends.base import Backend
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.position import Position
from tokenreel.trainer.ranks.find import Ranks


class Step:
    """One step of a run: this rank's micro-batches, and how to weigh their loss.

        for step in loader.steps():
            for batch in step:
                (summed_loss(batch) * step.loss_scale).backward()
            optimizer.step()

    The gradient is then that of the mean over all the step's targets, on any number of ranks.
    """

    number: int
    loss_tokens: int  # the targets of all ranks
    loss_scale: float  # world_size / loss_tokens, since DDP and FSDP average; 0 if there are none

    def __init__(
        self,
        number: int,
        loss_tokens: int,
        world_size: int,
        micro_batches: int,
        make: Callable[[int], Batch],
    ) -> None:
        self.number = number
        self.loss_tokens = loss_tokens
        self.loss_scale = world_size / loss_tokens if loss_tokens else 0.0
        self._micro_batches = micro_batches
        self._make = make

    def __len__(self) -> int:
        return self._micro_batches

    def __iter__(self) -> Iterator[Batch]:
        for place in range(self._micro_batches):
            batch = self._make(place)
            batch.loss_scale = self.loss_scale
            yield batch


class TargetCounter:
    """Counts a step's targets over all ranks. Only the plan and the launch decide how."""

    def __init__(self, ranks: Ranks, backend: Backend) -> None:
        self._ranks = ranks
        self._backend = backend
        self._told: tuple[Plan | None, Targets] = None, Targets()

    def count(self, position: Position, own: int) -> int:
        """For the step at a position, of whose targets this rank has `own`."""
        plan = position.plan
        if self._ranks.share.world_size == 1:
            return own
        if all_targets(plan):
            width = position.ordering.settings_at(position.step).width
            return position.ordering.step_rows(position.step) * (width - 1)
        if group := self._ranks.group():
            return group.total(own)
        asked_of, told = self._told
        if asked_of is not plan or position.step not in told.steps.range:
            told = self._backend.ask(plan, TargetsQuery(position.step))
            self._told = plan, told
        return told.targets[position.step - told.steps.start]
