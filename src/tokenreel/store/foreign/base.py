"""What every foreign format gives: where a file's tokens are, and its documents if it knows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import InputError, UsageError
from tokenreel.store.manifest import Dtype
from tokenreel.store.origins import Origin
from tokenreel.store.shard import DTYPES

BY_WIDTH: dict[int, Dtype] = {dtype.itemsize: name for name, dtype in DTYPES.items()}


class TokenFile(NamedTuple):
    """Where another tool's file has its tokens, and what is known of its documents."""

    path: Path
    offset: int  # of the first token, in bytes
    tokens: int
    dtype: Dtype
    ends: Ints | None = None  # of its documents; empty ones repeat an end
    origins: Sequence[Origin] | None = None
    signed: bool = False
    mask: NDArray[np.uint8] | None = None  # (tokens,) 1 where a token is trained


def token_file(
    path: Path, offset: int, told: Dtype | None, given: Dtype | None, tokens: int | None = None
) -> TokenFile:
    """Check a file's size against what its format `told`, and what the user has `given`."""
    if not (dtype := told or given):
        raise UsageError(
            f"{path} does not record the size of its tokens. Give --dtype uint16 or --dtype "
            "uint32; nanoGPT's files are uint16."
        )
    if given not in (None, dtype):
        raise InputError(f"{path} holds {dtype} tokens, not {given}. Leave out --dtype.")
    size, width = path.stat().st_size - offset, DTYPES[dtype].itemsize
    if tokens is None and size % width:
        raise inconsistent(path, f"its {size:,} bytes are not a whole number of {dtype} tokens")
    if tokens is not None and size != tokens * width:
        raise inconsistent(
            path, f"{tokens:,} {dtype} tokens should take {tokens * width:,} bytes, not {size:,}"
        )
    return TokenFile(path, offset, size // width, dtype)


def dtype_from_count(path: Path, offset: int, tokens: int) -> Dtype:
    size = path.stat().st_size - offset
    if not tokens or size not in (2 * tokens, 4 * tokens):
        raise inconsistent(path, f"its index has {tokens:,} tokens, and it has {size:,} bytes")
    return BY_WIDTH[size // tokens]


def inconsistent(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is cut or inconsistent: {problem}. Copy or make it again.")


def head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
