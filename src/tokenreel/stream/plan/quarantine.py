"""Which documents are blanked, and from which step. No other token moves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import NotFoundError
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import DocumentRef


class Quarantine:
    """`bases` number all sources' documents end to end: where each starts, then the total."""

    def __init__(self, ordering: Ordering, bases: Ints) -> None:
        sources = {name: number for number, name in enumerate(ordering.plan.names)}
        firsts, counts, since = bases.tolist(), np.diff(bases).tolist(), dict[int, int]()
        for phase in ordering.plan.phases:
            step = ordering.timeline.step_from(phase.start)
            for ref in phase.quarantine:
                source = sources[ref.source]
                if ref.number < counts[source]:
                    since.setdefault(firsts[source] + ref.number, step)
                elif not ordering.plan.pins[source].build:
                    raise no_document(ref, counts[source])
        self._documents, self._steps = np.array(sorted(since.items()), np.int64).reshape(-1, 2).T

    def __bool__(self) -> bool:
        return bool(len(self._documents))

    def holds(self, documents: Ints, steps: Ints | int) -> NDArray[np.bool_]:
        """Whether each document is blanked in its step."""
        if not self:
            return np.zeros(len(documents), np.bool_)
        at = np.minimum(self._documents.searchsorted(documents), len(self._documents) - 1)
        held: NDArray[np.bool_] = (self._documents[at] == documents) & (self._steps[at] <= steps)
        return held


def no_document(document: DocumentRef, count: int) -> NotFoundError:
    return NotFoundError(
        f"source {document.source!r} has no document {document.number} in this run: they are 0 to "
        f"{count - 1}. `explain` and `locate` give a document's number."
    )


def stretches_in(blanks: Ints, low: int, high: int) -> Ints:
    """Of some starts and stops, those from token `low` up to `high`, counted from `low`."""
    if not len(blanks):
        return blanks
    first, stop = 2 * blanks[::2].searchsorted([low, high])
    return blanks[first:stop] - low


def fill(tokens: NDArray[Any], blanks: Ints, value: int) -> None:
    for start, stop in blanks.reshape(-1, 2).tolist():
        tokens[start:stop] = value
