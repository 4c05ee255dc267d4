"""The calls that are for people: GetBatch, and the questions about a plan."""

from typing import Any

import numpy as np

from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.catalog import Catalog
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.stream.chunks import Request, Waiting, stream
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.questions import QUESTIONS
from tokenreel.stream.selection import Selector, Share
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire import messages
from tokenreel.wording import printable

# So that the reply fits a client's usual 4 MiB limit. A row's other fields count as tokens.
_MOST_TOKENS, _ROW_COST = 2**18, 16
_BY_REQUEST = {f"{question.rpc}Request": question for question in QUESTIONS.values()}


def get_batch(catalog: Catalog, request: pb.GetBatchRequest) -> pb.GetBatchResponse:
    snapshot = catalog.open(request.dataset)
    settings = messages.read_settings(request.settings)
    cursor, share = start_of(request, settings.seed)
    if settings.global_batch_size * (settings.width + _ROW_COST) > _MOST_TOKENS * share.world_size:
        raise UsageError(
            f"GetBatch gives at most {_MOST_TOKENS:,} tokens. Ask for one rank's "
            "part with `rank` and `world_size`, or use StreamBatches."
        )
    plan = resolve(catalog, request.dataset, settings)
    chunk = next(stream(catalog, Request(request.dataset, plan, cursor, share), lambda: 0), None)
    if chunk is None:
        raise UsageError("the run has ended at this cursor. Use an earlier one.")
    if isinstance(chunk, Waiting):
        raise UnavailableError(f"this step is not built yet: {chunk.reason}. Ask again later.")

    decode = load_tokenizer(snapshot.tokenizer_json()).decode if request.decode else None
    rows = [row.tolist() for row in np.split(chunk.tokens, np.cumsum(chunk.lengths))[:-1]]
    return pb.GetBatchResponse(
        step=chunk.first_step,
        cursor=messages.cursor_message(chunk.cursors[0]),
        next_cursor=messages.cursor_message(chunk.cursors[1]),
        rows=[
            pb.Row(
                source=plan.pins[source].name,
                row_id=row_id,
                tokens=row,
                text=printable(decode(row)) if decode else "",
            )
            for source, row_id, row in zip(chunk.sources, chunk.row_ids.tolist(), rows, strict=True)
        ],
    )


def selector_for(catalog: Catalog, request: Any) -> Selector:
    """For a request's plan, or for a new run with its settings."""
    if request.HasField("plan"):
        plan = messages.read_plan(request.plan)
    else:
        plan = resolve(catalog, request.dataset, messages.read_settings(request.settings))
    return Selector(catalog, request.dataset, plan)


def answer(catalog: Catalog, request: Any) -> Any:
    """Any of `QUESTIONS`."""
    question = _BY_REQUEST[request.DESCRIPTOR.name]
    query = messages.read_value(request, question.query)
    reply = messages.as_fields(question.answer(selector_for(catalog, request), query))
    if not getattr(request, "raw", True):
        reply = _escaped(reply)
    return getattr(pb, f"{question.rpc}Response")(**reply)


def _escaped(value: Any) -> Any:
    """grpcurl's JSON leaves some control characters as they are."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_escaped, value))
    return printable(value) if isinstance(value, str) else value


def start_of(
    request: pb.GetBatchRequest | pb.StreamBatchesRequest, seed: int
) -> tuple[Cursor, Share]:
    cursor = (
        messages.read_cursor(request.cursor) if request.HasField("cursor") else Cursor(seed, 0, 0)
    )
    if seed and cursor.seed != seed:
        raise UsageError(
            f"the settings have seed {seed} and the cursor has seed {cursor.seed}. Make them agree."
        )
    return cursor, Share(request.rank, request.world_size or 1)
