"""How many targets steps have over all ranks: what a step's loss is divided by."""

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.store.manifest import Count
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.plan import Plan, Steps
from tokenreel.stream.read.outline import outline
from tokenreel.stream.read.stream import read_whole_steps
from tokenreel.stream.select.share import Share
from tokenreel.stream.select.steps import select
from tokenreel.values import Value

# What one answer covers, unless a single step has more. Each is some tens of milliseconds.
_MOST_STEPS = 256
_MOST_ROWS = 2**14
_MOST_TOKENS_READ = 2**23


class TargetsQuery(Value, frozen=True):
    """Asks for the targets of a step, and of some around it."""

    step: Count = 0


class Targets(Value, frozen=True):
    """The targets of each of some steps. A skipped step has none."""

    steps: Steps = Steps()
    targets: tuple[int, ...] = ()


def all_targets(plan: Plan) -> bool:
    """Whether every row is full and unmasked, so that counting targets is arithmetic."""
    settings = plan.settings
    quarantines = any(phase.quarantine for phase in plan.phases)
    masked = settings.document_mask or settings.mask_repeats or quarantines or plan.masked
    return LAYOUTS[settings.layout].full_rows and not masked


def count_targets(bound: BoundPlan, query: TargetsQuery) -> Targets:
    """Ranks that ask about neighbouring steps get the same stretch, which is counted once."""
    ordering = bound.ordering
    ordering.check_steps(range(query.step, query.step + 1))
    count = min(_MOST_ROWS // max(ordering.shapes(0, None)).rows, _MOST_STEPS) or 1
    if bound.settings.mask_repeats:
        count = min(_MOST_TOKENS_READ // ordering.largest(0, None).tokens, count) or 1
    first = query.step - query.step % count
    steps = range(first, min(first + count, ordering.ready_steps))
    targets = bound.remembered(("targets", steps), lambda: _counted(bound, steps))
    return Targets(Steps(steps.start, steps.stop), tuple(targets.tolist()))


def _counted(bound: BoundPlan, steps: range) -> Ints:
    seed = bound.settings.seed
    if bound.settings.mask_repeats:
        blocks = read_whole_steps(bound, steps)
    else:
        runs = bound.ordering.timeline.delivered(steps)
        blocks = (outline(bound, seed, select(bound, seed, run, Share())) for run in runs)
    targets = np.zeros(len(steps), np.int64)
    for block in blocks:
        own = np.diff(starts_of(block.loss_tokens())[starts_of(block.steps.rows)])
        targets[block.steps.first - steps.start :][: len(own)] += own
    return targets
