"""The only source of randomness in the order. Changing anything here changes every run."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_27, _30, _31 = np.uint64(27), np.uint64(30), np.uint64(31)


def root_key(seed: int, purpose: str, name: str = "") -> int:
    """A 64-bit key for one use of the seed, such as shuffling one source."""
    text = f"{seed}/{purpose}/{name}".encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def derive(keys: ArrayLike, values: ArrayLike) -> Keys:
    """An independent key for each pair of a key and a number."""
    return mix(as_keys(keys) ^ mix((as_keys(values) + np.uint64(1)) * _GOLDEN))


def mix(values: NDArray[Any]) -> Keys:
    """The SplitMix64 finalizer, in place: every input bit reaches every output bit."""
    values ^= values >> _30
    values *= _FIRST
    values ^= values >> _27
    values *= _SECOND
    values ^= values >> _31
    return values


def as_keys(values: ArrayLike) -> Keys:
    return np.array(values, dtype=np.uint64, ndmin=1)
