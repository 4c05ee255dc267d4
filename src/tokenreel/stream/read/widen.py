"""Turns a narrow batch into a model's inputs. No two batches share any of their memory."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenreel.arrays import Ints, joined, starts_of
from tokenreel.stream.read.block import fill
from tokenreel.stream.read.collate import Collator, NarrowBatch
from tokenreel.stream.settings import Settings

IGNORED = -100  # the target that cross-entropy skips


def widen(batch: NarrowBatch, settings: Settings) -> dict[str, Any]:
    # Widening twice beats a copy, which on some processors takes ten times as long.
    input_ids = batch.inputs.astype(np.int64)
    targets = batch.targets.astype(np.int64)
    inputs = {"input_ids": input_ids, "targets" if settings.shift else "labels": targets}
    blanked, loss_gaps, padding, segments = batch.masks
    if len(blanked):
        fill(input_ids.reshape(-1), blanked, settings.pad_id or 0)
    if len(loss_gaps):
        fill(targets.reshape(-1), loss_gaps, IGNORED)
    if padding is not None:
        mask = inputs["attention_mask"] = np.ones_like(input_ids)
        fill(mask.reshape(-1), padding, 0)
    if segments is not None:
        inputs["position_ids"] = _positions(segments, input_ids.shape)
        if settings.flatten:
            edges = starts_of(segments).astype(np.int32)
            return inputs | boundaries(edges, edges.copy(), int(segments.max()))
    return inputs


def widen_together(collator: Collator, count: int) -> Iterator[list[dict[str, Any]]]:
    """A block's batches, `count` at a time. Where it can, this widens those as one."""
    settings = collator.settings
    numbers = range(len(collator.loss_tokens))
    stacked = collator.stacked(count) if collator.stackable and count > 1 else None
    edges = collator.edges.tolist()
    for first in numbers[::count]:
        if not stacked:
            yield [widen(collator.narrow(i), settings) for i in numbers[first : first + count]]
            continue
        inputs = widen(stacked.narrow(first // count), settings).items()
        own = [edge - edges[first] for edge in edges[first : first + count + 1]]
        parts = itertools.starmap(slice, itertools.pairwise(own))
        yield [{key: array[part] for key, array in inputs} for part in parts]


def _positions(segments: Ints, shape: tuple[int, ...]) -> Ints:
    ramp = np.arange(segments.max())
    positions = joined(ramp.view(np.uint8), np.zeros_like(segments), segments * ramp.itemsize)
    return positions.view(np.int64).reshape(shape)


def boundaries(queries: Any, keys: Any, longest: int) -> dict[str, Any]:
    """The edges of segments, and the longest one's length, as FlashAttention takes them."""
    return {
        "cu_seq_lens_q": queries,
        "cu_seq_lens_k": keys,
        "max_length_q": longest,
        "max_length_k": longest,
    }
