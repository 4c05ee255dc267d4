"""Chunks as StreamBatchesResponse messages.

protobuf would copy the tokens twice at each end. Fields may come in any order, so this puts the
tokens' field first itself, and leaves the rest to protobuf. Any other client reads it as usual.
"""

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.order.timeline import cursors_of
from tokenreel.stream.chunks import Chunk, Waiting
from tokenreel.v1 import data_pb2 as pb
from tokenreel.values import plain
from tokenreel.wire.messages import integers

_ROW_ARRAYS = [name for name, kind in Chunk.__annotations__.items() if kind is Ints]
_TOKENS_TAG = pb.StreamBatchesResponse.TOKENS_FIELD_NUMBER << 3 | 2
_LENGTH_BYTES = 5  # a varint, padded to a fixed size
# Then two bytes for `token_size`, so that the tokens start at a multiple of 8.
_SIZE_TAG = pb.StreamBatchesResponse.TOKEN_SIZE_FIELD_NUMBER << 3
_HEAD = 8


def encode_chunk(chunk: Chunk | Waiting) -> bytes:
    if isinstance(chunk, Waiting):
        return pb.StreamBatchesResponse(waiting=chunk.reason).SerializeToString()
    seeds, epochs, offsets = zip(*chunk.cursors, strict=True)
    rest = pb.StreamBatchesResponse(
        first_step=chunk.first_step,
        seed=seeds[0],
        epochs=epochs,
        offsets=offsets,
        step_rows=chunk.step_rows,
        pins=plain(chunk.pins) if chunk.pins else None,
        **{name: column.tolist() for name in _ROW_ARRAYS if len(column := getattr(chunk, name))},
    )
    size = chunk.tokens.nbytes
    length = (size >> 7 * i & 127 | 128 * (i + 1 < _LENGTH_BYTES) for i in range(_LENGTH_BYTES))
    head = bytes([_SIZE_TAG, chunk.tokens.itemsize, _TOKENS_TAG, *length])
    return b"".join([head, chunk.tokens.data, rest.SerializeToString()])


def decode_chunk(data: bytes) -> tuple[Chunk | Waiting, pb.StreamBatchesResponse]:
    """Also gives the message, for its `pins`."""
    if data[:3:2] == bytes([_SIZE_TAG, _TOKENS_TAG]) and min(data[3 : _HEAD - 1]) >= 128:
        size = sum((byte & 127) << 7 * i for i, byte in enumerate(data[3:_HEAD]))
        message = pb.StreamBatchesResponse.FromString(data[_HEAD + size :])
        tokens = np.frombuffer(data, f"<u{data[1]}", size // data[1], _HEAD)
    else:  # a proxy may have encoded it afresh
        message = pb.StreamBatchesResponse.FromString(data)
        if message.waiting:
            return Waiting(message.waiting), message
        tokens = np.frombuffer(message.tokens, f"<u{message.token_size}")
    chunk = Chunk(
        first_step=message.first_step,
        cursors=list(cursors_of(message.seed, message.epochs[:], message.offsets[:])),
        step_rows=message.step_rows[:],
        tokens=tokens,
        pins=(),  # the client hands them back as they came
        **{name: integers(getattr(message, name)) for name in _ROW_ARRAYS},
    )
    return chunk, message
