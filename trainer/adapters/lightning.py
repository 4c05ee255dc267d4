"""Lightning's `Trainer`, fed by a Loader."""

import os
from collections.abc import Iterator
from typing import Any

import lightning

from tokenreel.errors import UsageError
from tokenreel.trainer.adapters.accumulation import in_steps_of
from tokenreel.trainer.batch import Batch, moved
from tokenreel.trainer.loader import Loader

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):
    """Takes a Loader's arguments, and makes `loader` once Lightning has started the ranks."""

    loader: Loader

    def __init__(self, dataset: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__()
        self._arguments = {"dataset": dataset, **arguments}

    def setup(self, stage: str) -> None:
        if stage != "fit" or hasattr(self, "loader"):
            return
        if self.trainer.max_steps <= 0:
            raise UsageError("set the run's length with `max_steps` in Lightning's Trainer.")
        if self.trainer.limit_train_batches != 1.0:
            raise UsageError("`limit_train_batches` would cut steps short. Use `max_steps` alone.")
        mesh = getattr(self.trainer.strategy, "device_mesh", None)  # with tensor parallelism
        group = {} if mesh is None else {"group": mesh["data_parallel"]}
        self.loader = Loader(**group | self._arguments)

    def train_dataloader(self) -> Any:
        return _Batches(self.loader, self.trainer)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, Batch):
            return moved(batch, device)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict() if hasattr(self, "loader") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "loader"):
            self.loader.load_state_dict(state_dict)


class _Batches:
    """The whole run, as one of Lightning's epochs."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self._loader, self._trainer = loader, trainer

    def __len__(self) -> int:
        """Without a length, Lightning reads a batch ahead, which a checkpoint would then skip.

        It is never reached, so the epoch is still open if the run is extended.
        """
        return int((self._trainer.max_steps + 1) * self._trainer.accumulate_grad_batches)

    def __iter__(self) -> Iterator[Batch]:
        count = self._trainer.accumulate_grad_batches
        # A checkpoint from inside a step goes back to that step's start. So must Lightning's count.
        progress = self._trainer.fit_loop.epoch_loop.batch_progress.current
        if progress.ready % count:
            progress.ready -= progress.ready % count
            progress.started = progress.processed = progress.completed = progress.ready
        yield from in_steps_of(self._loader, count, "accumulate_grad_batches")
        self._trainer.should_stop = True  # the sources are exhausted
