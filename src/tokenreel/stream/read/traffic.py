"""What a run asks of a bucket: its rows by range, or its shards into a cache, whichever is less."""

import math
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import ceil_div
from tokenreel.store.checksums import BLOCK, checksums_size
from tokenreel.store.masks import mask_size
from tokenreel.store.remote.cache import PIECE, Cache
from tokenreel.store.shard import END
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.plan.pins import Pinned
from tokenreel.stream.select.share import Share
from tokenreel.stream.settings import whole_seq_len
from tokenreel.values import Value

_REQUEST_BYTES = 2**19  # a request takes about as long as fetching this many
_USABLE = 0.5  # of the cache; the rest is for fetching ahead, and for ranks that lag


class Traffic(Value, frozen=True):
    """About what one cache fetches from a bucket for a run."""

    cached: bool  # shards go through the cache; otherwise rows are read by range
    requests: int
    bytes: int

    @property
    def cost(self) -> int:
        return self.bytes + self.requests * _REQUEST_BYTES


class _Source(NamedTuple):
    """One source's tokens, in bytes."""

    total: int
    piece: int  # fetched at once
    in_use: int  # what the order is reading from at any time
    waste: float  # fetched for each byte that is used, if all in use stays cached


def bucket_cache(bound: BoundPlan) -> Cache | None:
    """The cache that the run's data is read through, if any is in a bucket."""
    return next((s.elsewhere.cache for s in bound.snapshots.values() if s.elsewhere), None)


def worth_caching(bound: BoundPlan, steps: range, share: Share) -> bool:
    """Whether a rank that reads these steps should have the shards of a bucket cached."""
    if not steps or not (cache := bucket_cache(bound)):
        return False
    rows = len(steps) * bound.ordering.timeline.batch_size(steps.start)
    return traffic(bound, cache, rows, 1 if cache.for_all_ranks else 1 / share.world_size).cached


def traffic(bound: BoundPlan, cache: Cache, rows: int, part: float = 1) -> Traffic:
    """For this many rows of the run, of which the cache's readers take a `part`."""
    through_cache = _through_cache(bound, cache.limit, rows)
    if _is_unchecked(bound):
        return through_cache
    return min(through_cache, _by_range(bound, cache, rows * part), key=lambda way: way.cost)


def thrashes(bound: BoundPlan) -> Cache | None:
    """The cache of a run from a bucket, if it would fetch the same shards many times."""
    cache = bucket_cache(bound)
    return None if not cache or _stays_cached(_sources(bound), cache.limit) else cache


def _by_range(bound: BoundPlan, cache: Cache, rows: float) -> Traffic:
    array = bound.array
    spans = rows * bound.layout.spans_a_row
    lookups = spans if bound.settings.document_mask and bound.layout.full_rows else 0
    if array.stored is not array:
        lookups = 2 * rows  # a view's ends, and its picks
    masked = sum(source.array.tokens for source in bound.sources if source.pin.masked)
    requests = spans
    fetched = rows * _row_bytes(bound) + spans * BLOCK  # a span's first and last blocks come whole
    for whole, reads, each in (
        (array.documents * END.itemsize, lookups, 2 * BLOCK),
        (checksums_size(array.tokens * array.dtype.itemsize), spans, 0),
        (mask_size(masked), spans * masked / max(array.tokens, 1), BLOCK),
    ):
        if cache.keeps_all(whole):
            files = min(reads, len(array.shards))
            requests += files
            fetched += whole * files / max(len(array.shards), 1)
        else:
            requests += reads
            fetched += reads * each
    return Traffic(False, round(requests), round(fetched))


def _through_cache(bound: BoundPlan, limit: int, rows: int) -> Traffic:
    if not (sources := _sources(bound)):
        return Traffic(True, 0, 0)
    total = sum(source.total for source in sources)
    piece = sum(source.piece * source.total for source in sources) / total
    fetched = rows * bound.layout.spans_a_row * piece  # if nothing stays
    if _stays_cached(sources, limit):
        waste = sum(source.waste * source.total for source in sources) / total
        in_use = sum(source.in_use for source in sources)
        fetched = min(max(in_use, rows * _row_bytes(bound) * waste), fetched)
        fetched = min(fetched, total if total <= limit else math.inf)
    checksum_files = min(fetched / piece, len(bound.array.shards))
    return Traffic(True, math.ceil(fetched / piece + checksum_files), round(fetched))


def _stays_cached(sources: list[_Source], limit: int) -> bool:
    all_fit = sum(source.total for source in sources) <= limit
    return all_fit or sum(source.in_use for source in sources) <= limit * _USABLE


def _sources(bound: BoundPlan) -> list[_Source]:
    """The sources of a view share its parent, which counts once."""
    homes = {
        source.array.shards.prefixes[0].table.parent or i: source
        for i, source in enumerate(bound.sources)
    }
    return [_source(bound, source) for source in homes.values() if source.array.shards]


def _source(bound: BoundPlan, source: Pinned) -> _Source:
    settings = bound.settings
    stored = source.array.stored
    shards = np.diff(stored.token_starts) * stored.dtype.itemsize
    total = int(shards.sum())
    pieces = len(shards) if _is_unchecked(bound) else int(ceil_div(shards, PIECE).sum())
    piece = total // pieces
    scattered = settings.shuffle == "full" or settings.row_ids or settings.max_rows
    if scattered or stored is not source.array:
        return _Source(total, piece, total, 1)
    # Rows with neighbouring ids are neighbours in their shard, or else anywhere in it.
    margin = piece if source.layout.spans_a_row == 1 else int(shards.max())
    block = settings.block_rows * _row_bytes(bound) * whole_seq_len(settings) / settings.seq_len
    if settings.shuffle == "block":
        in_use = min(settings.mix_blocks * (block + margin), total)
        return _Source(total, piece, round(in_use), (block + margin) / block)
    window = block if settings.shuffle == "window" else 0
    return _Source(total, piece, round(min(window + margin, total)), 1)


def _row_bytes(bound: BoundPlan) -> float:
    rows = max(bound.layout.rows, 1) * whole_seq_len(bound.settings) / bound.settings.seq_len
    return bound.array.tokens * bound.array.dtype.itemsize / rows


def _is_unchecked(bound: BoundPlan) -> bool:
    return any(snapshot.unchecked for snapshot in bound.snapshots.values())
