"""Checks on what a program passes to a loader."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from tokenreel.errors import UsageError, require
from tokenreel.store.lists import as_wanted, read_list
from tokenreel.store.origins import Wanted
from tokenreel.stream.amend.amendment import Amendment
from tokenreel.stream.inspect.documents import Document
from tokenreel.stream.inspect.locate import Location
from tokenreel.stream.plan.plan import Steps
from tokenreel.stream.settings import Change
from tokenreel.trainer.position import Position
from tokenreel.values import Value, check_text, convert

V = TypeVar("V", bound=Value)
DocumentName = Document | Location | tuple[str, int]
Id = str | int


def amendment(
    position: Position,
    step: int | None,
    skip: range | None,
    quarantine: Iterable[object],
    schedule: object,
    **changes: Any,
) -> Amendment:
    """The arguments of `Loader.amend`, checked, and in the same form on every rank."""
    now = position.next_step
    require(
        not now or position.plan.settings.split == "train",
        "a held-out split starts again each time. First seek(step=0).",
    )
    fields = changes | {
        "step": now if step is None else whole("step", step, now),
        "skip": as_steps("skip", skip),
        "quarantine": list(map(as_reference, quarantine)),
    }
    if schedule is not None:
        fields["schedule"] = {"entries": convert(schedule, tuple[Change, ...], "amend's schedule")}
    change = query(fields, Amendment, "amend")
    return replace(change, quarantine=tuple(sorted(set(change.quarantine))))


def query(fields: Mapping[str, Any], kind: type[V], call: str) -> V:
    """A call's arguments, checked here so that no backend can take them differently."""
    value = convert(fields, kind, call)
    check_text(value, call)
    return value


def whole(name: str, value: Any, least: int = 0) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or not least <= value < 2**63:
        raise UsageError(f"{name} is {value!r}. Use a whole number, {least} or more.")
    return operator.index(value)


def as_steps(name: str, steps: range | None) -> Steps | None:
    if steps is None:
        return None
    if not isinstance(steps, range) or steps.step != 1 or not 0 <= steps.start <= steps.stop:
        raise UsageError(f"{name} is {steps!r}. Give a range of steps, such as range(100, 200).")
    return Steps(steps.start, min(steps.stop, 2**60))


def several(names: object) -> list[object]:
    """One name or many, as a list."""
    if isinstance(names, Iterable) and not isinstance(names, str | bytes):
        return list(names)
    return [] if names is None else [names]


def by_id_or_not(names: object) -> tuple[list[Wanted], list[object]]:
    """Names of documents: the ids, with those in any `Path`, and then the others."""
    wanted: list[Wanted] = []
    others = []
    for name in several(names):
        if isinstance(name, os.PathLike):
            wanted += read_list(name)
        elif isinstance(name, str | numbers.Integral):
            wanted.append(as_wanted(name))
        else:
            others.append(name)
    return wanted, others


def as_reference(document: object) -> dict[str, Any]:
    if isinstance(document, Location):
        document = document.document
    if isinstance(document, Document):
        document = document.source, document.number
    if not isinstance(document, tuple | list) or len(document) != 2:
        raise UsageError(
            f"{document!r} does not name a document. Give an id, one from `explain` or `locate`, "
            "or a (source, number) pair."
        )
    return {"source": document[0], "number": document[1]}
