"""How a block of rows becomes batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.order.timeline import Cursor
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.read.block import RowBlock, stretches_in
from tokenreel.stream.read.collate import Collator
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.devices import Device
from tokenreel.trainer.pace import Pace

# A larger batch is widened as it is handed over, which is quicker, since it is then in the cache.
_MOST_TOKENS_MADE_AHEAD = 2**15
_TOKENS_AT_ONCE = 2**17


class Batches:
    """The batches of one block, ready to be handed over one at a time."""

    def __init__(self, block: RowBlock, ordering: Ordering, pace: Pace, device: Device) -> None:
        steps, rows, tokens, pins = block
        settings = self.settings = ordering.settings_at(steps.first)
        batch_size = ordering.timeline.batch_size(steps.first)
        self.steps = range(steps.first, steps.first + len(steps.rows))
        self.cursors = steps.cursors  # (steps + 1,)
        self.per_step = pace.micro_batches(batch_size)
        self.batch_rows = pace.batch_rows(batch_size)  # in a full batch
        self.pins = pins
        edges = _batch_edges(steps.rows, self.batch_rows, self.per_step)
        self._collator = Collator(block, edges, settings)
        self._inputs = device.stage(self._collator)
        self._rows = rows
        self._tokens = tokens
        self._row_edges = edges.tolist()
        self._names = np.array(ordering.plan.names, object)[rows.sources].tolist()
        self._single_documents = LAYOUTS[settings.layout].single_documents
        self._masks = self._collator.masks
        self._device = device
        self._made: dict[int, Batch] = {}

    def in_turn(self, most_steps: int) -> Iterator[range]:
        """Its steps, some at a time. Small batches are made first, for up to `most_steps`."""
        steps = self.steps
        tokens = self.batch_rows * self.settings.seq_len
        count = min(_TOKENS_AT_ONCE // (tokens * self.per_step), most_steps)
        if tokens <= _MOST_TOKENS_MADE_AHEAD and count:
            for made in self._device.ahead(self._collator, count * self.per_step):
                for number, inputs in enumerate(made, self._number(steps.start, 0)):
                    self._made[number] = self._batch(number, inputs)
                yield steps[:count]
                steps = steps[count:]
        if steps:
            yield steps

    def make(self, step: int, place: int) -> Batch:
        """One of a step's micro-batches. Each call gives one of its own."""
        number = self._number(step, place)
        return self._made.pop(number, None) or self._batch(number, self._inputs(number))

    def _number(self, step: int, place: int) -> int:
        return (step - self.steps.start) * self.per_step + place

    def _batch(self, number: int, inputs: dict[str, Any]) -> Batch:
        index, place = divmod(number, self.per_step)
        batch = Batch(inputs)
        collator = self._collator
        rows = self._rows
        own = slice(self._row_edges[number], self._row_edges[number + 1])
        low = collator.token_edges[number]
        high = collator.token_edges[number + 1]
        lengths = rows.lengths[own]
        quarantined = stretches_in(self._tokens.quarantined, low, high)
        untrained = stretches_in(self._tokens.untrained, low, high)
        filler = low == high
        batch.__dict__ = {  # one assignment is quicker than nine
            "step": self.steps.start + index,
            "cursor": self.cursors[index],
            "ends_step": place + 1 == self.per_step,
            "loss_tokens": collator.loss_tokens[number],
            "sources": [None] if filler else self._names[own],
            "row_ids": np.array([-1]) if filler else rows.ids[own],
            "lengths": np.array([0]) if filler else lengths,
            "_hashed": (self._tokens.ids[low:high], lengths, quarantined, untrained),
            "_segments": self._masks[number].segments,
        }
        if self._single_documents:
            batch.documents = np.array([-1]) if filler else rows.documents[own]
            batch.window_starts = np.array([0]) if filler else rows.window_starts[own]
            batch.crop_offsets = np.array([0]) if filler else rows.crop_offsets[own]
        return batch

    def loss_tokens(self, step: int) -> int:
        """This rank's targets in a step."""
        first = self._number(step, 0)
        return sum(self._collator.loss_tokens[first : first + self.per_step])

    def cursor_after(self, step: int) -> Cursor:
        return self.cursors[step - self.steps.start + 1]


def _batch_edges(step_rows: Ints, batch_rows: int, per_step: int) -> Ints:
    """Each batch's first row, then the total. A short step's last batches may have no rows."""
    step_starts = starts_of(step_rows)
    within = np.minimum(np.arange(per_step) * batch_rows, step_rows[:, None])
    return np.append(step_starts[:-1, None] + within, step_starts[-1])
