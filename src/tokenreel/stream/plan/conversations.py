"""Refuses a run that would cut a conversation, since its answer would then lack its question.

A conversation is any document that has a loss mask.
"""

import numpy as np

from tokenreel.errors import UsageError, require
from tokenreel.store.manifest import Masking
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.stream.plan.pins import Pinned
from tokenreel.stream.settings import Settings


def check_whole(source: Pinned, masking: Masking, settings: Settings) -> None:
    pin, array, layout = source
    room = layout.whole_tokens
    if settings.cut_conversations or (masking.max_tokens or room + 1) <= room:
        return
    require(
        not pin.growing,
        f"source {pin.name!r} is still being built, so this run may come to cut its "
        f"conversations. {_ways_out(room, settings)}",
    )

    def count(shard: int) -> tuple[int, int]:
        edges = array.token_starts[shard] + np.append(0, array.shards[shard].read_ends())
        starts, stops = edges[:-1], edges[1:]
        cut = layout.cuts(starts, stops)
        lengths = (stops - starts)[cut][array.has_mask(starts[cut])]
        return len(lengths), int(lengths.max(initial=0))

    counts = in_flight(count, range(len(array.shards)))
    if total := sum(cut for cut, _ in counts):
        raise UsageError(
            f"with layout={settings.layout!r} and seq_len={settings.seq_len}, this run would cut "
            f"{total:,} of the {array.documents:,} conversations in source {pin.name!r}; the "
            f"longest of them has {max(longest for _, longest in counts):,} tokens. "
            + _ways_out(room, settings)
        )


def _ways_out(room: int, settings: Settings) -> str:
    width = settings.width
    layout = "" if room else "use layout='bestfit', and for any that are longer than a row, "
    return (
        f"To keep them whole, {layout}raise seq_len, build with max_tokens={width}, or read a view "
        f'made by `tokenreel select --where "tokens <= {width}"`. To let them be cut, as a packed '
        "mix must, set cut_conversations=True."
    )
