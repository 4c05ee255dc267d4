"""What a user should know of a run before it starts."""

from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.read.traffic import thrashes
from tokenreel.wording import size


def warning(bound: BoundPlan) -> str:
    """Empty if there is nothing to say."""
    return " ".join(filter(None, [_of_lost_order(bound), _of_checksums(bound)]))


def _of_lost_order(bound: BoundPlan) -> str:
    settings = bound.settings
    ordered = (s for s in bound.snapshots.values() if s.header.selection.get("ordered"))
    if settings.split != "train" or not (snapshot := next(ordered, None)):
        return ""
    if settings.shuffle not in ("none", "window"):
        cause, fix = f"shuffle={settings.shuffle!r}", "shuffle='none' or 'window'"
    elif not bound.layout.keeps_order:
        cause, fix = f"layout={settings.layout!r}", "another layout"
    else:
        return ""
    return (
        f"{snapshot.root.name!r} was put in order by `select --order-by`, and {cause} undoes "
        f"that. To keep the order, use {fix}."
    )


def _of_checksums(bound: BoundPlan) -> str:
    advice = next((s.advice for s in bound.snapshots.values() if s.unchecked), "")
    if not advice or not (cache := thrashes(bound)):
        return advice
    return (
        f"{advice} Until then it cannot be read by range, and through a cache of "
        f"{size(cache.limit)}, this order will fetch the same shards again and again."
    )
