"""A digest of what steps deliver: the sum of a hash of each row, so ranks and steps add up."""

import hashlib
import itertools
from typing import Any

from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import require
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.plan.plan import Steps
from tokenreel.stream.read.block import fill
from tokenreel.stream.read.stream import read_whole_steps
from tokenreel.values import Value

MODULUS = 2**64
_QUARANTINED = 2**32 - 1  # what such a token is hashed as
_UNTRAINED = 2**31  # added to the id of such a token
_TOKENS_A_CALL = 2**26  # about half a second
_ROW_COST = 256  # in tokens


class DigestQuery(Value, frozen=True):
    """Asks for the digest of some steps."""

    steps: Steps = Steps()


class Digest(Value, frozen=True):
    """The digest of the first of the steps asked for. Ask again for the rest."""

    digest: str
    steps: Steps = Steps()


def digest_rows(
    step: int, ids: NDArray[Any], lengths: Ints, quarantined: Ints, untrained: Ints
) -> int:
    """Of some of a step's rows, which lie end to end in `ids`."""
    wide = ids.astype("<u4")
    for start, stop in untrained.tolist():
        wide[start:stop] += _UNTRAINED
    fill(wide, quarantined, _QUARANTINED)
    total = 0
    for start, stop in itertools.pairwise(starts_of(lengths).tolist()):
        row = hashlib.sha256(step.to_bytes(8, "little"))
        row.update(wide[start:stop].data)
        total += int.from_bytes(row.digest()[:8], "little")
    return total % MODULUS


def digest_steps(bound: BoundPlan, query: DigestQuery) -> Digest:
    steps = query.steps.range
    require(steps, "`steps` is empty. Give a `stop` above its `start`.")
    bound.ordering.check_steps(steps)
    rows, width = bound.ordering.largest(steps.start, steps.stop)
    first = min(bound.ordering.timeline.unskipped(steps.start), steps.stop)
    step_cost = rows * (width + _ROW_COST)
    some = range(first, steps.stop)[: max(_TOKENS_A_CALL // step_cost, 1)]
    total = sum(
        digest_rows(step.first, tokens.ids, own.lengths, tokens.quarantined, tokens.untrained)
        for block in read_whole_steps(bound, some)
        for step, own, tokens, _ in block.split(1)
    )
    return Digest(as_text(total), Steps(steps.start, some.stop))


def as_text(total: int) -> str:
    return f"{total % MODULUS:016x}"
