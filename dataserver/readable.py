"""The calls that are for people: GetBatch, and the questions about a plan."""

from typing import Any

import numpy as np

from tokenreel.dataserver.plans import Plans
from tokenreel.errors import UnavailableError, UsageError, require
from tokenreel.order.timeline import Cursor
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.read.stream import ONE_STEP, Request, Waiting, stream
from tokenreel.stream.select.share import Share
from tokenreel.stream.settings import whole_seq_len
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire import messages
from tokenreel.wording import printable

_MOST_TOKENS = 2**18  # so that the reply fits a client's usual 4 MiB limit
_ROW_COST = 16  # a row's other fields count as this many tokens
_BY_REQUEST = {f"{question.rpc}Request": question for question in QUESTIONS.values()}


def get_batch(plans: Plans, request: pb.GetBatchRequest) -> pb.GetBatchResponse:
    catalog = plans.binder.catalog
    snapshot = catalog.open(request.dataset)
    settings = messages.read_settings(request.settings)
    cursor, share = start_of(request, settings.seed)
    step_cost = settings.global_batch_size * (whole_seq_len(settings) + settings.shift + _ROW_COST)
    require(
        step_cost <= _MOST_TOKENS * share.world_size,
        f"GetBatch gives at most {_MOST_TOKENS:,} tokens. Ask for one rank's "
        "part with `rank` and `world_size`, or use StreamBatches.",
    )
    plan = resolve(catalog, request.dataset, settings)
    wanted = Request(request.dataset, plan, cursor, share)
    block = next(stream(plans.binder, wanted, lambda: ONE_STEP), None)
    if block is None:
        raise UsageError("the run has ended at this cursor. Use an earlier one.")
    if isinstance(block, Waiting):
        raise UnavailableError(f"this step is not built yet: {block.reason}. Ask again later.")

    decode = load_tokenizer(snapshot.tokenizer_json()).decode if request.decode else None
    rows = block.rows
    tokens = [row.tolist() for row in np.split(block.tokens.ids, np.cumsum(rows.lengths))[:-1]]
    return pb.GetBatchResponse(
        step=block.steps.first,
        cursor=messages.cursor_message(block.steps.cursors[0]),
        next_cursor=messages.cursor_message(block.steps.cursors[1]),
        rows=[
            pb.Row(
                source=plan.pins[source].name,
                row_id=row_id,
                tokens=own,
                text=printable(decode(own)) if decode else "",
            )
            for source, row_id, own in zip(rows.sources, rows.ids.tolist(), tokens, strict=True)
        ],
    )


def answer(plans: Plans, request: Any) -> Any:
    """Any of `QUESTIONS`."""
    question = _BY_REQUEST[request.DESCRIPTOR.name]
    query = messages.read_value(request, question.query)
    reply = messages.as_fields(question.answer(plans.bound(request), query))
    if question.has_text and not request.raw:
        reply = _escaped(reply)
    return messages.message_of(getattr(pb, f"{question.rpc}Response"), reply)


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
    cursor = Cursor(seed, 0, 0)
    if request.HasField("cursor"):
        cursor = messages.read_cursor(request.cursor)
    require(
        seed in (0, cursor.seed),
        f"the settings have seed {seed} and the cursor has seed {cursor.seed}. Make them agree.",
    )
    return cursor, Share(request.rank, request.world_size or 1)
