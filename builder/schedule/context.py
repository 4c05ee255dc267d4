"""What all the sources of one build share."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from tokenreel.builder.encode.task import Outcome, Task
from tokenreel.builder.fields import FieldTypes
from tokenreel.builder.progress import Observer
from tokenreel.builder.recipe import Recipe
from tokenreel.store.manifest import Manifest
from tokenreel.store.writer import Writer


class Workers(Protocol):
    @property
    def workers(self) -> int: ...

    def submit(
        self, function: Callable[[Task], list[Outcome]], task: Task, /
    ) -> Future[list[Outcome]]: ...


class BuildContext(NamedTuple):
    recipe: Recipe
    manifest: Manifest  # as it was when this builder began
    writer: Writer
    pool: Workers
    observer: Observer
    warn: Callable[[str], None]  # now, and again in the report
    bucket: str | None  # where workers put shards, if not in the writer's folder
    field_types: FieldTypes
