"""What can be asked about a plan. Servers and embedded loaders answer from this one table."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

from tokenreel.stream.amend.amendment import Amended, Amendment
from tokenreel.stream.amend.apply import amend
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.digest import Digest, DigestQuery, digest_steps
from tokenreel.stream.inspect.explain import Explanation, StepQuery, explain
from tokenreel.stream.inspect.forecast import Forecast, ForecastQuery, answer_forecast
from tokenreel.stream.inspect.locate import DocumentQuery, Locations, locate
from tokenreel.stream.inspect.targets import Targets, TargetsQuery, count_targets
from tokenreel.stream.plan.features import COUNT_TARGETS, FORECAST, LOCATE_MANY
from tokenreel.values import Value


class Question(NamedTuple):
    """A call of the data service, the values that it takes and gives, and what answers it."""

    rpc: str
    query: type[Value]
    reply: type[Value]
    answer: Callable[[BoundPlan, Any], Value]
    has_text: bool = False  # from the data, which a server escapes unless the request is `raw`
    needs: Callable[[Any], Set[str]] = lambda query: set()  # of a server


QUESTIONS = {
    question.query: question
    for question in (
        Question(
            "AmendPlan",
            Amendment,
            Amended,
            amend,
            needs=lambda change: change.features,
        ),
        Question("ExplainStep", StepQuery, Explanation, explain, has_text=True),
        Question(
            "LocateDocument",
            DocumentQuery,
            Locations,
            locate,
            has_text=True,
            needs=lambda query: {LOCATE_MANY} if query.wanted else set(),
        ),
        Question(
            "ForecastRun", ForecastQuery, Forecast, answer_forecast, needs=lambda _: {FORECAST}
        ),
        Question("DigestSteps", DigestQuery, Digest, digest_steps),
        Question(
            "CountTargets", TargetsQuery, Targets, count_targets, needs=lambda _: {COUNT_TARGETS}
        ),
    )
}
