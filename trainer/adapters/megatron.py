"""Megatron-LM's `--dataloader-type external`, fed by a Loader."""

import os
from typing import Any, Self

import numpy as np
import torch
from megatron.core import num_microbatches_calculator, parallel_state
from msgspec.structs import replace

from tokenreel.errors import MismatchError, require
from tokenreel.stream.plan.rules import settings_fields
from tokenreel.stream.read.widen import IGNORED
from tokenreel.trainer.adapters.fixed import Fixed, check_length, fixed, for_fixed
from tokenreel.trainer.loader import Loader

__all__ = ["ExternalIterator"]


class ExternalIterator:
    """Micro-batches as `GPTDataset` and its sampler give them, from where Megatron has got to.

    `args` are Megatron's. They supply the length, the batch sizes and the samples consumed. The
    other arguments are a Loader's, for the training run even when `split` is another.
    """

    def __init__(
        self, dataset: str | os.PathLike[str], args: Any, split: str = "train", **arguments: Any
    ) -> None:
        if "world_size" not in arguments and "group" not in arguments:
            arguments["rank"] = parallel_state.get_data_parallel_rank()
            arguments["world_size"] = parallel_state.get_data_parallel_world_size()
        if "settings" not in arguments and "state" not in arguments:
            sizes = {"seq_len": args.seq_length, "global_batch_size": args.global_batch_size}
            arguments = sizes | arguments
        own = {"micro_batch_size": args.micro_batch_size}
        if not _changes_length(arguments):
            own["seq_len"] = args.seq_length
        # Megatron counts every sample, so no step may be short.
        self.loader = Loader(dataset, **for_fixed(arguments, **own, epoch_end="carry"))
        self._args = args
        self._trains = split == "train"
        consumed = args.consumed_train_samples
        if not self._trains:
            with self.loader as training:
                size = getattr(args, "eval_global_batch_size", None) or args.global_batch_size
                self.loader = training.held_out(
                    split, epoch_end="carry", global_batch_size=size, seq_len=args.seq_length
                )
            consumed = args.consumed_valid_samples if split == "validation" else 0
        self._check_isolation()
        self.loader._delivery.trainer_steps = getattr(args, "train_iters", None)
        self.loader.seek(step=_step_after(self.loader, consumed))
        self._batches = self.loader.forever()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        """Its memory is never reused, since Megatron keeps batches for reruns."""
        if self._trains:
            self._check_ramp()
        check_length(self.loader, self._args.seq_length, "--seq-length")
        settings = replace(self.loader.settings, seq_len=self.loader.seq_len)
        batch = fixed(next(self._batches), self._args.micro_batch_size, settings)
        scored = batch.targets != IGNORED
        arrays = {
            "tokens": batch.inputs,
            "labels": np.where(scored, batch.targets, 0),
            "loss_mask": scored.astype(np.float32),
            "position_ids": batch.positions,
        }
        if self._option("dataloader_inter_document_masking"):
            arrays |= _boundaries(batch)
        elif self._option("create_attention_mask_in_dataloader"):
            arrays["attention_mask"] = _hidden(batch)
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def _option(self, name: str) -> bool:
        return bool(getattr(self._args, name, False))

    def _check_isolation(self) -> None:
        document_mask = self.loader.settings.document_mask
        by_mask = all(
            map(self._option, ["reset_attention_mask", "create_attention_mask_in_dataloader"])
        )
        require(
            document_mask == (by_mask or self._option("dataloader_inter_document_masking")),
            "documents are kept apart only if both sides do it. Give document_mask=True together "
            "with Megatron's --dataloader-inter-document-masking, or with --reset-attention-mask "
            "and a mask that is made in the dataloader; or give none of them.",
        )
        for name in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask"):
            require(
                document_mask or not self._option(name),
                f"--{name.replace('_', '-')} would have no effect. It is a part of keeping "
                "documents apart, with document_mask=True. Do that, or leave it out.",
            )

    def _check_ramp(self) -> None:
        """Megatron decides the count. Steps of another size would not resume onto the same rows."""
        if num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
            return
        theirs = num_microbatches_calculator.get_num_microbatches()
        loader = self.loader
        require(
            theirs == loader.micro_batches,
            f"Megatron takes {theirs} micro-batches in step {loader.step}, and the loader has "
            f"{loader.micro_batches}. Give it the same global_batch_size, and any ramp as "
            "`schedule`.",
        )


def _changes_length(arguments: dict[str, Any]) -> bool:
    """Such a run has its own first seq_len, since Megatron's is that of the present launch."""
    if "state" in arguments:
        return True
    return bool((settings_fields(arguments.get("settings")) | arguments).get("max_seq_len"))


def _step_after(loader: Loader, consumed: int) -> int:
    timeline = loader._position.ordering.timeline
    left = consumed
    for run in timeline.delivered(range(timeline.steps)):
        steps, spare = divmod(left, timeline.batch_size(run.start))
        if steps <= len(run):
            if spare and steps < len(run):
                break
            if not spare:
                return run.start + steps
        left -= len(run) * timeline.batch_size(run.start)
    raise MismatchError(
        f"cannot resume: no step of this run starts after {consumed:,} samples. Use the "
        "global_batch_size and `schedule` that the run began with."
    )


def _boundaries(batch: Fixed) -> dict[str, Any]:
    rows, seq_len = batch.positions.shape
    edges = np.full((rows, seq_len + 1), seq_len, np.int32)
    for row, positions in zip(edges, batch.positions, strict=True):
        starts = np.flatnonzero(positions == 0)
        row[: len(starts)] = starts
    return {"cu_seqlens": edges, "max_seqlen": np.diff(edges).max(1)}


def _hidden(batch: Fixed) -> Any:
    """Of shape (rows, 1, seq_len, seq_len): True where a query may not see a key."""
    columns = np.arange(batch.positions.shape[1])
    firsts = columns - batch.positions  # of each query's segment
    return ((columns > columns[:, None]) | (columns < firsts[:, :, None]))[:, None]
