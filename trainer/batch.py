"""A batch, and how a chunk of rows becomes batches."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import UsageError
from tokenreel.extras import needs
from tokenreel.order.timeline import Cursor
from tokenreel.stream.chunks import Chunk
from tokenreel.stream.collate import collate
from tokenreel.stream.digest import digest_rows
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.quarantine import stretches_in

Convert = Callable[[Any], Any]


class Batch(dict[str, Any]):
    """A mapping of model inputs alone, so `model(**batch)` works. The rest is in attributes.

    A rank that a short step leaves without rows gets one filler row: its source is None, its id is
    -1, and it has no loss tokens.
    """

    step: int
    cursor: Cursor  # where the step starts
    ends_step: bool  # this is the step's last micro-batch
    loss_tokens: int  # how many targets count towards the loss
    sources: list[str | None]
    row_ids: Ints
    lengths: Ints  # each row's real tokens; with `shift`, that includes its last target
    # With layout="documents": each row's document number in its source, where its window starts
    # in that document, and how many tokens `crop` dropped from the window's front.
    documents: Ints | None = None
    window_starts: Ints | None = None
    crop_offsets: Ints | None = None
    _rows: tuple[Any, Ints, Ints]  # the narrow tokens, their rows' lengths, and the blanks

    @property
    def digest(self) -> int:
        """A hash of its step and tokens. Add those of many, modulo 2**64, for `Loader.digest`."""
        return digest_rows(self.step, *self._rows)


def batches(
    chunk: Chunk, plan: Plan, micro_batch_size: int, per_step: int, convert: Convert | None
) -> Iterator[tuple[Batch, Cursor]]:
    """Each micro-batch, with the cursor to save once it has been handed over."""
    settings, tokens = plan.settings, chunk.tokens
    starts, names = starts_of(chunk.lengths).tolist(), _names(plan, chunk.sources)
    breaks, blanks, ids, cursors, step_stop = (
        chunk.breaks,
        chunk.blanks,
        chunk.row_ids,
        chunk.cursors,
        0,
    )
    for index, rows in enumerate(chunk.step_rows):
        stop, step_stop = step_stop, step_stop + rows
        for number in range(1, per_step + 1):
            first, stop = stop, min(stop + micro_batch_size, step_stop)
            low, high, lengths = starts[first], starts[stop], chunk.lengths[first:stop]
            if settings.document_mask:
                breaks = chunk.breaks[slice(*chunk.breaks.searchsorted([low, high]))] - low
            if len(chunk.blanks):
                blanks = stretches_in(chunk.blanks, low, high)
            own, ends_step = tokens[low:high], number == per_step
            inputs, loss_tokens = collate(own, lengths, breaks, blanks, settings)
            batch = Batch(inputs)
            if convert:
                for key, value in inputs.items():
                    batch[key] = value if type(value) is int else convert(value)
            batch.__dict__ = {  # one assignment is quicker than eight
                "step": chunk.first_step + index,
                "cursor": cursors[index],
                "ends_step": ends_step,
                "loss_tokens": loss_tokens,
                "sources": names[first:stop] or [None],
                "row_ids": ids[first:stop] if first < stop else np.array([-1]),
                "lengths": lengths if first < stop else np.array([0]),
                "_rows": (own, lengths, blanks),
            }
            if settings.layout == "documents":
                batch.documents = _part(chunk.documents, first, stop, -1)
                batch.window_starts = _part(chunk.window_starts, first, stop, 0)
                batch.crop_offsets = _part(chunk.crop_offsets, first, stop, 0)
            yield batch, cursors[index + ends_step]


def moved(batch: Batch, device: Any) -> Batch:
    """The same batch, attributes and all, with its tensors on a device."""
    batch.update({k: v.to(device, non_blocking=True) for k, v in batch.items() if hasattr(v, "to")})
    return batch


def _names(plan: Plan, sources: Ints) -> list[str | None]:
    pins = plan.pins
    return (
        [pins[0].name] * len(sources)
        if len(pins) == 1
        else [pins[s].name for s in sources.tolist()]
    )


def _part(values: Ints, first: int, stop: int, filler: int) -> Ints:
    return values[first:stop] if first < stop else np.array([filler])


def converter(device: Any) -> Convert | None:
    """How arrays become what the caller wants. None leaves them as numpy."""
    if device == "numpy" or (device is None and not importlib.util.find_spec("torch")):
        return None
    with needs("train"):
        import torch
    try:
        target = torch.device("cpu" if device is None else device)
        target = torch.empty(0, device=target).device  # also fixes "cuda" to the current GPU
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"cannot use device {device!r} ({reason}). Try 'cpu' or 'numpy'."
        ) from None
    if target.type == "cpu":
        return torch.from_numpy
    pinned = target.type == "cuda"

    def convert(value: Any) -> Any:
        tensor = torch.from_numpy(value)
        # Each batch has its own pinned memory, which torch reuses only after the copy is done.
        return (tensor.pin_memory() if pinned else tensor).to(target, non_blocking=pinned)

    return convert
