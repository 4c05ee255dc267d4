"""A training loop on accelerate, fed by a Loader."""

from collections.abc import Iterator
from typing import Any

from tokenreel.trainer.adapters.accumulation import in_steps_of
from tokenreel.trainer.batch import Batch, moved
from tokenreel.trainer.loader import Loader

__all__ = ["attach"]


def attach(accelerator: Any, loader: Loader) -> Iterator[Batch]:
    """The rest of the run, on the accelerator's device. Use this in place of `prepare`.

    From now on, `save_state` and `load_state` include the loader.
    """
    accelerator.register_for_checkpointing(loader)

    def batches() -> Iterator[Batch]:
        accelerator.step = 0  # `accumulate` counts from here; a state is always at a step's start
        count = accelerator.gradient_accumulation_steps
        for batch in in_steps_of(loader, count, "gradient_accumulation_steps"):
            yield moved(batch, accelerator.device)

    return batches()
