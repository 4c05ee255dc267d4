"""The order of rows within one pass over a source.

A shuffle maps the place in a pass to a row id, and back. It is given, for each element, the place
or id, the number of rows and the pass's key, and then the rows in a block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, ceil_div
from tokenreel.order.keys import Keys, as_keys, derive
from tokenreel.order.permutation import permute, unpermute

_Direction = Callable[[Ints, Ints, Keys, int], Ints]


class Shuffle(NamedTuple):
    """A way to order a pass, and its inverse."""

    row_at: _Direction
    place_of: _Direction


def _none(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    return places


def _rotate(sign: int) -> _Direction:
    def rotate(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
        return (places + sign * (keys % as_keys(sizes)).astype(np.int64)) % sizes

    return rotate


def _full(move: Callable[..., Ints]) -> _Direction:
    return lambda places, sizes, keys, block: move(places, sizes, keys)


def _window(move: Callable[..., Ints]) -> _Direction:
    """Blocks stay in order, so a full one is final however much the source grows."""

    def window(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
        number, inside = np.divmod(places, block)
        first: Ints = number * block
        return first + move(inside, np.minimum(sizes - first, block), derive(keys, number))

    return window


def _block(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    blocks, gap_start, gap = _gap(sizes, keys, block)
    slot, inside = np.divmod(np.where(places >= gap_start, places + gap, places), block)
    return _window(permute)(permute(slot, blocks, keys) * block + inside, sizes, keys, block)


def _unblock(ids: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    blocks, gap_start, gap = _gap(sizes, keys, block)
    number, inside = np.divmod(_window(unpermute)(ids, sizes, keys, block), block)
    places = unpermute(number, blocks, keys) * block + inside
    return np.where(places >= gap_start, places - gap, places)


def _gap(sizes: Ints, keys: Keys, block: int) -> tuple[Ints, Ints, Ints]:
    """The short last block moves like any other, and the places after it close the gap."""
    blocks = ceil_div(sizes, block)
    gap = blocks * block - sizes
    return blocks, (unpermute(blocks - 1, blocks, keys) + 1) * block - gap, gap


SHUFFLES = {
    "full": Shuffle(_full(permute), _full(unpermute)),
    "block": Shuffle(_block, _unblock),
    "window": Shuffle(_window(permute), _window(unpermute)),
    "rotate": Shuffle(_rotate(1), _rotate(-1)),
    "none": Shuffle(_none, _none),
}
