"""Hugging Face's `Trainer`, fed by a Loader."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from packaging.version import Version

from tokenreel.errors import MismatchError, require
from tokenreel.stream.read.widen import IGNORED
from tokenreel.trainer.adapters.isolation import check_isolated, isolate
from tokenreel.trainer.adapters.parallel import Parallelism, fit
from tokenreel.trainer.adapters.steps import (
    Accumulation,
    Unlearnt,
    batch_counts,
    durable,
    training_steps,
)
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.step import Step

__all__ = ["Trainer"]

_KEY = "tokenreel"
_OLDEST = "4.57"


class Trainer(transformers.Trainer):
    """Takes `loader` in place of `train_dataset`, and keeps its state in trainer_state.json.

    `eval_dataset` may be a loader too, or a dict of them.
    """

    checks_isolation = True  # a subclass that masks attention by itself can turn this off

    def __init__(self, *arguments: Any, loader: Loader, **keywords: Any) -> None:
        require(
            Version(transformers.__version__) >= Version(_OLDEST),
            f"this needs transformers {_OLDEST} or later, not {transformers.__version__}.",
        )
        super().__init__(*arguments, **keywords)
        args = self.args
        require(
            self.train_dataset is None,
            "the loader supplies the batches. Leave out `train_dataset`.",
        )
        require(
            args.max_steps > 0, "set the run's length with `max_steps` in the TrainingArguments."
        )
        args.ignore_data_skip = True  # the loader is put in its place, so nothing is skipped
        args.average_tokens_across_devices = False  # the divisor that it is given allows for that
        self.loader = loader
        self._parallelism = Parallelism.of(self.accelerator, getattr(self.model, "_tp_size", None))
        self._fit(loader)
        self._accumulation = Accumulation(args, "gradient_accumulation_steps")
        self._unlearnt = Unlearnt(loader)
        self._evaluated: list[tuple[torch.Tensor, int]] | None = None
        # Not an override, since it must also enclose a subclass's own loss.
        self.compute_loss: Any = functools.partial(self._weighed_loss, self.compute_loss)
        self.add_callback(_Hooks(self))

    def get_train_dataloader(self) -> Any:
        """Not prepared by accelerate, which would shard the rank's rows again."""
        self._take_back_unlearnt()
        # Trainer now works out an epoch's length from this, and ends a step there whatever comes.
        most = max(batch_counts(self.loader))
        self._accumulation.set(most)
        self.loader._delivery.trainer_steps = self.args.max_steps
        self._epoch_limit = self.args.max_steps * most
        return _Steps(self.loader)

    def get_batch_samples(self, steps: Iterator[Step], *_: Any) -> tuple[list[Batch], Any]:
        """One of the loader's steps, and what its summed loss is divided by."""
        if not self._count_holds():
            self.control.should_epoch_stop = True
            return [], None
        self._unlearnt.take(self.state.global_step)
        if (step := next(steps, None)) is None:
            self.control.should_training_stop = True
            return [], None
        self._epoch_batches += len(step)
        scale = step.loss_scale * self._parallelism.context
        divisor = torch.tensor(1 / scale if scale else 1.0, device=self.args.device)
        return [self._prepared(batch) for batch in step], divisor

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        """A checkpoint starts here. It may be asked for in the middle of a step."""
        self.state.stateful_callbacks[_KEY] = self._unlearnt.state(self.state.global_step)
        super().save_model(*arguments, **keywords)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        if not isinstance(chosen, Loader):
            return super().get_eval_dataloader(eval_dataset)
        require(
            self.compute_metrics is None,
            "evaluating on a loader gives the loss alone. Leave out `compute_metrics`.",
        )
        self._fit(chosen)
        return _HeldOut(chosen, self)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """On a loader, the loss is the mean over all targets, and not over batches."""
        if not isinstance(dataloader, _HeldOut):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        evaluated: list[tuple[torch.Tensor, int]] = []
        self._evaluated = evaluated
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._evaluated = None
        losses, counts = zip(*evaluated, strict=True)
        own = torch.tensor([sum(map(float, losses)), sum(counts)], device=self.args.device)
        loss, targets = self.accelerator.reduce(own).tolist()
        output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = loss / max(targets, 1)
        return output._replace(num_samples=dataloader.loader.epoch_rows)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *arguments, **keywords)
        with torch.no_grad(), self.compute_loss_context_manager():
            summed = self.compute_loss(model, inputs, num_items_in_batch=1)
        self._evaluated.append((summed, inputs.loss_tokens))
        return None, None, None

    def _weighed_loss(
        self,
        compute_loss: Any,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """A batch's summed loss over `num_items_in_batch`.

        Some losses divide by the count that they are given, and others take their own mean. Given
        the batch's own count, both are the mean.
        """
        if not isinstance(inputs, Batch) or num_items_in_batch is None:
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
        own = (labels != IGNORED).sum()
        weight = own / num_items_in_batch
        if model.training and self._divides_by_count():
            weight = weight * self.args.gradient_accumulation_steps
        divisor = own.clamp(min=1)
        if (gpus := self.args.n_gpu) > 1:  # DataParallel gives a row to each, and takes their mean
            divisor = (divisor / gpus).expand(gpus, 1)
        result = compute_loss(model, inputs, return_outputs, divisor)
        mean, outputs = result if return_outputs else (result, None)
        loss = torch.where(own > 0, mean.mean(), 0) * weight
        return (loss, outputs) if return_outputs else loss

    def _divides_by_count(self) -> bool:
        """Whether `training_step` is about to divide the loss by the batches in a step."""
        scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if scaled is None:
            scaled = self.model_accepts_loss_kwargs or self.compute_loss_func
        return not scaled

    def _fit(self, loader: Loader) -> None:
        require(
            not loader.settings.shift,
            "transformers' models shift their labels. Leave out shift=True.",
        )
        fit(loader, self.accelerator, self._parallelism)

    def _begin(self) -> None:
        """Once any checkpoint has been read, and the model has been wrapped."""
        saved = self.state.stateful_callbacks.get(_KEY)
        if saved:
            self.loader.load_state_dict(saved)
        elif self.state.global_step and not self.loader.step:
            raise MismatchError(
                "cannot resume: this checkpoint has no tokenreel state, so the data would start "
                f"again. To go on, first call loader.seek(step={self.state.global_step})."
            )
        self._accumulation.check(self.loader)
        self._shape = isolate(self.loader, [self.model])
        gives_logits = hasattr(self.model, "generate")
        if self.loader.settings.document_mask and gives_logits and self.checks_isolation:
            check_isolated(self.model_wrapped, self._shape, self.args.device)

    def _begin_epoch(self) -> None:
        """Trainer counts batches from an epoch's start, so each new count begins an epoch."""
        self._epoch_batches = 0
        self._accumulation.set(self.loader.micro_batches)
        require(
            self._count_holds(),
            f"a step has {self.loader.micro_batches} batches on each rank, more than Trainer "
            "expects of the whole run. Raise `max_steps`.",
        )

    def _count_holds(self) -> bool:
        count = self.loader.micro_batches
        fits = self._epoch_batches + count <= self._epoch_limit
        return bool(fits and count == self.args.gradient_accumulation_steps)

    def _take_back_unlearnt(self) -> None:
        """Training starts again, as after running out of memory, and a step may be half done."""
        state = self._unlearnt.state(self.state.global_step)
        if state != self.loader.state_dict():
            self.loader.load_state_dict(state)

    def _prepared(self, batch: Batch) -> Batch:
        return durable(self._shape(batch), self.args.device)


class _Steps:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Step]:
        return training_steps(self._loader)


class _HeldOut:
    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        self.loader = loader
        self._trainer = trainer

    def __iter__(self) -> Iterator[Batch]:
        shape = isolate(self.loader, [self._trainer.model])
        return (durable(shape(batch), self._trainer.args.device) for batch in self.loader)


class _Hooks(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin_epoch()
