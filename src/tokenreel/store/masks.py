"""Loss masks as stored: a bit for each token, lowest first, which is 1 if it is trained."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Bools, Ints, ceil_div, clipped, starts_of
from tokenreel.store.ranges.stored import Ranges, Readable
from tokenreel.store.ranges.verified import read_ranges


def pack_mask(trained: Bools) -> NDArray[np.uint8]:
    return np.packbits(trained, bitorder="little")


def mask_size(tokens: int) -> int:
    return ceil_div(tokens, 8)


def read_untrained(
    masks: Sequence[Readable], owners: Ints, starts: Ints, lengths: Ints
) -> tuple[Ints, Ints]:
    """The untrained stretches in spans of tokens. Span i is in the shard of `masks[owners[i]]`.

    Gives the span that each is in, and (stretches, 2): its start and its stop in that span.
    """
    first_bytes = starts // 8
    sizes = ceil_div(starts + lengths, 8) - first_bytes
    bits = read_ranges(Ranges(masks, owners, first_bytes, sizes))
    places = starts_of(sizes)[:-1] * 8 + starts % 8
    spans, stretches = clipped(_zeros(bits), places, places + lengths)
    return spans, stretches - places[spans, None]


def _zeros(bits: NDArray[np.uint8]) -> Ints:
    """The start and the stop of each run of them. Only bytes where one changes are unpacked.

    >>> _zeros(pack_mask(np.array([0, 0, 1, 1, 1, 0, 0, 0, 0, 1] + [1] * 6, bool))).tolist()
    [[0, 2], [5, 9]]
    """
    ones = np.array([255], np.uint8)
    padded = np.concatenate([ones, bits, ones])
    bits_before = padded[1:] << 1 | padded[:-1] >> 7
    changes = (padded[1:] ^ bits_before).astype(np.uint8, copy=False)
    changed = np.flatnonzero(changes)
    byte, bit = np.divmod(np.flatnonzero(np.unpackbits(changes[changed], bitorder="little")), 8)
    return (changed[byte] * 8 + bit).reshape(-1, 2)
