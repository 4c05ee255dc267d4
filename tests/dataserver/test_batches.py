"""The hand-framed message is ordinary protobuf, and ordinary protobuf is read too."""

import numpy as np
import pytest

from tokenreel import Cursor
from tokenreel.stream.plan.plan import Pin
from tokenreel.stream.read.block import RowBlock, RowColumns, StepColumns, TokenColumns
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire.batches import COLUMNS, decode_block, encode_block


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("count", [0, 1, 127, 2**21 + 1])
def test_either_encoding_gives_the_same_block(dtype, count):
    ids = np.arange(count).astype(dtype)
    cursors = [Cursor(2**64 - 1, 0, 4), Cursor(2**64 - 1, 1, 0)]
    sent = RowBlock(
        StepColumns(7, cursors, np.array([3])),
        RowColumns(*np.arange(18).reshape(6, 3)),
        TokenColumns.marked(ids, np.array([0, 4]), np.array([[4, 6], [9, 11]]), np.array([[0, 4]])),
        (Pin(name="a", source="b", digest="c", build="d"),),
    )
    message = pb.StreamBatchesResponse.FromString(encode_block(sent))
    assert (message.tokens, message.token_size) == (ids.tobytes(), ids.itemsize)
    for data in (encode_block(sent), message.SerializeToString()):
        np.testing.assert_equal(decode_block(data), sent)


def test_every_field_of_the_message_and_every_column_of_the_block_is_declared():
    header = {"waiting", "first_step", "seed", "epochs", "offsets", "tokens", "token_size", "pins"}
    fields = set(pb.StreamBatchesResponse.DESCRIPTOR.fields_by_name)
    assert fields - header - {"send_plan", "working"} == {column.field for column in COLUMNS}
    levels = {"steps": StepColumns, "rows": RowColumns, "tokens": TokenColumns}
    columns = {(level, name) for level, kind in levels.items() for name in kind._fields}
    others = {("steps", "first"), ("steps", "cursors"), ("tokens", "ids"), ("tokens", "loss_gaps")}
    assert columns - others == {(column.level, column.name) for column in COLUMNS}
