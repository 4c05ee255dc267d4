"""What a loader can be asked about any step of its run."""

import abc
import os
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from tokenreel.errors import UsageError
from tokenreel.store.lists import as_wanted, read_list
from tokenreel.store.origins import Wanted
from tokenreel.stream.amend.amendment import Amended, Amendment
from tokenreel.stream.inspect.explain import Explanation, StepQuery
from tokenreel.stream.inspect.locate import DocumentQuery, Location
from tokenreel.stream.plan.history import Milestone, history
from tokenreel.stream.plan.plan import DocumentRef, Steps
from tokenreel.trainer.arguments import (
    DocumentName,
    Id,
    as_reference,
    as_steps,
    query,
    several,
)
from tokenreel.trainer.paging import all_locations, whole_digest, whole_explanation
from tokenreel.trainer.position import Position
from tokenreel.values import Value
from tokenreel.wording import file_name


class Questions(abc.ABC):
    """The methods of `Loader` that look into its run, and leave its place as it is."""

    _position: Position

    def explain(self, step: int, *, world_size: int | None = None) -> Explanation:
        """Any step's rows over all ranks, with their documents' origins and text."""
        fields = {"step": step, "world_size": self._world_size(world_size)}
        return whole_explanation(self._ask, query(fields, StepQuery, "explain"))

    def locate(
        self,
        document: DocumentName | None = None,
        *,
        id: Id | Iterable[Id] | None = None,
        id_file: str | os.PathLike[str] | None = None,
        input: str | os.PathLike[str] | None = None,
        line: int | None = None,
        steps: range | None = None,
        world_size: int | None = None,
    ) -> list[Location]:
        """Each matching document, with the steps and rows that have it.

        `id` is one id or several, and `id_file` has one on each line. Without `steps`, it looks
        up to `max_steps`, or else through the next whole pass.
        """
        position = self._position
        if steps is None and position.max_steps is not None:
            steps = range(position.max_steps)
        fields = {
            "input": input and file_name(input),
            "line": line,
            "document": None if document is None else as_reference(document),
            "steps": as_steps("steps", steps),
            "step": position.step,
            "world_size": self._world_size(world_size),
        }
        asked = query(fields, DocumentQuery, "locate")
        if id is None and id_file is None:
            return list(self._ask(asked).locations)
        wanted = [*map(as_wanted, several(id)), *(read_list(id_file) if id_file else ())]
        return all_locations(self._ask, asked, wanted, position.plan.settings.split)

    def digest(self, steps: range) -> int:
        """The sum of `batch.digest` over these steps and all ranks, modulo 2**64."""
        if not (left := as_steps("steps", steps)):
            raise UsageError("give a range of steps, such as range(100, 200).")
        return whole_digest(self._ask, left)

    def history(self) -> list[Milestone]:
        """The run's phases, past and planned: each one's step, tokens so far, and changes."""
        return history(self._position.ordering)

    def _amended(self, change: Amendment, ids: list[Wanted]) -> Amended:
        """The documents that have those ids are quarantined too."""
        split = self._position.plan.settings.split
        found = all_locations(self._ask, DocumentQuery(steps=Steps()), ids, split)
        named = (DocumentRef(at.document.source, at.document.number) for at in found)
        amended: Amended = self._ask(replace(change, quarantine=(*change.quarantine, *named)))
        return amended

    @abc.abstractmethod
    def _ask(self, question: Value) -> Any: ...

    @abc.abstractmethod
    def _world_size(self, asked: int | None) -> int: ...
