"""Exact, seekable interleaving of sources by fixed integer weights.

The sources are the leaves of a balanced binary tree. Of the first p rows that reach a node,
round(p * left weight / weight) go left. Each level is off by at most half a row, so a source is
always within depth / 2 rows of its share, and no position needs the ones before it.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tokenreel.arrays import Ints

# Within these bounds a float estimate of the split is off by at most one, and the remainder that
# corrects it fits in 64 bits.
MAX_POSITION = 2**48
MAX_WEIGHT = 2**60


def integer_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """The smallest integers in the ratio of the weights as written: 0.7 and 0.3 give 7 and 3.

    Only a ratio that needs more than 60 bits is rounded, and no positive weight becomes zero.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    shares = [weight / total for weight in exact]
    scale = math.lcm(*(share.denominator for share in shares))
    if scale > MAX_WEIGHT:
        scale = MAX_WEIGHT // 2
    return tuple(math.ceil(share * scale) for share in shares)


class Mixture:
    """Sources of weight zero are left out of the tree, so they do not affect the order."""

    def __init__(self, weights: Sequence[int]) -> None:
        self.weights = tuple(weights)
        self._leaves = np.flatnonzero(weights)
        self._sums = np.concatenate([[0], np.cumsum(np.array(weights, np.int64)[self._leaves])])
        self._depth = (len(self._leaves) - 1).bit_length()

    def draw(self, positions: Ints) -> tuple[Ints, Ints]:
        """For each position: its source, and how many rows that source gave before it."""
        low, high = np.zeros_like(positions), np.full_like(positions, len(self._leaves))
        for _ in range(self._depth):
            middle = (low + high + 1) >> 1
            went_left, goes_left = self._split(positions, low, middle, high)
            positions = np.where(goes_left, went_left, positions - went_left)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return self._leaves[low], positions

    def counts(self, position: int) -> Ints:
        """How many of the first `position` rows each source gives."""
        leaf = np.arange(len(self._leaves))
        rows = np.full_like(leaf, position)
        for low, middle, high in self._paths(leaf):
            went_left, _ = self._split(rows, low, middle, high)
            rows = np.where(leaf < middle, went_left, rows - went_left)
        counts = np.zeros(len(self.weights), np.int64)
        counts[self._leaves] = rows
        return counts

    def positions(self, sources: Ints, draws: Ints) -> Ints:
        """The inverse of `draw`: where each source gives that row, or MAX_POSITION if never."""
        present = np.isin(sources, self._leaves)
        leaf = self._leaves.searchsorted(sources[present])
        rows = draws[present].astype(object)  # Python integers: the products pass 2**64
        for low, middle, high in reversed(self._paths(leaf)):
            weight = (self._sums[high] - self._sums[low]).astype(object)
            left = (self._sums[middle] - self._sums[low]).astype(object)
            scaled = (2 * rows + 1) * weight
            rows = np.where(
                leaf < middle,
                (scaled - 1) // (2 * left),
                scaled // np.maximum(2 * (weight - left), 1),
            )
        positions = np.full(len(sources), MAX_POSITION)
        positions[present] = np.minimum(rows, MAX_POSITION)
        return positions

    def _paths(self, leaf: Ints) -> list[tuple[Ints, Ints, Ints]]:
        """For each level from the root down: the node that each leaf is under."""
        low, high = np.zeros_like(leaf), np.full_like(leaf, len(self._leaves))
        levels = []
        for _ in range(self._depth):
            middle = (low + high + 1) >> 1
            levels.append((low, middle, high))
            low, high = np.where(leaf < middle, low, middle), np.where(leaf < middle, middle, high)
        return levels

    def _split(self, rows: Ints, low: Ints, middle: Ints, high: Ints) -> tuple[Ints, Ints]:
        """How many of a node's first `rows` rows go left, and whether the next one does."""
        base = self._sums[low]
        left, weight = self._sums[middle] - base, self._sums[high] - base
        estimate = (rows * (left / weight) + 0.5).astype(np.int64)
        # The products wrap round, but their difference is small, so it comes out exact.
        error, remainder = np.divmod(2 * (rows * left - estimate * weight) + weight, 2 * weight)
        return estimate + error, remainder + 2 * left >= 2 * weight
