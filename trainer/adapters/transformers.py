"""Hugging Face's `Trainer`, fed by a Loader."""

from collections.abc import Iterator
from typing import Any

import transformers

from tokenreel.errors import MismatchError, UsageError
from tokenreel.trainer.adapters.accumulation import in_steps_of
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader

__all__ = ["Trainer"]

_KEY = "tokenreel"


class Trainer(transformers.Trainer):
    """Takes `loader` in place of `train_dataset`, and keeps its state in trainer_state.json."""

    def __init__(self, *arguments: Any, loader: Loader, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.train_dataset is not None:
            raise UsageError("the loader supplies the batches. Leave out `train_dataset`.")
        if self.args.max_steps <= 0:
            raise UsageError("set the run's length with `max_steps` in the TrainingArguments.")
        if loader.settings.shift:
            raise UsageError("transformers' models shift their labels. Leave out shift=True.")
        self.loader = loader
        self.add_callback(_Resume(loader))

    def get_train_dataloader(self) -> Any:
        """Not prepared by accelerate, which would shard the rank's rows again."""
        return _Batches(self.loader, self.args.gradient_accumulation_steps)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is already in its place, so nothing is skipped."""
        return dataloader

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        self.state.stateful_callbacks[_KEY] = self.loader.state_dict()  # a checkpoint starts here
        super().save_model(*arguments, **keywords)


class _Batches:
    def __init__(self, loader: Loader, micro_batches: int) -> None:
        self._loader, self._micro_batches = loader, micro_batches

    def __iter__(self) -> Iterator[Batch]:
        return in_steps_of(self._loader, self._micro_batches, "gradient_accumulation_steps")


class _Resume(transformers.TrainerCallback):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if _KEY in state.stateful_callbacks:
            self._loader.load_state_dict(state.stateful_callbacks[_KEY])
        elif state.global_step and not self._loader.step:
            raise MismatchError(
                "cannot resume: this checkpoint has no tokenreel state, so the data would start "
                f"again. To go on from a step, call loader.seek(step={state.global_step}) first."
            )
