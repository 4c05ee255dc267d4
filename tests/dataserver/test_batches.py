"""The hand-framed message is ordinary protobuf, and ordinary protobuf is read too."""

import numpy as np
import pytest

from tokenreel import Cursor
from tokenreel.stream.chunks import Chunk
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire.batches import decode_chunk, encode_chunk


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("count", [0, 1, 127, 2**21 + 1])
def test_either_encoding_gives_the_same_chunk(dtype, count):
    tokens, columns = np.arange(count).astype(dtype), np.arange(24).reshape(8, 3)
    cursors = [Cursor(2**64 - 1, 0, 4), Cursor(2**64 - 1, 1, 0)]
    sent = Chunk(7, cursors, [3], *columns[:3], tokens, *columns[3:])
    message = pb.StreamBatchesResponse.FromString(encode_chunk(sent))
    assert (message.tokens, message.token_size) == (tokens.tobytes(), tokens.itemsize)
    for data in (encode_chunk(sent), message.SerializeToString()):
        chunk, _ = decode_chunk(data)
        assert chunk.cursors == cursors
        assert all(map(np.array_equal, chunk[2:], sent[2:]))
