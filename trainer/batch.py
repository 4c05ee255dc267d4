"""A batch, and how a block of rows becomes batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.order.timeline import Cursor
from tokenreel.stream.inspect.digest import digest_rows
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import RowBlock, TokenColumns
from tokenreel.stream.read.collate import Collator
from tokenreel.stream.read.widen import widen
from tokenreel.trainer.devices import Convert


class Batch(dict[str, Any]):
    """One micro-batch: a dict of model inputs alone, so `model(**batch)` works.

    `input_ids` and `labels` (with `shift`, `targets`) are int64, of shape (rows, seq_len). Some
    settings add `attention_mask` or `position_ids`, of that shape too. The rest is in attributes.

    A rank that a short step leaves without rows gets one filler row: its source is None, its id is
    -1, and it has no loss tokens.
    """

    step: int
    cursor: Cursor  # where the step starts
    ends_step: bool  # this is the step's last micro-batch
    loss_tokens: int  # how many targets count towards the loss
    sources: list[str | None]  # (rows,)
    row_ids: Ints  # (rows,)
    lengths: Ints  # (rows,) real tokens; with `shift`, that includes the last target
    # These three are for layout="documents".
    documents: Ints | None = None  # (rows,) each one's number in its source
    window_starts: Ints | None = None  # (rows,) where the window starts in that document
    crop_offsets: Ints | None = None  # (rows,) the tokens that `crop` took from its front
    _hashed: tuple[Ints, TokenColumns]  # the lengths and tokens of its real rows

    @property
    def digest(self) -> int:
        """A hash of its step and tokens. Add those of many, modulo 2**64, for `Loader.digest`."""
        return digest_rows(self.step, *self._hashed)


class Pace(NamedTuple):
    """How a rank's part of a step is divided."""

    rows: int  # in each micro-batch
    micro_batches: int


def batches(
    block: RowBlock, plan: Plan, pace: Pace, convert: Convert | None
) -> Iterator[tuple[Batch, Cursor]]:
    """Each micro-batch, with the cursor to save once it has been handed over."""
    settings = plan.settings
    steps, rows, tokens, _ = block
    edges = _batch_edges(steps.rows, pace)
    collator = Collator(block, edges, settings)
    row_edges = edges.tolist()
    token_edges = starts_of(rows.lengths)[edges].tolist()
    names = np.array(plan.names, object)[rows.sources].tolist()
    hashed = TokenColumns.marked(tokens.ids, quarantined=tokens.quarantined)
    single_documents = LAYOUTS[settings.layout].single_documents
    for number, loss_tokens in enumerate(collator.loss_tokens):
        batch = Batch(widen(collator.narrow(number), settings))
        if convert:
            for key, value in batch.items():
                batch[key] = value if type(value) is int else convert(value)
        index, place = divmod(number, pace.micro_batches)
        ends_step = place + 1 == pace.micro_batches
        own = slice(row_edges[number], row_edges[number + 1])
        lengths = rows.lengths[own]
        batch.__dict__ = {  # one assignment is quicker than eight
            "step": steps.first + index,
            "cursor": steps.cursors[index],
            "ends_step": ends_step,
            "loss_tokens": loss_tokens,
            "sources": names[own] or [None],
            "row_ids": _or_filler(rows.ids[own], -1),
            "lengths": _or_filler(lengths, 0),
            "_hashed": (lengths, hashed.part(token_edges[number], token_edges[number + 1])),
        }
        if single_documents:
            batch.documents = _or_filler(rows.documents[own], -1)
            batch.window_starts = _or_filler(rows.window_starts[own], 0)
            batch.crop_offsets = _or_filler(rows.crop_offsets[own], 0)
        yield batch, steps.cursors[index + 1] if ends_step else batch.cursor


def moved(batch: Batch, device: Any) -> Batch:
    """The same batch, attributes and all, with its tensors on a device."""
    batch.update({k: v.to(device, non_blocking=True) for k, v in batch.items() if hasattr(v, "to")})
    return batch


def _batch_edges(step_rows: Ints, pace: Pace) -> Ints:
    """Each batch's first row, then the total. A short step's last batches may have no rows."""
    step_starts = starts_of(step_rows)
    within = np.minimum(np.arange(pace.micro_batches) * pace.rows, step_rows[:, None])
    return np.append(step_starts[:-1, None] + within, step_starts[-1])


def _or_filler(values: Ints, filler: int) -> Ints:
    return values if len(values) else np.array([filler])
