"""Keeps a framework's optimizer steps, and its checkpoints, in line with a loader's steps."""

from collections.abc import Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from tokenreel.errors import require
from tokenreel.order.timeline import Cursor
from tokenreel.trainer.batch import Batch, moved, with_attributes
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.step import Step

_attributes: Any = WeakIdKeyDictionary()  # of the batch that each tensor came in
_counts: Any = (
    WeakIdKeyDictionary()
)  # asked for and last written, since a later stage may reuse them


class DurableBatch(Batch):
    """A batch that keeps its attributes when it is rebuilt around its own tensors.

    Lightning, DDP, FSDP and Trainer all do that, as `type(batch)(items)`.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for value in self.values():
            if hasattr(value, "to") and value in _attributes:
                self.__dict__ = dict(_attributes[value])
                break


def durable(batch: Batch, device: Any) -> Batch:
    """The batch on its device, where a framework then has no need to replace its tensors."""
    kept = with_attributes(DurableBatch(moved(batch, device)), batch)
    for value in kept.values():
        if hasattr(value, "to"):
            _attributes[value] = kept.__dict__
    return kept


def weighted(step: Step, factor: float) -> Iterator[Batch]:
    """A step's batches, with `loss_scale` multiplied by what the framework will divide by."""
    for batch in step:
        batch.loss_scale *= factor
        yield batch


def batch_counts(loader: Loader) -> set[int]:
    """Each number of micro-batches that a step of the run has."""
    shapes = loader._position.ordering.shapes(0, None)
    return {loader._pace.micro_batches(shape.rows) for shape in shapes}


def training_steps(loader: Loader) -> Iterator[Step]:
    """The rest of the run. Even on a held-out split, it goes on and does not start again."""
    return loader._delivery.steps(one_epoch=False)


class Accumulation:
    """A framework's count of batches in a step: an attribute that is made to follow the loader."""

    def __init__(self, owner: Any, option: str) -> None:
        self._owner = owner
        self._option = option
        present = getattr(owner, option)
        asked, written = _counts.get(owner, (present, present))
        self.asked: int = asked if present == written else present  # by the program

    def check(self, loader: Loader) -> None:
        """A count that was asked for, and that no step has, is a mistake."""
        own = loader.micro_batches
        require(
            self.asked == 1 or self.asked in batch_counts(loader),
            f"{self._option} is {self.asked}, but step {loader.step} has {own} batches on each "
            f"rank. Leave it out, set it to {own}, or change the loader's micro_batch_size.",
        )

    def set(self, count: int) -> None:
        setattr(self._owner, self._option, count)
        _counts[self._owner] = self.asked, count


class Unlearnt:
    """The step that a framework has taken, but that its optimizer may not have applied yet."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._taken: tuple[int, int, Cursor] | None = None

    def take(self, optimizer_steps: int) -> None:
        """Just before a step's batches are read."""
        self._taken = optimizer_steps, self._loader._position.moves, self._loader.cursor

    def state(self, optimizer_steps: int) -> dict[str, Any]:
        """The loader's state after the last step that was applied, unless it was moved since."""
        state = self._loader.state_dict()
        if self._taken and self._taken[:2] == (optimizer_steps, self._loader._position.moves):
            return state | self._taken[2]._asdict()
        return state
