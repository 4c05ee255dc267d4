"""Finds the conversations that a run would cut, whose answers would then lack their questions.

A conversation is any document that has a loss mask.
"""

import numpy as np

from tokenreel.store.manifest import Masking
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.plan.pins import Pinned
from tokenreel.stream.settings import Settings


def cuts_in(source: Pinned, snapshot: Snapshot, settings: Settings) -> str:
    """Why the run is refused, or nothing."""
    pin, array, _ = source
    layout = LAYOUTS[settings.layout](array, settings) if source.layout.full_rows else source.layout
    room = layout.whole_tokens
    longest = snapshot.header.masked.get(pin.source, Masking()).max_tokens
    if settings.cut_conversations or (longest and longest <= room):
        return ""
    if pin.growing:
        return (
            f"source {pin.name!r} is still being built, so this run may come to cut its "
            f"conversations. {_ways_out(longest, layout, settings)}"
        )

    def count(shard: int) -> tuple[int, int]:
        edges = array.token_starts[shard] + np.append(0, array.shards[shard].read_ends())
        starts, stops = edges[:-1], edges[1:]
        cut = layout.cuts(starts, stops)
        lengths = (stops - starts)[cut][array.has_mask(starts[cut])]
        return len(lengths), int(lengths.max(initial=0))

    counts = in_flight(count, range(len(array.shards)))
    if not (total := sum(cut for cut, _ in counts)):
        return ""
    longest = max(most for _, most in counts)
    return (
        f"with layout={settings.layout!r} and seq_len={settings.seq_len}, this run would cut "
        f"{total:,} of the {array.documents:,} {settings.split} conversations in source "
        f"{pin.name!r}; the longest of them has {longest:,} tokens. "
        + _ways_out(longest, layout, settings)
    )


def _ways_out(longest: int | None, layout: Layout, settings: Settings) -> str:
    width = settings.width
    ways = []
    if not layout.whole_tokens:
        ways.append("leave out `crop`" if settings.crop else "use layout='bestfit'")
    if not longest or longest > width:
        ways.append(
            f"raise seq_len, build with max_tokens={width}, or read a view made by "
            f'`tokenreel select --where "tokens <= {width}"`'
        )
    else:
        ways[-1] += " (none needs a lower max_tokens, or a view from `tokenreel select`)"
    return (
        f"To keep them whole, {', and '.join(ways)}. To let them be cut, as a packed mix must, set "
        "cut_conversations=True."
    )
