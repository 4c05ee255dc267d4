"""Finds short runs of integers in a long array: ids among tokens, or bytes in a text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NONE, Ints, ranges

_FEW = 8  # patterns; up to this, a pass for each is quicker than one that hashes
_WORD = 8  # bytes
_KEY_SIZES = (32, 16, 8, 4, 2, 1)  # bytes
_SIEVE_BITS = np.uint64(22)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Finder:
    """Finds every place where any of some patterns stands. They have the array's dtype.

    >>> starts, which = Finder([np.array([2, 3]), np.array([3])]).find(np.array([2, 3, 2, 3]))
    >>> sorted(zip(starts.tolist(), which.tolist()))
    [(0, 0), (1, 1), (2, 0), (3, 1)]
    """

    def __init__(self, patterns: Sequence[NDArray[Any]]) -> None:
        self._patterns = patterns
        self._items = np.concatenate(patterns)
        self._lengths = np.array(list(map(len, patterns)))
        self._firsts = np.cumsum(self._lengths) - self._lengths
        by_size: dict[int, list[int]] = {}
        for number, pattern in enumerate(patterns if len(patterns) > _FEW else ()):
            by_size.setdefault(next(s for s in _KEY_SIZES if s <= pattern.nbytes), []).append(
                number
            )
        self._tables = [_Keys(patterns, numbers, size) for size, numbers in by_size.items()]

    def find(self, array: NDArray[Any]) -> tuple[Ints, Ints]:
        """Where each match starts, and its pattern's index. They are in no order."""
        found = [(NONE, NONE)]
        if self._tables:
            found += (self._exact(array, *table.candidates(array)) for table in self._tables)
        else:
            for number, pattern in enumerate(self._patterns):
                starts = _find_one(array, pattern)
                found.append((starts, np.full_like(starts, number)))
        starts, which = np.concatenate(found, axis=1)
        return starts, which

    def _exact(self, array: NDArray[Any], starts: Ints, which: Ints) -> tuple[Ints, Ints]:
        fits = (starts >= 0) & (starts + self._lengths[which] <= len(array))
        starts, which = starts[fits], which[fits]
        owners, places = ranges(starts, self._lengths[which])
        wanted = self._items[places + (self._firsts[which] - starts)[owners]]
        same = np.bincount(owners[array[places] != wanted], minlength=len(starts)) == 0
        return starts[same], which[same]


def _find_one(array: NDArray[Any], pattern: NDArray[Any]) -> Ints:
    """In most vocabularies a higher id is a rarer one, so those are compared first."""
    first, *others = np.argsort(pattern)[::-1].tolist()
    room = max(len(array) - len(pattern) + 1, 0)
    starts = np.flatnonzero(array[first : first + room] == pattern[first])
    for offset in others:
        if not len(starts):
            break
        starts = starts[array[starts + offset] == pattern[offset]]
    return starts


class _Keys:
    """Some patterns, each known by `size` of its bytes."""

    def __init__(self, patterns: Sequence[NDArray[Any]], numbers: list[int], size: int) -> None:
        self._size = size
        own = [patterns[number] for number in numbers]
        width = size // own[0].itemsize
        offsets = [_rarest(pattern, width) for pattern in own]
        keys = np.concatenate([p[at : at + width] for p, at in zip(own, offsets, strict=True)])
        starts = np.arange(len(own)) * width
        self._sieve = np.zeros(2 ** int(_SIEVE_BITS), np.bool_)
        self._sieve[_slots(self._words(keys)[starts])] = True
        hashes = self._hashes(keys, starts)
        order = np.argsort(hashes)
        self._sorted = hashes[order]
        self._numbers = np.array(numbers)[order]
        self._offsets = np.array(offsets)[order]

    def candidates(self, array: NDArray[Any]) -> tuple[Ints, Ints]:
        """Where a pattern would start if its key is at a place, and which pattern."""
        places = max(len(array) - self._size // array.itemsize + 1, 0)
        near = np.flatnonzero(self._sieve.take(_slots(self._words(array)[:places])))
        hashes = self._hashes(array, near)
        low, high = (self._sorted.searchsorted(hashes, side) for side in ("left", "right"))
        owners, keys = ranges(low, high - low)
        return near[owners] - self._offsets[keys], self._numbers[keys]

    def _words(self, array: NDArray[Any]) -> NDArray[Any]:
        """The first bytes from each item on, as one integer."""
        size = min(self._size, _WORD)
        count = max(len(array) - size // array.itemsize + 1, 0)
        return np.ndarray(count, f"<u{size}", array if count else b"", strides=(array.itemsize,))

    def _hashes(self, array: NDArray[Any], starts: Ints) -> NDArray[np.uint64]:
        words = self._words(array)
        hashes = np.zeros(len(starts), np.uint64)
        for offset in range(0, self._size, _WORD):
            hashes = (hashes ^ (hashes >> _SIEVE_BITS)) * _ODD + words[
                starts + offset // array.itemsize
            ]
        return hashes


def _slots(words: NDArray[Any]) -> Ints:
    slots: NDArray[np.uint64] = np.multiply(words, _ODD, dtype=np.uint64)
    slots >>= np.uint64(64) - _SIEVE_BITS
    return slots.view(np.int64)


def _rarest(pattern: NDArray[Any], width: int) -> int:
    """Where the run of this width starts whose items are highest."""
    return int(np.convolve(np.log1p(pattern, dtype=float), np.ones(width), "valid").argmax())
