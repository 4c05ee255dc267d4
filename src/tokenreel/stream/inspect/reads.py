"""How much of each document a run has read, and when it first did."""

from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.select.inverse import sightings

NEVER = 2**62


class Reads(NamedTuple):
    """What a run has read of some documents."""

    tokens: Ints  # (documents,) over all passes
    first_steps: Ints  # (documents,) or NEVER

    @classmethod
    def none(cls, documents: int) -> "Reads":
        return cls(np.zeros(documents, np.int64), np.full(documents, NEVER))


def reads_of_shard(bound: BoundPlan, source: int, shard: int, steps: range) -> Reads:
    """Of the documents in one of a source's shards. Skipped and quarantined tokens are unread."""
    _, array, layout = bound.sources[source]
    first, stop = bound.document_bases[source] + array.document_starts[shard : shard + 2]
    reads = Reads.none(stop - first)
    for seen in sightings(bound, source, layout.rows_of_shard(shard), steps, unshared=True):
        read = (first <= seen.documents) & (seen.documents < stop)
        read &= ~bound.ordering.timeline.skipped(seen.steps)
        read &= ~bound.quarantine.holds(seen.documents, seen.steps)
        numbers = seen.documents[read] - first
        np.add.at(reads.tokens, numbers, seen.lengths[read])
        np.minimum.at(reads.first_steps, numbers, seen.steps[read])
    return reads
