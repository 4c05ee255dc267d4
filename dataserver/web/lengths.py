"""A histogram of document lengths, from a sample whose cost does not grow with the dataset."""

from typing import NamedTuple

import numpy as np

from tokenreel.store.array import TokenArray

_PLACES, _NEIGHBOURS = 64, 1024


class Histogram(NamedTuple):
    """The lengths of a sample of documents."""

    bars: list[tuple[int, float]]  # a power of two, and the share that is below twice that
    median: int
    sampled: int


def histogram(array: TokenArray) -> Histogram:
    firsts = np.arange(_PLACES) * array.documents // _PLACES
    sample = np.unique(firsts[:, None] + np.arange(_NEIGHBOURS))
    starts, stops = array.document_spans(sample[sample < array.documents])
    lengths = stops - starts
    counts = np.bincount(np.frexp(lengths)[1] - 1).tolist()
    lowest = next(power for power, count in enumerate(counts) if count)
    bars = [(2**power, count / len(lengths)) for power, count in enumerate(counts)]
    return Histogram(bars[lowest:], int(np.median(lengths)), len(lengths))
