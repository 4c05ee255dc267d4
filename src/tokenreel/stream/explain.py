"""What a step holds: each row's documents, where they came from, and their text."""

import numpy as np

from tokenreel.arrays import groups, starts_of
from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.manifest import Count
from tokenreel.stream.documents import Document, decoder, describe_documents
from tokenreel.stream.selection import Selector, Share, WorldSize, rank_of
from tokenreel.values import Value

# So that a reply fits a client's usual 4 MiB limit.
_MOST_TOKENS, _MOST_PIECES = 2**17, 4096


class StepQuery(Value, frozen=True, kw_only=True):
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


class ExplainedRow(Value, frozen=True):
    row: int = 0  # its place in the step, over all ranks
    rank: int = 0
    source: str = ""
    row_id: int = 0
    pieces: tuple[Piece, ...] = ()


class Explanation(Value, frozen=True):
    step: int = 0
    cursor: Cursor = Cursor(0, 0, 0)
    skipped: bool = False  # these rows are not delivered
    step_rows: int = 0
    rows: tuple[ExplainedRow, ...] = ()
    note: str = ""


def explain(selector: Selector, query: StepQuery) -> Explanation:
    plan, ordering, array, step = selector.plan, selector.ordering, selector.array, query.step
    seed, timeline = plan.settings.seed, ordering.timeline
    ordering.check_steps(range(step, step + 1))
    _, positions = selector.positions(seed, range(step, step + 1), Share())
    if query.first_row >= len(positions):
        raise UsageError(f"step {step} has no row {query.first_row}: it has {len(positions)}.")
    most = min(max(_MOST_TOKENS // plan.settings.width, 1), _MOST_PIECES)
    chosen = positions[query.first_row :][: min(query.page_rows or most, most)]
    _, sources, ids, spans, _ = selection = selector.at(seed, chosen, chosen)

    edges, documents, starts = array.pieces(spans.starts, spans.lengths)
    firsts = edges.searchsorted(starts_of(selection.lengths))  # each row's first piece
    count = max(int(firsts.searchsorted(_MOST_PIECES, "right")) - 1, 1)
    documents = documents[: firsts[count]]
    described: dict[int, Document] = {}
    for source, where in groups(np.repeat(sources[:count], np.diff(firsts[: count + 1]))):
        numbers = documents[where] - selector.document_bases[source]
        found = describe_documents(selector.arrays[source], plan.pins[source].name, numbers)
        described |= zip(where.tolist(), found, strict=True)
    array.announce(spans.starts, spans.lengths)
    tokens = array.read(spans.starts, spans.lengths)
    decode, note = decoder(selector.catalog.open(selector.dataset))
    held = selector.quarantine.holds(documents, step).tolist()

    def piece(i: int) -> Piece:
        own = tokens[edges[i] : edges[i + 1]].tolist()
        return Piece(described[i], int(starts[i]), len(own), held[i], decode(own))

    rows = tuple(
        ExplainedRow(
            row=query.first_row + i,
            rank=rank_of(query.first_row + i, len(positions), query.world_size),
            source=plan.pins[sources[i]].name,
            row_id=int(ids[i]),
            pieces=tuple(map(piece, range(firsts[i], firsts[i + 1]))),
        )
        for i in range(count)
    )
    skipped = timeline.unskipped(step) != step
    return Explanation(step, timeline.cursor(seed, step), skipped, len(positions), rows, note)
