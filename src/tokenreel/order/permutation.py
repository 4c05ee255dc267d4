"""A keyed permutation of range(size) with no table: a Feistel network with cycle walking.

An index is written as two digits in base ceil(sqrt(size)), and each round adds a hash of one digit
to the other. That square is barely larger than `size`, so few indexes need a second walk. Sizes and
keys may differ for each element, so one call serves every source and pass of a mixture.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tokenreel.arrays import Ints
from tokenreel.order.keys import Keys, as_keys, derive, mix

_ROUNDS = 8
_SMALLEST_BASE = 4  # two-valued digits would reach few of a tiny range's permutations
_ROUND_KEYS = derive(0, np.arange(_ROUNDS))
_32 = np.uint64(32)


def permute(indexes: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> Ints:
    """Where each index goes. Indexes must be below their size, and sizes at most 2**48."""
    return _walk(_forward, indexes, sizes, keys)


def unpermute(indexes: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> Ints:
    """The inverse of `permute`."""
    return _walk(_backward, indexes, sizes, keys)


def _walk(
    network: Callable[[Keys, Keys, Keys], Keys],
    indexes: ArrayLike,
    sizes: ArrayLike,
    keys: ArrayLike,
) -> Ints:
    values, size, key = np.broadcast_arrays(as_keys(indexes), as_keys(sizes), as_keys(keys))
    base = np.maximum(np.ceil(np.sqrt(size)), _SMALLEST_BASE).astype(np.uint64)
    values = network(values, base, key)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = network(values[outside], base[outside], key[outside])
        outside = outside[values[outside] >= size[outside]]
    return values.astype(np.int64)


def _forward(values: Keys, base: Keys, key: Keys) -> Keys:
    high, low = np.divmod(values, base)
    for round_key in _ROUND_KEYS:
        high, low = low, _wrap(high + _hash(low, base, key ^ round_key), base)
    return high * base + low


def _backward(values: Keys, base: Keys, key: Keys) -> Keys:
    high, low = np.divmod(values, base)
    for round_key in _ROUND_KEYS[::-1]:
        high, low = _wrap(low + base - _hash(high, base, key ^ round_key), base), high
    return high * base + low


def _hash(digit: Keys, base: Keys, key: Keys) -> Keys:
    """A digit's hash, scaled into range(base) without a division."""
    return (mix(digit + key) >> _32) * base >> _32


def _wrap(values: Keys, base: Keys) -> Keys:
    """`values % base` for values below twice the base: the unsigned difference wraps if too low."""
    wrapped: Keys = np.minimum(values, values - base)
    return wrapped
