"""A batch, and how a block of rows becomes batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.order.timeline import Cursor
from tokenreel.stream.inspect.digest import digest_rows
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.read.block import RowBlock, stretches_in
from tokenreel.stream.read.collate import Collator
from tokenreel.stream.read.widen import widen
from tokenreel.trainer.devices import Convert
from tokenreel.trainer.pace import Pace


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
    _hashed: tuple[NDArray[Any], Ints, Ints]  # its real rows, as `digest_rows` takes them

    @property
    def digest(self) -> int:
        """A hash of its step and tokens. Add those of many, modulo 2**64, for `Loader.digest`."""
        return digest_rows(self.step, *self._hashed)


class Batches:
    """The batches of one block, laid out and ready to be made one at a time."""

    def __init__(
        self, block: RowBlock, ordering: Ordering, pace: Pace, convert: Convert | None
    ) -> None:
        steps, rows, tokens, pins = block
        batch_size = ordering.timeline.batch_size(steps.first)
        self.steps = range(steps.first, steps.first + len(steps.rows))
        self.cursors = steps.cursors  # (steps + 1,)
        self.per_step = pace.micro_batches(batch_size)
        self.nbytes = tokens.ids.nbytes
        self.final_pins = () if any(pin.growing for pin in pins) else pins
        edges = _batch_edges(steps.rows, pace.batch_rows(batch_size), self.per_step)
        self._settings = ordering.plan.settings
        self._convert = convert
        self._collator = Collator(block, edges, self._settings)
        self._rows = rows
        self._row_edges = edges.tolist()
        self._names = np.array(ordering.plan.names, object)[rows.sources].tolist()
        self._tokens = tokens
        self._single_documents = LAYOUTS[self._settings.layout].single_documents

    def make(self, step: int, place: int) -> Batch:
        """One of a step's micro-batches."""
        index = step - self.steps.start
        number = index * self.per_step + place
        collator = self._collator
        batch = Batch(widen(collator.narrow(number), self._settings))
        if convert := self._convert:
            for key, value in batch.items():
                batch[key] = value if type(value) is int else convert(value)
        rows = self._rows
        first, stop = self._row_edges[number : number + 2]
        low, high = collator.token_edges[number : number + 2]
        own = slice(first, stop)
        lengths = rows.lengths[own]
        quarantined = stretches_in(self._tokens.quarantined, low, high)
        filler = first == stop
        batch.__dict__ = {  # one assignment is quicker than eight
            "step": step,
            "cursor": self.cursors[index],
            "ends_step": place + 1 == self.per_step,
            "loss_tokens": collator.loss_tokens[number],
            "sources": [None] if filler else self._names[own],
            "row_ids": np.array([-1]) if filler else rows.ids[own],
            "lengths": np.array([0]) if filler else lengths,
            "_hashed": (self._tokens.ids[low:high], lengths, quarantined),
        }
        if self._single_documents:
            batch.documents = np.array([-1]) if filler else rows.documents[own]
            batch.window_starts = np.array([0]) if filler else rows.window_starts[own]
            batch.crop_offsets = np.array([0]) if filler else rows.crop_offsets[own]
        return batch

    def cursor_after(self, step: int) -> Cursor:
        return self.cursors[step - self.steps.start + 1]


def moved(batch: Batch, device: Any) -> Batch:
    """The same batch, attributes and all, with its tensors on a device."""
    batch.update({k: v.to(device, non_blocking=True) for k, v in batch.items() if hasattr(v, "to")})
    return batch


def _batch_edges(step_rows: Ints, batch_rows: int, per_step: int) -> Ints:
    """Each batch's first row, then the total. A short step's last batches may have no rows."""
    step_starts = starts_of(step_rows)
    within = np.minimum(np.arange(per_step) * batch_rows, step_rows[:, None])
    return np.append(step_starts[:-1, None] + within, step_starts[-1])
