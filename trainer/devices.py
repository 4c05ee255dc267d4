"""Makes a block's batches into arrays or tensors, where the caller wants them."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tokenreel.errors import UsageError
from tokenreel.extras import needs
from tokenreel.stream.read.collate import Collator
from tokenreel.stream.read.widen import widen, widen_together

MakeInputs = Callable[[int], dict[str, Any]]  # of a block's batch, by its number


class Device(Protocol):
    """Where batches go."""

    @property
    def target(self) -> Any:
        """The torch device, or None for numpy."""

    def stage(self, collator: Collator) -> MakeInputs:
        """Runs ahead, on another thread. What it gives runs on the training thread."""

    def ahead(self, collator: Collator, count: int) -> Iterator[list[dict[str, Any]]]:
        """Each batch's inputs, `count` at a time, unless only the training thread can make them."""


class Widening(NamedTuple):
    """A `Device` whose batches are widened on the CPU, and then converted one array at a time."""

    target: Any = None
    convert: Callable[[Any], Any] | None = None

    def stage(self, collator: Collator) -> MakeInputs:
        return lambda number: self._converted(widen(collator.narrow(number), collator.settings))

    def ahead(self, collator: Collator, count: int) -> Iterator[list[dict[str, Any]]]:
        if self.target is None or self.target.type == "cpu":
            for some in widen_together(collator, count):
                yield list(map(self._converted, some))

    def _converted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if convert := self.convert:
            for key, value in inputs.items():
                inputs[key] = value if type(value) is int else convert(value)
        return inputs


def device_for(name: Any) -> Device:
    """From the `device` argument of a loader."""
    if name == "numpy" or (name is None and not importlib.util.find_spec("torch")):
        return Widening()
    with needs("train"):
        import torch
    try:
        target = torch.device("cpu" if name is None else name)
        target = torch.empty(0, device=target).device  # also fixes "cuda" to the current GPU
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"cannot use device {name!r} ({reason}). Try 'cpu' or 'numpy'.") from None
    if target.type == "cuda":
        from tokenreel.trainer.staging import Staging

        return Staging(target)
    if target.type == "cpu":
        return Widening(target, torch.from_numpy)
    return Widening(target, lambda array: torch.from_numpy(array).to(target))
