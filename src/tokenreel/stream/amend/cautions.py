"""What a user should know of an amendment that has been accepted."""

from collections.abc import Iterator

from tokenreel.stream.amend.amendment import Amendment
from tokenreel.stream.plan.history import shares
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Phase
from tokenreel.stream.plan.schedule import first_scheduled, is_one_stair
from tokenreel.stream.plan.written import as_written

ONE_STAIR = (
    "the ramp from {} to {} rows has no size between the two that suits the same ranks, so it is "
    "one jump, at its end. Give `ramp_rows`, such as the ranks times the micro-batch size."
)
_REPLACING = (
    "To replace the rest of the schedule, amend with `schedule`: [] ends it, and a list of entries "
    "takes its place."
)


def cautions(old: Ordering, new: Ordering, change: Amendment) -> Iterator[str]:
    """`old` and `new` are the run's order without and with the amendment."""
    sizes = old.timeline.batch_size(change.step), change.global_batch_size or 0
    if sizes[1] and is_one_stair(*sizes, change.ramp):
        yield ONE_STAIR.format(*sizes)
    if change.schedule is None and (problem := _undone(old, new, change)):
        yield f"{problem}. {_REPLACING}"


def _undone(old: Ordering, new: Ordering, change: Amendment) -> str:
    """How something that was planned before will undo the amendment, if that may be a surprise."""
    group = old.group(min(change.step, old.timeline.steps - 1))
    now = old.timeline.start(change.step if change.step == group.start else group.stop)
    planned = [phase for phase in old.plan.phases if phase.start > now]
    entries = first_scheduled(old).entries if planned else {}
    schedule = old.plan.settings.schedule

    def origin(phase: Phase) -> str:
        if (index := entries.get(phase.start)) is None:
            return "an earlier amendment"
        ramp = "the ramp of " if schedule[index].ramp else ""
        return f"{ramp}entry {index + 1} of the schedule, {as_written(schedule[index])},"

    names = old.plan.names
    in_force = [phase for phase in old.plan.phases if phase.weights and phase.start <= now][-1]
    dropped = {n for n in shares(names, in_force) if change.weights and not change.weights.get(n)}
    for phase in planned:
        if phase.weights and (back := dropped & shares(names, phase).keys()):
            return (
                f"source {min(back)!r} is dropped, but {origin(phase)} brings it back at step "
                f"{new.step_of(phase):,}"
            )

    def is_a_later_entry(phase: Phase) -> bool:
        index = entries.get(phase.start)
        starts = (start for start, entry in entries.items() if entry == index)
        return index is not None and min(starts) > now

    for name, amended in (
        ("weights", change.remixes),
        ("global_batch_size", change.global_batch_size),
    ):
        following = next((phase for phase in planned if getattr(phase, name)), None)
        if amended and following and not is_a_later_entry(following):
            return f"{origin(following)} sets `{name}` again at step {new.step_of(following):,}"
    return ""
