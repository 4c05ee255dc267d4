"""Turns a narrow batch into a model's inputs. Every array returned is newly allocated."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.stream.read.collate import NarrowBatch, Stretches
from tokenreel.stream.settings import Settings

IGNORED = -100  # the target that cross-entropy skips


def widen(batch: NarrowBatch, settings: Settings) -> dict[str, Any]:
    """Widening twice beats a copy, which on some processors takes ten times as long."""
    input_ids = _filled(batch.inputs.astype(np.int64), batch.blanked, settings.pad_id or 0)
    targets = _filled(batch.targets.astype(np.int64), batch.loss_gaps, IGNORED)
    inputs: dict[str, Any] = {"input_ids": input_ids, target_key(settings): targets}
    if batch.padding is not None:
        inputs["attention_mask"] = _filled(np.ones_like(input_ids), batch.padding, 0)
    if batch.segments is not None:
        ramp = np.arange(max(batch.segments))
        positions = np.concatenate([ramp[:length] for length in batch.segments])
        inputs["position_ids"] = positions.reshape(input_ids.shape)
        if settings.flatten:
            edges = [0, *itertools.accumulate(batch.segments)]
            inputs |= {f"cu_seq_lens_{side}": np.array(edges, np.int32) for side in "qk"}
            inputs |= dict.fromkeys(["max_length_q", "max_length_k"], len(ramp))
    return inputs


def target_key(settings: Settings) -> str:
    return "targets" if settings.shift else "labels"


def _filled(array: NDArray[Any], stretches: Stretches, value: int) -> NDArray[Any]:
    if stretches:
        cells = array.reshape(-1)
        for start, stop in stretches:
            cells[start:stop] = value
    return array
