"""Where the tokens of shards are stored, when some of those shards belong to views."""

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import DataError
from tokenreel.store.columns import WORD, Column
from tokenreel.store.files import REPAIR
from tokenreel.store.table import Prefix, Shards


class Picks:
    """Maps `shards` onto `stored`: the ordinary shards among them, and each parent once."""

    def __init__(self, shards: Shards, document_starts: Ints) -> None:
        self._shards = shards
        self.stored: list[Prefix] = []
        homes: dict[tuple[Prefix, ...], range] = {}  # the stored tokens that each has
        total = 0
        parts = []
        for prefix in shards.prefixes:
            home = prefix.table.parent or (prefix,)
            if home not in homes:
                size = sum(int(table.token_starts[count]) for table, count in home)
                homes[home] = range(total, total + size)
                total += size
                self.stored += home
            own = prefix.table.token_starts[: prefix.shards]
            is_view = bool(prefix.table.parent)
            bases = homes[home].start + (np.zeros_like(own) if is_view else own)
            parts.append(np.broadcast_arrays(bases, homes[home].stop, is_view))
        # Each (shards,). Picks, or an ordinary shard's tokens, count from its base up to its limit.
        self.bases, self._limits, views = np.concatenate(parts, axis=1)
        self.of_view = views.astype(np.bool_)
        self._column = Column(
            lambda shard: shards[shard].content,
            starts_of(np.diff(document_starts) * views),
            np.zeros_like(views),
            np.full_like(views, WORD),
            (shards.key, "picks"),
        )

    def starts(self, shards: Ints, numbers: Ints, reach: Ints) -> Ints:
        """Where documents of views start, by their numbers in their shards.

        `reach` is how many tokens of each are wanted.
        """
        picks = self._column.take(self._column.starts[shards] + numbers, np.ones_like(numbers))
        bases = self.bases[shards]
        if (wrong := (picks < 0) | (picks > self._limits[shards] - bases - reach)).any():
            path = self._shards[int(shards[wrong][0])].content.path
            raise DataError(f"{path} is wrong: it points outside the parent. {REPAIR}")
        starts: Ints = bases + picks
        return starts
