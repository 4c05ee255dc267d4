"""What a step holds: each row's documents, where they came from, and their text."""

import numpy as np

from tokenreel.arrays import starts_of
from tokenreel.errors import require
from tokenreel.order.timeline import Cursor
from tokenreel.store.manifest import Count
from tokenreel.store.parts import Part
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.documents import Document, decoder, describe_in_run
from tokenreel.stream.read.block import fill
from tokenreel.stream.read.outline import filled, outline, pieces_of
from tokenreel.stream.read.traffic import worth_caching
from tokenreel.stream.select.rows import Drawn, cut
from tokenreel.stream.select.share import Share, WorldSize, rank_of
from tokenreel.stream.select.steps import Selection, positions_of
from tokenreel.values import Value

# So that a reply fits a client's usual 4 MiB limit.
_MOST_TOKENS = 2**16
_MOST_PIECES = 4096


class StepQuery(Value, frozen=True, kw_only=True):
    """Asks for a step's rows, from `first_row` on."""

    step: Count = 0
    world_size: WorldSize = 1
    first_row: Count = 0
    page_rows: Count = 0  # 0 gives as many as fit a reply


class Piece(Value, frozen=True):
    """The part of a document that a row has."""

    document: Document
    start: int = 0  # in the document
    tokens: int = 0
    quarantined: bool = False  # the batch has padding in its place
    text: str = ""
    parts: tuple[Part, ...] = ()  # the same text, with special and trained tokens told apart


class ExplainedRow(Value, frozen=True):
    """A row of a step, as pieces of documents."""

    row: int = 0  # its place in the step, over all ranks
    rank: int = 0
    source: str = ""
    row_id: int = 0
    pieces: tuple[Piece, ...] = ()
    repetitive: bool = False  # `mask_repeats` takes it out of the loss
    loss_tokens: int | None = None  # its targets; a 0.1 server does not say


class Explanation(Value, frozen=True):
    """What a step holds, over all ranks."""

    step: int = 0
    cursor: Cursor = Cursor(0, 0, 0)
    skipped: bool = False  # these rows are not delivered
    step_rows: int = 0
    rows: tuple[ExplainedRow, ...] = ()
    note: str = ""  # why the text is shown as ids, if it is


def explain(bound: BoundPlan, query: StepQuery) -> Explanation:
    step = query.step
    steps = range(step, step + 1)
    seed = bound.settings.seed
    bound.ordering.check_steps(steps)
    _, positions = positions_of(bound, seed, steps, Share())
    require(
        query.first_row < len(positions),
        f"step {step} has no row {query.first_row}: it has {len(positions)}.",
    )
    most = min(max(_MOST_TOKENS // bound.ordering.settings_at(step).width, 1), _MOST_PIECES)
    page = positions[query.first_row :][: min(query.page_rows or most, most)]
    rows = cut(bound, seed, Drawn.at(bound, seed, page, np.full_like(page, step)))

    selection = Selection(steps, np.array([len(page)]), rows)
    pieces, held = pieces_of(bound, selection)
    firsts = pieces.edges.searchsorted(starts_of(rows.spans.row_lengths))  # each row's first piece
    count = max(int(firsts.searchsorted(_MOST_PIECES, "right")) - 1, 1)
    documents = describe_in_run(bound, pieces.documents[: firsts[count]])
    if not bound.array.distant or worth_caching(bound, steps, Share()):
        bound.array.announce(rows.spans.starts, rows.spans.lengths)
    tokens = bound.array.read(rows.spans.starts, rows.spans.lengths)
    block = filled(outline(bound, seed, selection), tokens.copy(), bound.settings)
    loss_tokens = block.loss_tokens().tolist()
    repetitive = np.isin(starts_of(block.rows.lengths), block.tokens.repetitive[:, 0])
    text = decoder(bound.snapshots[""], *bound.snapshots.values())
    masked = bound.array.has_mask(bound.array.document_spans(pieces.documents)[0])
    trained = np.ones(len(tokens), np.bool_)
    fill(trained, block.tokens.untrained, False)

    def piece(i: int) -> Piece:
        own = slice(pieces.edges[i], pieces.edges[i + 1])
        return Piece(
            document=documents[i],
            start=int(pieces.starts[i]),
            tokens=len(tokens[own]),
            quarantined=bool(held[i]),
            text=text.decode(tokens[own].tolist()),
            parts=text.parts(tokens[own], trained[own] if masked[i] else None),
        )

    explained = tuple(
        ExplainedRow(
            row=query.first_row + i,
            rank=rank_of(query.first_row + i, len(positions), query.world_size),
            source=bound.plan.pins[rows.sources[i]].name,
            row_id=int(rows.ids[i]),
            pieces=tuple(map(piece, range(firsts[i], firsts[i + 1]))),
            repetitive=bool(repetitive[i]),
            loss_tokens=loss_tokens[i],
        )
        for i in range(count)
    )
    timeline = bound.ordering.timeline
    skipped = timeline.unskipped(step) != step
    cursor = timeline.cursor(seed, step)
    return Explanation(step, cursor, skipped, len(positions), explained, text.note)
