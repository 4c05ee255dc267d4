"""Whether a run's order would fetch the same shards into a cache again and again."""

import numpy as np

from tokenreel.stream.bound import BoundPlan
from tokenreel.wording import size

_USABLE = 0.5  # of the cache; the rest is for fetching ahead, and for ranks that lag


def thrashing(bound: BoundPlan, limit: int) -> str:
    """A warning that names the way out, or nothing."""
    settings = bound.settings
    arrays = [source.array for source in bound.sources if source.array.shards]
    totals = [array.tokens * array.dtype.itemsize for array in arrays]
    if sum(totals) <= limit:
        return ""
    largest = [int(np.diff(a.token_starts).max()) * a.dtype.itemsize for a in arrays]
    row = settings.width * bound.array.dtype.itemsize
    block = settings.block_rows * row if settings.shuffle in ("block", "window") else 0
    shard, room = max(largest), int(limit * _USABLE) - sum(largest)
    scattered = settings.shuffle == "full" or settings.row_ids
    wasteful = settings.shuffle == "block" and block < shard
    if not (scattered or wasteful or sum(min(block, total) for total in totals) > room):
        return ""
    rows = room // len(arrays) // row
    way_out = f"a --cache-size of {size(sum(totals))} or more"
    if rows > 0:
        blocks = "'block' or " if rows * row >= shard else ""
        way_out = f"shuffle={blocks}'window' with block_rows={rows}, or give the server {way_out}"
    elif room < 0:
        way_out = f"shuffle='window' and a --cache-size of {size(4 * sum(largest))} or more"
    return (
        f"this run reads {size(sum(totals))} through a cache of {size(limit)}, and with shuffle="
        f"{settings.shuffle!r} it will fetch the same shards again and again. Use {way_out}."
    )
