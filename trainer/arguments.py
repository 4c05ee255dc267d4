"""Checks on what a program passes to a loader."""

import operator
from collections.abc import Iterable
from typing import Any

from tokenreel.errors import UsageError
from tokenreel.stream.inspect.documents import Document
from tokenreel.stream.inspect.locate import Location
from tokenreel.stream.plan.plan import Steps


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


def several(documents: object) -> Iterable[object]:
    if documents is None:
        return ()
    return documents if isinstance(documents, Iterable) else [documents]


def as_reference(document: object) -> dict[str, Any]:
    if isinstance(document, Location):
        document = document.document
    if isinstance(document, Document):
        document = document.source, document.number
    if not isinstance(document, tuple | list) or len(document) != 2:
        raise UsageError(
            f"{document!r} does not name a document. Give one from `explain` or `locate`, "
            "or a (source, number) pair."
        )
    return {"source": document[0], "number": document[1]}
