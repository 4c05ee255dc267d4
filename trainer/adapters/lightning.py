"""Lightning's `Trainer`, fed by a Loader."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import lightning

from tokenreel.errors import require
from tokenreel.trainer.adapters.isolation import isolate
from tokenreel.trainer.adapters.parallel import use_gpu
from tokenreel.trainer.adapters.steps import (
    Accumulation,
    Unlearnt,
    batch_counts,
    durable,
    training_steps,
    weighted,
)
from tokenreel.trainer.batch import Batch, moved
from tokenreel.trainer.loader import Loader

__all__ = ["DataModule"]

_OPTION = "accumulate_grad_batches"


class DataModule(lightning.LightningDataModule):
    """Takes a Loader's arguments, and makes `loader` once Lightning has started the ranks.

    With `validation`, it validates on `loader.held_out()`. That may be a dict of overrides.
    """

    loader: Loader

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        validation: bool | Mapping[str, Any] = False,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self._arguments = {"dataset": dataset, **arguments}
        if validation is not False:  # Lightning looks at whether this method is its own
            self._overrides = {} if validation is True else dict(validation)
            self.val_dataloader = self._held_out

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if stage == "fit":
            require(
                trainer.max_steps > 0,
                "set the run's length with `max_steps` in Lightning's Trainer.",
            )
            require(
                trainer.limit_train_batches == 1.0,
                "`limit_train_batches` would cut steps short. Use `max_steps` alone.",
            )
        if stage in ("fit", "validate") and not hasattr(self, "loader"):
            mesh = getattr(trainer.strategy, "device_mesh", None)  # with tensor parallelism
            group = {} if mesh is None else {"group": mesh["data_parallel"]}
            self.loader = Loader(**group | self._arguments)
            self._unlearnt = Unlearnt(self.loader)
            use_gpu(self.loader, trainer.strategy.root_device)

    def train_dataloader(self) -> Any:
        self.loader._delivery.trainer_steps = self.trainer.max_steps
        return _Run(self.loader, self._unlearnt, self.trainer)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, Batch):
            return moved(batch, device)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return self._unlearnt.state(self.trainer.global_step) if hasattr(self, "loader") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "loader"):
            self.loader.load_state_dict(state_dict)

    def _held_out(self) -> Any:
        return _HeldOut(self.loader.held_out(**self._overrides), self.trainer)


class _Run:
    """The whole run, as one of Lightning's epochs."""

    def __init__(self, loader: Loader, unlearnt: Unlearnt, trainer: Any) -> None:
        self._loader = loader
        self._unlearnt = unlearnt
        self._trainer = trainer
        self._accumulation = Accumulation(trainer, _OPTION)

    def __len__(self) -> int:
        """Without a length, Lightning reads a batch ahead. It is never reached."""
        return int((self._trainer.max_steps + 1) * max(batch_counts(self._loader)))

    def __iter__(self) -> Iterator[Batch]:
        trainer = self._trainer
        loader = self._loader
        self._accumulation.check(loader)
        shape = isolate(loader, [trainer.lightning_module])
        for step in training_steps(loader):
            self._unlearnt.take(trainer.global_step)
            for batch in weighted(step, self._accumulate(len(step))):
                yield durable(shape(batch), trainer.strategy.root_device)
        trainer.should_stop = True  # the sources are exhausted

    def _accumulate(self, count: int) -> int:
        """Make the next `count` batches one step. Gives what their loss will be divided by."""
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization:
            return 1
        deepspeed = trainer.strategy.handles_gradient_accumulation
        require(
            not deepspeed or count == trainer.accumulate_grad_batches,
            f"under DeepSpeed {_OPTION} cannot change, and step {self._loader.step} needs it to be "
            f"{count}. Start or resume the run with that.",
        )
        self._accumulation.set(count)
        # A step ends where the batches so far are a multiple of the count. So renumber them, as if
        # every step had this count: it may have changed, or a checkpoint may have cut a step.
        loop = trainer.fit_loop
        done = trainer.global_step * count
        progress = loop.epoch_loop.batch_progress.current
        progress.ready = progress.started = progress.processed = progress.completed = done
        loop._data_fetcher.fetched = done
        loop._data_fetcher.length = loop.max_batches = (trainer.max_steps + 1) * count
        self._schedule_validation(count)
        return count * count if deepspeed else count  # both Lightning and DeepSpeed divide

    def _schedule_validation(self, count: int) -> None:
        """Keep it at the same steps, whatever their count. A fraction is of the whole run."""
        trainer = self._trainer
        interval = trainer.val_check_interval
        if isinstance(interval, int):
            trainer.val_check_batch = max(interval * count // self._accumulation.asked, 1)
        elif isinstance(interval, float):
            trainer.val_check_batch = max(int(interval * trainer.max_steps), 1) * count
        # With None, Lightning would go by a number of batches that is not renumbered.
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch or 1


class _HeldOut:
    def __init__(self, loader: Loader, trainer: Any) -> None:
        self._loader = loader
        self._trainer = trainer

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        shape = isolate(self._loader, [self._trainer.lightning_module])
        for batch in self._loader:
            batch.loss_scale = 1 / max(batch.loss_tokens, 1)  # for its own mean
            yield durable(shape(batch), self._trainer.strategy.root_device)
