"""Batches of one fixed shape, for trainers that compile or send them by shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.errors import require
from tokenreel.stream.read.collate import input_lengths
from tokenreel.stream.read.widen import IGNORED
from tokenreel.stream.settings import Settings
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader

_NEEDED = {"shift": True, "flatten": False, "device": "numpy"}


class Fixed(NamedTuple):
    """Each array is (rows, seq_len), whatever the layout, and in a short step too."""

    inputs: Ints
    targets: Ints  # shifted; -100 where there is no loss
    positions: Ints
    segments: Ints  # in each row from 1, and 0 for padding. Without `document_mask`, there is one.


def for_fixed(arguments: Mapping[str, Any], **own: Any) -> dict[str, Any]:
    """A loader's arguments, with the adapter's own and those that `fixed` relies on."""
    for name, value in (_NEEDED | own).items():
        require(
            arguments.get(name, value) == value,
            f"this adapter sets `{name}` to {value!r}. Leave it out.",
        )
    return {**arguments, **_NEEDED, **own}


def check_length(loader: Loader, seq_len: int, option: str) -> None:
    require(
        loader.seq_len == seq_len,
        f"the rows of step {loader.step} have {loader.seq_len} tokens, and {option} is {seq_len}. "
        f"End a launch at each change of length, and resume with {option} at the new one.",
    )


def fixed(batch: Batch, rows: int, settings: Settings) -> Fixed:
    shape = rows, settings.seq_len
    own = tuple(map(slice, batch["input_ids"].shape))
    inputs = np.full(shape, settings.pad_id)
    inputs[own] = batch["input_ids"]
    targets = np.full(shape, IGNORED)
    targets[own] = batch["targets"]
    real = np.zeros((rows, 1), np.int64)
    real[own[0], 0] = np.where(batch.lengths > 0, input_lengths(batch.lengths, settings), 0)
    columns = np.arange(settings.seq_len)
    padding = columns >= real
    positions = np.tile(columns, (rows, 1))
    if settings.document_mask:
        positions[own] = batch["position_ids"]
        positions = np.where(padding, columns - real, positions)
    segments = np.where(padding, 0, (positions == 0).cumsum(1))
    return Fixed(inputs, targets, positions, segments)
