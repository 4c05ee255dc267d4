"""Finds the rows that `mask_repeats` takes out of the loss. The rule is OLMo's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of

LONGEST_PERIOD = 13
REPEATS = 32


def repetitive_rows(ids: NDArray[Any], lengths: Ints) -> NDArray[np.bool_]:
    """Whether each row has a pattern of 1 to 13 tokens 32 times in a row. They lie end to end.

    >>> ids = np.array([1, 2] * 32 + [1, 2] * 31 + [1])
    >>> repetitive_rows(ids, np.array([64, 63])).tolist()
    [True, False]
    """
    stops = starts_of(lengths)[1:]
    found = np.zeros(len(lengths), np.bool_)
    for period in range(1, LONGEST_PERIOD + 1):
        starts = _runs(ids[period:] == ids[:-period], (REPEATS - 1) * period)
        rows = stops.searchsorted(starts, "right")
        found[rows[starts + REPEATS * period <= stops[rows]]] = True
    return found


def _runs(marks: NDArray[np.bool_], length: int) -> Ints:
    """Each index from which `length` marks in a row are set."""
    covered = 1
    while covered < length and marks.any():
        more = min(covered, length - covered)
        marks = marks[:-more] & marks[more:]
        covered += more
    return np.flatnonzero(marks)
