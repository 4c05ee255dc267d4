"""Reads the tokens of selected rows, several steps at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.catalog import Catalog
from tokenreel.stream.layouts.base import Spans
from tokenreel.stream.plan.following import progress
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.plan.quarantine import fill, stretches_in
from tokenreel.stream.readahead import Temperature
from tokenreel.stream.selection import Selection, Selector, Share
from tokenreel.stream.settings import Settings

MAX_STEP_TOKENS = 2**26  # for one rank

_CHUNKS_AHEAD = 1  # announced to the kernel, while the data is cold
_CHUNK_STEPS = 256
# The order costs little for each row but much for each call, so it is computed well ahead.
# A selected row takes memory, so where chunks are kept small, so are selections.
_LEAST_SELECTED, _CHUNK_BYTES_A_ROW, _SELECTION_CHUNKS = 4096, 256, 64


Size = Callable[[], int]  # asked again as the stream goes on


class Chunk(NamedTuple):
    """One rank's rows for consecutive steps."""

    first_step: int
    cursors: Sequence[Cursor]  # where each step starts, then where the next chunk does
    step_rows: Sequence[int]
    sources: Ints  # for each row, an index into the plan's pins
    row_ids: Ints
    lengths: Ints
    tokens: NDArray[Any]  # the rows, end to end, as narrow as they are stored
    breaks: Ints  # with `document_mask`: the indexes of tokens at which a segment starts
    blanks: Ints  # the start and stop of each stretch of quarantined tokens, which are zero
    documents: Ints  # these three are for layout="documents"
    window_starts: Ints
    crop_offsets: Ints
    pins: Sequence[Pin] = ()  # when following: the shards now relied on, if they have changed

    def part(self, first: int, stop: int) -> tuple[NDArray[Any], Ints, Ints]:
        """The tokens, lengths and blanks of some of its rows."""
        low, high = int(self.lengths[:first].sum()), int(self.lengths[:stop].sum())
        return self.tokens[low:high], self.lengths[first:stop], stretches_in(self.blanks, low, high)


class Waiting(NamedTuple):
    """The next step is not built yet. Ask again after a pause."""

    reason: str


class Request(NamedTuple):
    dataset: str
    plan: Plan
    cursor: Cursor
    share: Share
    max_steps: int | None = None  # the stream ends before this step


def check_share(settings: Settings, batch_size: int, share: Share) -> None:
    share.check(batch_size)
    tokens = batch_size // share.world_size * settings.width
    if tokens > MAX_STEP_TOKENS:
        raise UsageError(
            f"one rank's step would have {tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,}. "
            "Use a smaller global_batch_size or seq_len, or more ranks."
        )


def stream(catalog: Catalog, request: Request, chunk_bytes: Size) -> Iterator[Chunk | Waiting]:
    """Every step from the cursor on, across epochs. The first chunk is one step, to come soon."""
    dataset, plan, cursor, share, max_steps = request
    while True:
        selector = Selector(catalog, dataset, plan)
        plan, ordering = selector.plan, selector.ordering
        news = plan.pins if request.plan.growing else ()
        stop = ordering.ready_steps if max_steps is None else min(ordering.ready_steps, max_steps)
        try:
            first = ordering.step_at(cursor)
        except UnavailableError:
            first = None
        if first is not None:
            for size in ordering.batch_sizes(first, max_steps):
                check_share(plan.settings, size, share)
            for chunk in chunks(selector, cursor.seed, range(first, stop), share, chunk_bytes):
                cursor = chunk.cursors[-1]
                yield chunk._replace(pins=news) if news else chunk
                news = ()
            if not plan.growing or (max_steps is not None and max(first, stop) >= max_steps):
                return
        while all(catalog.open(name or dataset) is s for name, s in selector.snapshots.items()):
            yield Waiting(progress(selector.ordering, selector.snapshots))


def chunks(
    selector: Selector, seed: int, steps: range, share: Share, chunk_bytes: Size
) -> Iterator[Chunk]:
    """No chunk crosses a skip or a change of batch size."""
    temperature = Temperature()
    blocks = (
        (selector.select(seed, some, share), some, per_chunk)
        for some, per_chunk in _blocks(selector, steps, share, chunk_bytes)
    )
    block = next(blocks, None)
    while block:
        selection, some, per_chunk = block
        # The next block tells what to read ahead, but must not delay the first batch.
        ahead = selector.array.reader.distant or (temperature.cold and some.start > steps.start)
        block = next(blocks, None) if ahead else None
        later = block[0].spans if block else None
        yield from read(selector, selection, seed, some, per_chunk, temperature, later)
        block = block or next(blocks, None)


