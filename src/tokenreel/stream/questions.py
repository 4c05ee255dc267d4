"""What can be asked about a plan. Servers and embedded loaders answer from this one table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenreel.stream.amend import Amended, Amendment, amend
from tokenreel.stream.digest import Digest, DigestQuery, digest_steps
from tokenreel.stream.explain import Explanation, StepQuery, explain
from tokenreel.stream.locate import DocumentQuery, Locations, locate
from tokenreel.stream.selection import Selector
from tokenreel.values import Value


class Question(NamedTuple):
    rpc: str
    query: type[Value]
    reply: type[Value]
    answer: Callable[[Selector, Any], Value]


QUESTIONS = {
    question.query: question
    for question in (
        Question("AmendPlan", Amendment, Amended, amend),
        Question("ExplainStep", StepQuery, Explanation, explain),
        Question("LocateDocument", DocumentQuery, Locations, locate),
        Question("DigestSteps", DigestQuery, Digest, digest_steps),
    )
}
