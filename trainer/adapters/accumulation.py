"""Keeps a framework's optimizer steps in line with a loader's."""

from collections.abc import Iterator

from tokenreel.errors import UsageError
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader


def in_steps_of(loader: Loader, micro_batches: int, option: str) -> Iterator[Batch]:
    """The rest of the run. A checkpoint inside one of the loader's steps would repeat its rows."""
    batches = loader.forever()
    while True:
        if not loader.finished and (own := loader.micro_batches) != micro_batches:
            raise UsageError(
                f"{option} is {micro_batches}, but step {loader.step} has {own} batches on each "
                f"rank. Set it to {own}, or change the loader's micro_batch_size."
            )
        if (batch := next(batches, None)) is None:
            return
        yield batch
