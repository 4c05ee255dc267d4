"""The order of rows within one pass over a source.

A shuffle maps the place in a pass to a row id, and back. It is given, for each element, the place
or id, the number of rows and the pass's key, and then the size of blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, ceil_div
from tokenreel.order.keys import Keys, as_keys, derive
from tokenreel.order.permutation import permute, unpermute

_MOST_ROWS = 2**62
_GROUP_KEYS = 2**62  # a group's key is derived from this plus its number, and a block's from less


class Blocks(NamedTuple):
    """How the `window` and `block` shuffles divide a pass."""

    rows: int
    mixed: int = 1  # with `block`, rows are mixed across this many


_Direction = Callable[[Ints, Ints, Keys, Blocks], Ints]


class Shuffle(NamedTuple):
    """A way to order a pass, and its inverse."""

    row_at: _Direction
    place_of: _Direction


def _none(places: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
    return places


def _rotate(sign: int) -> _Direction:
    def rotate(places: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
        return (places + sign * (keys % as_keys(sizes)).astype(np.int64)) % sizes

    return rotate


def _full(move: Callable[..., Ints]) -> _Direction:
    return lambda places, sizes, keys, blocks: move(places, sizes, keys)


def _window(move: Callable[..., Ints]) -> _Direction:
    """Blocks stay in order, so a full one is final however much the source grows."""

    def window(places: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
        number, inside = np.divmod(places, blocks.rows)
        first: Ints = number * blocks.rows
        return first + move(inside, np.minimum(sizes - first, blocks.rows), derive(keys, number))

    return window


def _block(places: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
    slots = _Slots.of(sizes, keys, blocks)
    slot, inside = np.divmod(slots.padded(slots.mix(places, permute)), blocks.rows)
    number = permute(slot, slots.total, keys)
    return _window(permute)(number * blocks.rows + inside, sizes, keys, blocks)


def _unblock(ids: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
    slots = _Slots.of(sizes, keys, blocks)
    number, inside = np.divmod(_window(unpermute)(ids, sizes, keys, blocks), blocks.rows)
    slot = unpermute(number, slots.total, keys)
    return slots.mix(slots.unpadded(slot * blocks.rows + inside), unpermute)


class _Slots(NamedTuple):
    """Permuted blocks. The short last one moves like any other, and later places close the gap."""

    keys: Keys
    blocks: Blocks
    total: Ints  # how many blocks there are
    gap_start: Ints
    gap: Ints

    @classmethod
    def of(cls, sizes: Ints, keys: Keys, blocks: Blocks) -> "_Slots":
        count = ceil_div(sizes, blocks.rows)
        gap = count * blocks.rows - sizes
        short_slot = unpermute(count - 1, count, keys)
        return cls(keys, blocks, count, (short_slot + 1) * blocks.rows - gap, gap)

    def padded(self, places: Ints) -> Ints:
        """Where places would be if every block were full."""
        return np.where(places >= self.gap_start, places + self.gap, places)

    def unpadded(self, places: Ints) -> Ints:
        return np.where(places >= self.gap_start, places - self.gap, places)

    def mix(self, places: Ints, move: Callable[..., Ints]) -> Ints:
        """Move each place within its group of neighbouring slots."""
        if self.blocks.mixed == 1:
            return places
        width = min(self.blocks.rows * self.blocks.mixed, _MOST_ROWS)
        group = self.padded(places) // width
        first = self.unpadded(group * width)
        stop = self.unpadded(np.minimum((group + 1) * width, self.total * self.blocks.rows))
        moved: Ints = move(places - first, stop - first, derive(self.keys, _GROUP_KEYS + group))
        return first + moved


SHUFFLES = {
    "full": Shuffle(_full(permute), _full(unpermute)),
    "block": Shuffle(_block, _unblock),
    "window": Shuffle(_window(permute), _window(unpermute)),
    "rotate": Shuffle(_rotate(1), _rotate(-1)),
    "none": Shuffle(_none, _none),
}
