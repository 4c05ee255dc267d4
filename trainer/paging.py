"""Answers that a backend gives a part at a time, put together."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tokenreel.stream.inspect.digest import MODULUS, Digest, DigestQuery
from tokenreel.stream.inspect.explain import Explanation, StepQuery
from tokenreel.stream.plan.plan import Steps
from tokenreel.values import Value

Ask = Callable[[Value], Any]


def whole_explanation(ask: Ask, first: StepQuery) -> Explanation:
    found: Explanation = ask(first)
    while len(found.rows) < found.step_rows:
        more: Explanation = ask(replace(first, first_row=len(found.rows)))
        found = replace(found, rows=found.rows + more.rows)
    return found


def whole_digest(ask: Ask, left: Steps) -> int:
    total = 0
    while left.range:
        part: Digest = ask(DigestQuery(left))
        total += int(part.digest, 16)
        left = Steps(part.steps.stop, left.stop)
    return total % MODULUS
