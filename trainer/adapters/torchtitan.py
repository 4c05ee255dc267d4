"""torchtitan 0.4, fed by a Loader."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from tokenreel.errors import require
from tokenreel.stream.read.widen import IGNORED
from tokenreel.trainer.adapters.fixed import check_length, fixed, for_fixed
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader

__all__ = ["DataLoader"]

_FIRST_SIZES = {"seq_len", "global_batch_size"}


class DataLoader(BaseDataLoader):
    """Rows of `max_context_length`, flat. Its state loads at any data-parallel degree."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset: str
        num_tokens_per_train_step: int  # as in `training`, which torchtitan does not pass on
        arguments: dict[str, Any] = field(default_factory=dict)  # a Loader's others
        split: str = "train"  # another is read as `held_out` gives it
        repeat: bool = True  # if not, one epoch; the validator sets it

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        for name, tokens in (
            ("num_tokens_per_microbatch_per_dp_rank", num_tokens_per_microbatch),
            ("num_tokens_per_train_step", config.num_tokens_per_train_step),
        ):
            require(
                tokens > 0 and tokens % max_context_length == 0,
                f"{name} is {tokens}. Use a multiple of max_context_length, {max_context_length}.",
            )
        self._config = config
        self._rows = num_tokens_per_microbatch // max_context_length
        self.max_num_documents = config.max_num_documents
        own = {
            "seq_len": max_context_length,
            "global_batch_size": config.num_tokens_per_train_step // max_context_length,
            "micro_batch_size": self._rows,
            "rank": dp_rank,
            "world_size": dp_world_size,
        }
        self._step_rows = own["global_batch_size"]
        if config.arguments.get("max_seq_len"):  # the run may have begun at other sizes
            own |= {key: config.arguments[key] for key in _FIRST_SIZES & config.arguments.keys()}
        self.loader = Loader(config.dataset, **for_fixed(config.arguments, **own))
        if config.split != "train":
            with self.loader as training:
                self.loader = training.held_out(
                    config.split, seq_len=max_context_length, global_batch_size=self._step_rows
                )
        self._settings = replace(self.loader.settings, seq_len=max_context_length)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        loader = self.loader
        batches = loader.forever() if self._config.repeat else iter(loader)
        while not loader.finished:
            self._check_shape()
            if (batch := next(batches, None)) is None:
                return
            yield self._converted(batch)

    def _check_shape(self) -> None:
        check_length(self.loader, self._settings.seq_len, "max_context_length")
        require(
            self.loader.global_batch_size == self._step_rows,
            "torchtitan's steps are all of one size, so this run cannot change its "
            "global_batch_size within a launch.",
        )

    def state_dict(self) -> dict[str, Any]:
        require(
            not self.loader._position.under_way,
            "this checkpoint falls inside one of the loader's steps, so a resume would repeat "
            "rows. Give the dataloader the same num_tokens_per_train_step as `training`.",
        )
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        self.loader.close()

    def _converted(self, batch: Batch) -> TokenizedTrainingMicrobatch:
        arrays = fixed(batch, self._rows, self._settings)
        documents = int(arrays.segments.max(1).sum())
        require(
            not self.max_num_documents or documents <= self.max_num_documents,
            f"a batch of step {batch.step} has {documents} documents. Raise max_num_documents.",
        )
        inputs, labels, positions, segments = (torch.from_numpy(a).flatten() for a in arrays)
        padding = segments == 0
        depth = self._config.num_mtp_layers
        targets, routed = get_mtp_token_counts(
            target_mask=labels != IGNORED,
            positions=positions,
            padding_mask=padding,
            num_mtp_layers=depth,
        )
        return TokenizedTrainingMicrobatch(
            input=inputs,
            labels=labels,
            positions=positions,
            padding_mask=padding,
            loss_token_counts=targets if depth else targets[0],
            routing_token_counts=routed,
        )
