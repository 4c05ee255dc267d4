"""Answers that a backend gives a part at a time, put together."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tokenreel.store.origins import Wanted
from tokenreel.stream.inspect.digest import MODULUS, Digest, DigestQuery
from tokenreel.stream.inspect.documents import Document
from tokenreel.stream.inspect.explain import Explanation, StepQuery
from tokenreel.stream.inspect.locate import (
    MOST_WANTED,
    DocumentQuery,
    Location,
    Locations,
    not_in_run,
)
from tokenreel.stream.plan.plan import Steps
from tokenreel.values import Value
from tokenreel.wording import printable

Ask = Callable[[Value], Any]


def whole_explanation(ask: Ask, first: StepQuery) -> Explanation:
    found: Explanation = ask(first)
    while len(found.rows) < found.step_rows:
        more: Explanation = ask(replace(first, first_row=len(found.rows)))
        found = replace(found, rows=found.rows + more.rows)
    return found


def all_locations(
    ask: Ask, base: DocumentQuery, wanted: Sequence[Wanted], split: str
) -> list[Location]:
    """Some of those wanted may match nothing, since lists are often made for a whole dataset."""
    wanted = list(dict.fromkeys(wanted))
    if len(wanted) == 1 and wanted[0].input is None:  # which a server of 0.1 can answer
        return list(ask(replace(base, id=wanted[0].id)).locations)
    found: dict[Document, Location] = {}
    missing: list[Wanted] = []
    for first in range(0, len(wanted), MOST_WANTED):
        some = tuple(wanted[first : first + MOST_WANTED])
        part: Locations = ask(replace(base, wanted=some))
        found |= {location.document: location for location in part.locations}
        missing += (some[index] for index in part.missing)
    if missing and not found:
        raise not_in_run(split, missing)
    if missing:
        logging.getLogger("tokenreel").warning(
            "%s",
            printable(
                f"{len(missing):,} of the {len(wanted):,} listed are not in this run: no {split} "
                f"documents {missing[0]}, for one."
            ),
        )
    return list(found.values())


def whole_digest(ask: Ask, left: Steps) -> int:
    total = 0
    while left.range:
        part: Digest = ask(DigestQuery(left))
        total += int(part.digest, 16)
        left = Steps(part.steps.stop, left.stop)
    return total % MODULUS
