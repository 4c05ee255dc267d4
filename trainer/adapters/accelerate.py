"""A training loop on accelerate, fed by a Loader."""

from collections.abc import Iterator
from typing import Any

from tokenreel.trainer.adapters.isolation import isolate
from tokenreel.trainer.adapters.parallel import Parallelism, fit
from tokenreel.trainer.adapters.steps import Accumulation, durable, training_steps, weighted
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader

__all__ = ["attach"]

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"


def attach(accelerator: Any, loader: Loader) -> Iterator[Batch]:
    """The rest of the run, on the accelerator's device. Call it before preparing the model.

    Multiply a batch's summed loss by `batch.loss_scale`. From now on, `save_state` and `load_state`
    include the loader.
    """
    parallelism = Parallelism.of(accelerator)
    fit(loader, accelerator, parallelism)
    accelerator.register_for_checkpointing(loader)
    deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
    if deepspeed and deepspeed.deepspeed_config.get(_MICRO_BATCH, "auto") == "auto":
        deepspeed.deepspeed_config[_MICRO_BATCH] = loader._pace.batch_rows(loader.global_batch_size)

    def batches() -> Iterator[Batch]:
        accumulation = Accumulation(accelerator, _ACCUMULATION)
        accumulation.check(loader)
        shape = isolate(loader, accelerator._models)
        for step in training_steps(loader):
            accumulation.set(len(step))
            accelerator.step = 0  # `accumulate` counts from here
            # DeepSpeed is told where a step ends, but divides by the count that it began with.
            divisor = deepspeed.deepspeed_config[_ACCUMULATION] if deepspeed else len(step)
            for batch in weighted(step, divisor * parallelism.context):
                yield durable(shape(batch), accelerator.device)

    return batches()
