"""Megatron's PREFIX.bin and PREFIX.idx."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import InputError, NotFoundError, UsageError
from tokenreel.store.foreign.base import BY_WIDTH, TokenFile, head, inconsistent, token_file
from tokenreel.store.manifest import Dtype

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_CODES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 8: "u2"}


def matches(path: Path) -> bool:
    return path.suffix == ".bin" and path.with_suffix(".idx").exists()


def read(path: Path, dtype: Dtype | None) -> TokenFile:
    index = path.with_suffix(".idx")
    if not index.exists():
        raise NotFoundError(f"{path} has no {index.name} beside it. Copy that too.")
    header = head(index, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise inconsistent(index, "it does not start as a Megatron index does")
    _, version, code, sequences, edges = _HEADER.unpack(header)
    if version != 1 or code not in _CODES:
        raise InputError(
            f"{index} has version {version} and dtype code {code}. Only Megatron's version 1 with "
            "integer tokens can be read; Fast-LLM's files are not that."
        )
    expected, size = _HEADER.size + 12 * sequences + 8 * edges, index.stat().st_size
    if size != expected or not edges:
        multimodal = " Multimodal indexes cannot be read" * (size == expected + sequences)
        raise inconsistent(
            index, f"it has {size:,} bytes, not {expected:,}.{multimodal}".strip(".")
        )
    body, stored = np.memmap(index, np.uint8, "r")[_HEADER.size :], np.dtype(_CODES[code])
    lengths = body[: 4 * sequences].view("<i4")
    offsets, firsts = np.split(body[4 * sequences :].view("<i8"), [sequences])
    starts = starts_of(lengths)
    if (lengths < 0).any() or (offsets != starts[:-1] * stored.itemsize).any():
        raise inconsistent(index, "its sequences do not lie end to end")
    if firsts[0] != 0 or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise inconsistent(index, "its documents do not cover its sequences in order")
    found = token_file(path, 0, BY_WIDTH[stored.itemsize], dtype, int(starts[-1]))
    return found._replace(ends=starts[firsts[1:]], signed=stored.kind == "i")


def stored_as(vocab_size: int) -> str:
    if vocab_size > 2**31:
        raise UsageError("Megatron has no uint32, and these ids do not fit an int32.")
    return "u2" if vocab_size <= 2**16 else "i4"


def write_index(file: BinaryIO, stored: str, documents: int, lengths: Iterable[Ints]) -> None:
    """Each document is one sequence. `lengths` are theirs, a shard at a time."""
    code = next(code for code, name in _CODES.items() if name == stored)
    file.write(_HEADER.pack(_MAGIC, 1, code, documents, documents + 1))
    done, tokens = 0, 0
    for some in lengths:
        if some.max() >= 2**31:
            raise UsageError("a document is too long for Megatron's index. Export as nanogpt.")
        starts = tokens + starts_of(some)
        for before, column in (
            (0, some.astype("<i4")),
            (4, starts[:-1].astype("<i8") * np.dtype(stored).itemsize),
            (12, np.arange(done, done + len(some) + 1, dtype="<i8")),
        ):
            file.seek(_HEADER.size + before * documents + done * column.itemsize)
            file.write(column.data)
        done, tokens = done + len(some), int(starts[-1])
