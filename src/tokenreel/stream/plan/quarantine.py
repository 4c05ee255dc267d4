"""Which documents are quarantined, and from which step. No other token moves."""

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import NotFoundError
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import DocumentRef


class Quarantine:
    """The quarantined documents of all of a plan's phases, as a table for looking many up.

    `bases` number all sources' documents end to end: where each source's start, then the total.
    """

    def __init__(self, ordering: Ordering, bases: Ints) -> None:
        plan = ordering.plan
        sources = {name: number for number, name in enumerate(plan.names)}
        firsts = bases.tolist()
        counts = np.diff(bases).tolist()
        since: dict[int, int] = {}
        for phase in plan.phases:
            step = ordering.step_of(phase)
            for ref in phase.quarantine:
                source = sources[ref.source]
                if ref.number < counts[source]:
                    since.setdefault(firsts[source] + ref.number, step)
                elif not plan.pins[source].growing:
                    raise no_document(ref, counts[source])
        table = np.array(sorted(since.items()), np.int64).reshape(-1, 2)
        # Copies, since searching a column in place would copy it each time.
        self._documents = table[:, 0].copy()  # (documents,) sorted
        self._steps = table[:, 1].copy()  # (documents,)

    def __len__(self) -> int:
        return len(self._documents)

    def has_any(self, firsts: Ints, stops: Ints) -> NDArray[np.bool_]:
        """Whether each run of documents has one that is ever quarantined."""
        return self._documents.searchsorted(firsts) < self._documents.searchsorted(stops)

    def holds(self, documents: Ints, steps: Ints | int) -> NDArray[np.bool_]:
        """Whether each document is quarantined in its step."""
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