def _blocks(
    selector: Selector, steps: range, share: Share, chunk_bytes: Size
) -> Iterator[tuple[range, int]]:
    """The steps to select at a time, which grow in number, and how many go in a chunk."""
    timeline, count = selector.ordering.timeline, 1
    for run in timeline.delivered(steps):
        rows = -(-timeline.batch_size(run.start) // share.world_size)
        step_bytes = rows * selector.plan.settings.width * selector.array.dtype.itemsize
        while run:
            size = chunk_bytes()
            per_chunk = min(max(size // step_bytes, 1), _CHUNK_STEPS)
            selected = max(size // _CHUNK_BYTES_A_ROW, _LEAST_SELECTED)
            most = per_chunk * min(max(selected // (per_chunk * rows), 1), _SELECTION_CHUNKS)
            yield run[: min(count, most)], per_chunk
            run, count = run[min(count, most) :], min(max(count * 4, per_chunk), most)


def read(
    selector: Selector,
    selection: Selection,
    seed: int,
    steps: range,
    per_chunk: int,
    temperature: Temperature,
    later: Spans | None = None,
) -> Iterator[Chunk]:
    settings, array, spans = selector.plan.settings, selector.array, selection.spans
    row_starts, span_starts = starts_of(selection.step_rows), starts_of(spans.counts)
    token_starts, lengths = starts_of(spans.lengths), selection.lengths
    breaks = blanks = documents = window_starts = crops = np.empty(0, np.int64)
    if settings.document_mask or selector.quarantine:
        edges, owners, _ = array.pieces(spans.starts, spans.lengths)
        breaks = edges[:-1] if settings.document_mask else breaks
        step_starts = token_starts[span_starts[row_starts]]
        in_steps = steps.start + step_starts.searchsorted(edges[:-1], "right") - 1
        held = np.flatnonzero(selector.quarantine.holds(owners, in_steps))
        blanks = np.stack([edges[held], edges[held + 1]], axis=1).ravel()
    if settings.layout == "documents":
        documents, crops = array.document_at(spans.starts), selection.crops
        window_starts = spans.starts - crops - array.document_spans(documents)[0]
        documents -= selector.document_bases[selection.sources]

    cursors = selector.ordering.timeline.cursors(seed, steps)
    announced, temperature.announced = temperature.announced, 0
    for first in range(0, len(steps), per_chunk):
        stop = min(first + per_chunk, len(steps))
        rows = slice(row_starts[first], row_starts[stop])
        pieces = slice(span_starts[rows.start], span_starts[rows.stop])
        low, high = token_starts[pieces.start], token_starts[pieces.stop]
        if array.reader.distant:
            wanted = np.stack(spans[1:])[:, pieces.start :]
            array.announce(*(np.hstack([wanted, later[1:]]) if later else wanted))
        with temperature.measuring():
            if temperature.cold and not array.reader.distant:
                horizon = span_starts[row_starts[min(stop + _CHUNKS_AHEAD * per_chunk, len(steps))]]
                coming, announced = (
                    slice(max(announced, pieces.start), horizon),
                    max(announced, horizon),
                )
                array.announce(spans.starts[coming], spans.lengths[coming])
                if later and stop == len(steps):  # so that the next block's start is under way
                    temperature.announced = count = pieces.stop - pieces.start
                    array.announce(later.starts[:count], later.lengths[:count])
            tokens = array.read(spans.starts[pieces], spans.lengths[pieces])
        blanked = stretches_in(blanks, low, high)
        fill(tokens, blanked, 0)
        yield Chunk(
            first_step=steps[first],
            cursors=cursors[first : stop + 1],
            step_rows=selection.step_rows[first:stop].tolist(),
            sources=selection.sources[rows],
            row_ids=selection.ids[rows],
            lengths=lengths[rows],
            tokens=tokens,
            breaks=breaks[breaks.searchsorted(low) : breaks.searchsorted(high)] - low,
            blanks=blanked,
            documents=documents[rows],
            window_starts=window_starts[rows],
            crop_offsets=crops[rows],
        )
