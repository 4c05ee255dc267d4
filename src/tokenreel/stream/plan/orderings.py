"""Chooses the kind of order that a plan has."""

from tokenreel.stream.plan.following import GrowingOrdering
from tokenreel.stream.plan.listed import ListedOrdering, is_listed
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Plan


def ordering_of(plan: Plan) -> Ordering:
    if is_listed(plan):
        return ListedOrdering(plan)
    if plan.growing:
        return GrowingOrdering(plan)
    return Ordering(plan)
