"""Row blocks as StreamBatchesResponse messages.

protobuf would copy the tokens twice at each end. Fields may come in any order, so this puts the
tokens' field first itself, and leaves the rest to protobuf. Any other client reads it as usual.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.order.timeline import cursors_of
from tokenreel.stream.read.block import RowBlock, RowColumns, StepColumns, TokenColumns
from tokenreel.stream.read.stream import Waiting
from tokenreel.v1 import data_pb2 as pb
from tokenreel.values import plain
from tokenreel.wire.messages import integers, read_pins
from tokenreel.wire.versions import understood


class Column(NamedTuple):
    """A column of integers, and the field that carries it."""

    level: str  # of `RowBlock`
    name: str
    field: str
    shape: tuple[int, ...] = (-1,)


# The loss mask is not among them: each end makes it from the marks.
COLUMNS = (
    Column("steps", "rows", "step_rows"),
    Column("rows", "sources", "sources"),
    Column("rows", "ids", "row_ids"),
    Column("rows", "lengths", "lengths"),
    Column("rows", "documents", "documents"),
    Column("rows", "window_starts", "window_starts"),
    Column("rows", "crop_offsets", "crop_offsets"),
    Column("tokens", "breaks", "breaks"),
    Column("tokens", "quarantined", "blanks", (-1, 2)),
    Column("tokens", "untrained", "masked", (-1, 2)),
    Column("tokens", "repetitive", "untrained", (-1, 2)),
)

# A message starts with `token_size` and the tag and length of `tokens`, in exactly 8 bytes, so
# that the tokens are aligned.
_SIZE_TAG = pb.StreamBatchesResponse.TOKEN_SIZE_FIELD_NUMBER << 3
_TOKENS_TAG = pb.StreamBatchesResponse.TOKENS_FIELD_NUMBER << 3 | 2
_LENGTH_BYTES = 5  # a varint, padded to a fixed size
_HEAD = 8


SEND_PLAN = pb.StreamBatchesResponse(send_plan=True).SerializeToString()


def encode_block(block: RowBlock | Waiting) -> bytes:
    if isinstance(block, Waiting):
        return pb.StreamBatchesResponse(
            waiting=block.reason, working=block.working
        ).SerializeToString()
    seeds, epochs, offsets = zip(*block.steps.cursors, strict=True)
    columns = {c.field: getattr(getattr(block, c.level), c.name) for c in COLUMNS}
    rest = pb.StreamBatchesResponse(
        first_step=block.steps.first,
        seed=seeds[0],
        epochs=epochs,
        offsets=offsets,
        pins=plain(block.pins) if block.pins else None,
        **{field: column.ravel().tolist() for field, column in columns.items() if len(column)},
    )
    ids = block.tokens.ids
    return b"".join([_head(ids), ids.data, rest.SerializeToString()])


def asks_for_plan(data: bytes) -> bool:
    return _parsed(data)[0].send_plan


def decode_block(data: bytes) -> RowBlock | Waiting:
    message, ids = _parsed(data)
    understood(message, "client")
    if message.waiting:
        return Waiting(message.waiting, message.working)
    levels: dict[str, dict[str, Ints]] = {column.level: {} for column in COLUMNS}
    for level, name, field, shape in COLUMNS:
        levels[level][name] = integers(getattr(message, field)).reshape(shape)
    cursors = list(cursors_of(message.seed, message.epochs[:], message.offsets[:]))
    return RowBlock(
        StepColumns(message.first_step, cursors, **levels["steps"]),
        RowColumns(**levels["rows"]),
        TokenColumns.marked(ids, **levels["tokens"]),
        read_pins(message.pins) if message.pins else (),
    )


def _head(ids: NDArray[Any]) -> bytes:
    digits = [ids.nbytes >> 7 * i & 127 for i in range(_LENGTH_BYTES)]
    length = [*(digit | 128 for digit in digits[:-1]), digits[-1]]
    return bytes([_SIZE_TAG, ids.itemsize, _TOKENS_TAG, *length])


def _parsed(data: bytes) -> tuple[pb.StreamBatchesResponse, NDArray[Any]]:
    """The message, and its tokens."""
    if data[:3:2] == bytes([_SIZE_TAG, _TOKENS_TAG]) and min(data[3 : _HEAD - 1]) >= 128:
        token_size = data[1]
        size = sum((byte & 127) << 7 * i for i, byte in enumerate(data[3:_HEAD]))
        ids = np.frombuffer(data, f"<u{token_size}", size // token_size, _HEAD)
        return pb.StreamBatchesResponse.FromString(data[_HEAD + size :]), ids
    message = pb.StreamBatchesResponse.FromString(data)  # a wait, or a proxy encoded it afresh
    return message, np.frombuffer(message.tokens, f"<u{message.token_size or 1}")
