"""All that is particular to `row_ids`: a run whose epoch is a list of rows that the user gave."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from tokenreel.arrays import Ints, ceil_div
from tokenreel.errors import UsageError, require
from tokenreel.order.blend import Mix
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.sources import SourceRef
from tokenreel.stream.settings import MAX_LISTED_ROWS, Settings, scheduled_weights
from tokenreel.values import digest
from tokenreel.wording import suggest


class ListedOrdering(Ordering):
    """The list, again and again."""

    def __init__(self, plan: Plan) -> None:
        self._sources, self._ids = _numbered(plan)  # each (rows in the list,)
        super().__init__(plan)

    def rows(self, seed: int, positions: Ints) -> tuple[Ints, Ints]:
        places = positions % len(self._ids)
        return self._sources[places], self._ids[places]

    def counts(self, position: int) -> Ints:
        epochs, offset = divmod(position, len(self._ids))
        whole = np.bincount(self._sources, minlength=len(self.sizes))
        part = np.bincount(self._sources[:offset], minlength=len(self.sizes))
        return epochs * whole + part

    def after_next_pass(self, source: int, position: int) -> int:
        return (ceil_div(position, len(self._ids)) + 1) * len(self._ids)

    def last_fresh_positions(self) -> Ints:
        return np.full_like(self.sizes, MAX_POSITION)

    def _epochs(self, mixes: Sequence[Mix]) -> Epochs:
        return Epochs([(0, len(self._ids))])

    def _positions_near(
        self, seed: int, source: int, ids: Ints, within: range
    ) -> Iterator[tuple[Ints, Ints]]:
        length = len(self._ids)
        places = np.flatnonzero((self._sources == source) & np.isin(self._ids, ids))
        if len(places):
            for start in range(within.start - within.start % length, within.stop, length):
                yield start + places, self._ids[places]


def is_listed(plan: Plan) -> bool:
    return plan.settings.row_ids is not None or bool(plan.row_ids_sha256)


def check_settings(settings: Settings) -> None:
    if (rows := settings.row_ids) is None:
        return
    require(
        0 < len(rows) <= MAX_LISTED_ROWS,
        f"`row_ids` must list between 1 and {MAX_LISTED_ROWS:,} rows.",
    )
    require(
        all(0 <= (row if isinstance(row, int) else row[1]) < MAX_POSITION for row in rows),
        "`row_ids` has an id that no row can have. Leave out the -1 of filler rows.",
    )
    require(
        all(isinstance(row, int) or row[0] for row in rows),
        "`row_ids` has a pair with no source. Name the source, or list plain ids.",
    )
    mixed = settings.weights or settings.temperature or scheduled_weights(settings)
    limited = settings.max_passes or settings.on_exhausted != "repeat" or settings.max_rows
    reordered = settings.shuffle not in (None, "none") or settings.bucket_steps
    require(
        not (mixed or limited or reordered),
        "`row_ids` is the whole order, so leave out shuffling, mixing, bucketing and max_rows.",
    )


def check_divisible(settings: Settings) -> None:
    """Refuse to make a run of each source."""
    require(not settings.row_ids, "`row_ids` fixes one order, so it cannot be divided by source.")


def takes_defaults(settings: Settings) -> bool:
    """Whether the default shuffle and the recipe's weights may apply."""
    return settings.row_ids is None


def epoch_rows(settings: Settings, unlisted: int) -> int:
    """The rows in an epoch, which would be `unlisted` without a list."""
    return len(settings.row_ids) if settings.row_ids else unlisted


def sources_listed(settings: Settings, offered: Mapping[str, SourceRef]) -> dict[str, SourceRef]:
    """Of the sources on offer, those that the list names. If it names none, all."""
    named = {row[0] for row in settings.row_ids or () if isinstance(row, tuple)}
    return {name: ref for name, ref in offered.items() if name in named} or dict(offered)


def list_hash(plan: Plan) -> str:
    """Empty if there is no list."""
    return digest(plan.settings.row_ids) if plan.settings.row_ids else plan.row_ids_sha256


def with_list_hashed(plan: Plan) -> Plan:
    """The plan as a state has it, since the list may be long."""
    settings = replace(plan.settings, row_ids=None)
    return replace(plan, settings=settings, row_ids_sha256=list_hash(plan))


def _numbered(plan: Plan) -> tuple[Ints, Ints]:
    """The source and the id of each row in the list."""
    require(
        not plan.row_ids_sha256,
        "this run has `row_ids`, and a saved state holds only their hash. Give the run's "
        "settings too, such as with --settings.",
    )
    numbers = {name: number for number, name in enumerate(plan.names)}
    sources, ids = [], []
    for row in plan.settings.row_ids or ():
        if isinstance(row, int) and len(numbers) > 1:
            raise UsageError(
                "each source numbers its own rows, so list them as (source, id) pairs, "
                "or choose one source with `sources`."
            )
        name, row_id = (plan.pins[0].name, row) if isinstance(row, int) else row
        if name not in numbers:
            raise UsageError(f"`row_ids` names the source {name!r}. {suggest(name, numbers)}")
        if row_id >= (rows := plan.pins[numbers[name]].rows):
            raise UsageError(f"source {name!r} has no row {row_id}: its ids are 0 to {rows - 1}.")
        sources.append(numbers[name])
        ids.append(row_id)
    return np.array(sources), np.array(ids)
