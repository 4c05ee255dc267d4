"""Batches for a GPU: narrow tokens go in one copy from pinned memory, and are widened there."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenreel.arrays import ceil_div, starts_of
from tokenreel.stream.read.collate import Collator, NarrowBatch
from tokenreel.stream.read.widen import IGNORED, boundaries
from tokenreel.stream.settings import Settings

_ALIGNMENT = 8  # so that each array can be viewed as its own type
_BLANKED, _NO_LOSS, _PADDING = 1, 2, 4  # the bits of a cell's flags
# torch can do little with unsigned types, so they are read as these, and the sign is then masked.
_SIGNED = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Slot(NamedTuple):
    """Where one array is, in its batch's bytes."""

    start: int
    stop: int
    item_size: int


class _Packed(NamedTuple):
    """One batch, in pinned memory."""

    data: torch.Tensor  # (bytes,)
    slots: dict[str, _Slot]
    shape: tuple[int, ...]
    hides_padding: bool
    longest_segment: int


class Staging(NamedTuple):
    """A `Device` for CUDA. It also works on the CPU, unpinned, which is how it is tested."""

    target: torch.device

    def stage(self, collator: Collator) -> Callable[[int], dict[str, Any]]:
        batches = [collator.narrow(number) for number in range(len(collator.loss_tokens))]
        arrays = [_arrays(batch) for batch in batches]
        slots = [_slots(own) for own in arrays]
        sizes = [_aligned(max(slot.stop for slot in own.values())) for own in slots]
        memory = self._pinned(sum(sizes))
        packed = []
        for batch, own, places, data in zip(
            batches, arrays, slots, memory.split(sizes), strict=True
        ):
            _write(own, places, data.numpy())
            _, _, padding, segments = batch.masks
            longest = 0 if segments is None else int(segments.max())
            packed.append(_Packed(data, places, batch.inputs.shape, padding is not None, longest))
        return lambda number: self._widen(packed[number], collator.settings)

    def ahead(self, collator: Collator, count: int) -> Iterator[list[dict[str, Any]]]:
        return iter(())  # the copy belongs on the training thread's stream

    def _pinned(self, size: int) -> torch.Tensor:
        """It is never written to again, and torch reuses it only after every copy is done."""
        if self.target.type != "cuda":
            return torch.empty(size, dtype=torch.uint8)
        with torch.cuda.device(self.target):  # or this thread would open a context on GPU 0
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def _widen(self, packed: _Packed, settings: Settings) -> dict[str, Any]:
        """As `widen` does. Nothing here waits for the GPU."""
        data = packed.data.to(self.target, non_blocking=True)
        sent = {
            name: data[start:stop].view(_SIGNED[item_size])
            for name, (start, stop, item_size) in packed.slots.items()
        }
        input_ids = _unsigned(sent["inputs"]).view(packed.shape)
        targets = _unsigned(sent.get("targets", sent["inputs"])).view(packed.shape)
        inputs = {"input_ids": input_ids, "targets" if settings.shift else "labels": targets}
        if "flags" in sent:
            flags = sent["flags"].view(packed.shape)
            input_ids.masked_fill_((flags & _BLANKED).bool(), settings.pad_id or 0)
            targets.masked_fill_((flags & _NO_LOSS).bool(), IGNORED)
            if packed.hides_padding:
                inputs["attention_mask"] = ((flags & _PADDING) == 0).long()
        if "edges" in sent:
            edges = sent["edges"]
            cells = input_ids.numel()
            firsts = edges[:-1].repeat_interleave(edges.diff().long(), output_size=cells)
            inputs["position_ids"] = (torch.arange(cells, device=self.target) - firsts).view(
                packed.shape
            )
            if settings.flatten:
                return inputs | boundaries(edges.clone(), edges.clone(), packed.longest_segment)
        return inputs


def _arrays(batch: NarrowBatch) -> dict[str, NDArray[Any]]:
    """All that is sent for a batch."""
    arrays = {"inputs": batch.inputs}
    if batch.targets is not batch.inputs:
        arrays["targets"] = batch.targets
    blanked, loss_gaps, padding, segments = batch.masks
    if len(blanked) or len(loss_gaps) or padding is not None:
        flags = arrays["flags"] = np.zeros(batch.inputs.size, np.uint8)
        for stretches, bit in ((blanked, _BLANKED), (loss_gaps, _NO_LOSS), (padding, _PADDING)):
            for start, stop in () if stretches is None else stretches.tolist():
                flags[start:stop] |= bit
    if segments is not None:
        arrays["edges"] = starts_of(segments).astype(np.int32)
    return arrays


def _slots(arrays: dict[str, NDArray[Any]]) -> dict[str, _Slot]:
    starts = itertools.accumulate((_aligned(array.nbytes) for array in arrays.values()), initial=0)
    return {
        name: _Slot(start, start + array.nbytes, array.itemsize)
        for (name, array), start in zip(arrays.items(), starts, strict=False)
    }


def _write(arrays: dict[str, NDArray[Any]], slots: dict[str, _Slot], data: NDArray[Any]) -> None:
    for name, (start, stop, _) in slots.items():
        data[start:stop].view(arrays[name].dtype).reshape(arrays[name].shape)[...] = arrays[name]


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _unsigned(tokens: torch.Tensor) -> torch.Tensor:
    """As new int64 values."""
    bits = min(8 * tokens.element_size(), 32)
    return tokens.long().bitwise_and(2**bits - 1)
