"""The order of rows within one pass over a source.

A shuffle maps the place in a pass to a row id. It is given, for each element, the place, the
source's number of rows and the pass's key, and then the rows in a block.
"""

from collections.abc import Callable

import numpy as np

from tokenreel.order.keys import Ints, Keys, as_keys, derive
from tokenreel.order.permutation import permute, unpermute


def _none(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    return places


def _rotate(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    return (places + (keys % as_keys(sizes)).astype(np.int64)) % sizes


def _full(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    return permute(places, sizes, keys)


def _window(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    """Blocks stay in order, so a full one is final however much the source grows."""
    number, inside = np.divmod(places, block)
    first: Ints = number * block
    return first + permute(inside, np.minimum(sizes - first, block), derive(keys, number))


def _block(places: Ints, sizes: Ints, keys: Keys, block: int) -> Ints:
    """The short last block moves like any other, and the places after it close the gap."""
    blocks = -(-sizes // block)
    gap = blocks * block - sizes
    gap_start = (unpermute(blocks - 1, blocks, keys) + 1) * block - gap
    slot, inside = np.divmod(np.where(places >= gap_start, places + gap, places), block)
    return _window(permute(slot, blocks, keys) * block + inside, sizes, keys, block)


SHUFFLES: dict[str, Callable[[Ints, Ints, Keys, int], Ints]] = {
    "full": _full,
    "block": _block,
    "window": _window,
    "rotate": _rotate,
    "none": _none,
}
