"""Makes a plan from settings: chooses and pins the sources, and fixes the weights."""

from collections.abc import Mapping, Sequence
from decimal import Context, Decimal

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION, integer_weights
from tokenreel.order.timeline import Timeline
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.catalog import Catalog
from tokenreel.stream.ordering import Ordering, make_timeline, subset_sizes
from tokenreel.stream.pins import index_together, pin_source, pinned_build
from tokenreel.stream.plan import Phase, Pin, Plan
from tokenreel.stream.settings import MAX_WEIGHTS, Settings, named_sources, scheduled_weights
from tokenreel.wording import suggest

Weights = Mapping[str, float]


def resolve(catalog: Catalog, dataset: str, settings: Settings) -> Plan:
    main = catalog.open(dataset)
    settings = _with_defaults(settings, main)
    build = pinned_build(main, settings)
    offered = named_sources(settings) or {name: name for name in build.sources}

    weights = settings.weights
    takes_default = settings.split == "train" and not (settings.temperature or settings.row_ids)
    if not weights and takes_default and build.weights and len(offered) > 1:
        if unweighted := [ref for ref in offered.values() if ":" in ref]:
            raise UsageError(
                f"the recipe has weights, but none for {unweighted[0]!r}. Give `weights` for all "
                "sources, or temperature=1 to weigh them by size."
            )
        weights = {name: build.weights.get(reference, 1) for name, reference in offered.items()}
    if listed := {row[0] for row in settings.row_ids or () if isinstance(row, tuple)}:
        offered = {name: ref for name, ref in offered.items() if name in listed} or offered

    blanks, snapshots = [], {"": main}
    for name in chosen_sources(offered, weights, scheduled_weights(settings)):
        other, _, source = offered[name].rpartition(":")
        if other not in snapshots:
            snapshots[other] = catalog.open(other)
            check_same_tokenizer(main, snapshots[other])
        blanks.append(Pin(name=name, dataset=other, source=source, digest=""))
    if len(blanks) * (len(settings.schedule) + 1) > MAX_WEIGHTS:
        raise UsageError(f"sources times phases can be at most {MAX_WEIGHTS:,}. Use fewer.")
    index_together(snapshots, blanks, settings)
    pins = [first_pin(snapshots[blank.dataset], blank, settings) for blank in blanks]
    pins = _with_rows(pins, settings)
    plan = Plan(settings, tuple(pins), _phases(pins, weights, settings))
    Ordering(plan)  # refuses a plan that has no steps, or lists rows that do not exist
    return plan


def too_small(pin: Pin, settings: Settings) -> UsageError | NotFoundError:
    if not pin.tokens and settings.split != "train":
        return NotFoundError(
            f"source {pin.name!r} has no {settings.split} documents. Build the dataset with "
            f"--{settings.split} FRACTION, or a larger one."
        )
    return UsageError(
        f"source {pin.name!r} has {pin.tokens:,} {settings.split} tokens, too few for one row of "
        f"{settings.width}. Use a shorter seq_len, or leave it out with `sources` or `weights`."
    )


def _with_defaults(settings: Settings, main: Snapshot) -> Settings:
    shuffled = settings.split == "train" and settings.row_ids is None
    shuffle = ("window" if settings.follow else "full") if shuffled else "none"
    pad_id = (main.info.eos_id or 0) if settings.pad_id is None else settings.pad_id
    return replace(
        settings,
        shuffle=settings.shuffle or shuffle,
        pad_id=pad_id,
        sources=named_sources(settings) or None,
    )


def chosen_sources(
    offered: Mapping[str, str], weights: Weights | None, scheduled: Sequence[Weights]
) -> list[str]:
    """The sources that have a weight above zero at some time, by name."""
    chosen = set()
    for mix in (weights or dict.fromkeys(offered, 1), *scheduled):
        for name, weight in mix.items():
            if name not in offered:
                hint = suggest(name, offered)
                raise NotFoundError(f"the weights name {name!r}, which is not a source. {hint}")
            if weight:
                chosen.add(name)
    if not chosen:
        raise UsageError("the recipe gives these sources no weight. Pass `weights`.")
    return sorted(chosen)


def first_pin(snapshot: Snapshot, blank: Pin, settings: Settings) -> Pin:
    build = pinned_build(snapshot, settings)
    snapshot.split(blank.source, settings.split)
    if blank.source not in build.sources:
        raise MismatchError(
            f"source {blank.source!r} is still being added to {snapshot.root.name!r}. Wait for it "
            "with follow=True, or pin the part that is there with allow_unfinished=True."
        )
    if not settings.follow:
        return pin_source(snapshot, build, blank, settings).pin
    # The plan names the build alone, so it is the same whenever it is made.
    return replace(
        blank, digest=snapshot.split(blank.source, settings.split).digests[0], build=build.id
    )


def _with_rows(pins: list[Pin], settings: Settings) -> list[Pin]:
    """A held-out split goes without its empty sources, unless they were given weights."""
    filled = [pin for pin in pins if pin.rows or pin.build]
    optional = settings.split != "train" and not (settings.weights or scheduled_weights(settings))
    if len(filled) < len(pins) and not (optional and filled):
        empty = (pin for pin in pins if not (pin.rows or pin.build))
        raise too_small(max(empty, key=lambda pin: pin.tokens), settings)
    return filled


def _phases(
    pins: list[Pin], weights: Mapping[str, float] | None, settings: Settings
) -> tuple[Phase, ...]:
    def integers(mix: Mapping[str, float]) -> tuple[int, ...]:
        return integer_weights([mix.get(pin.name, 0) for pin in pins])

    if settings.follow and not weights and len(pins) > 1:
        raise UsageError(
            "the sources' sizes are unknown while they build, so following several needs "
            "`weights`, here or in the recipe."
        )
    sizes = subset_sizes([pin.rows or 1 for pin in pins], settings.max_rows).tolist()
    first = integers(weights) if weights else by_size(sizes, settings.temperature or 1)
    phases = [Phase(weights=first)]
    epochs = Epochs([(0, len(settings.row_ids) if settings.row_ids else sum(sizes))])
    timeline = None
    for change in settings.schedule:
        if not timeline or phases[-1].global_batch_size:
            timeline = make_timeline(settings, phases, epochs)
        step = change.step or _step_after(int(change.tokens or 0), timeline, settings)
        if not phases[-1].start < (start := timeline.start(step)) <= MAX_POSITION:
            raise UsageError(
                "each entry of the schedule must fall in a later step than the one before it, "
                f"and within {MAX_POSITION:,} rows. Check entry {len(phases)}."
            )
        mix = integers(change.weights) if change.weights else ()
        size = change.global_batch_size or 0
        phases.append(Phase(start=start, weights=mix, global_batch_size=size))
    return tuple(phases)


def _step_after(tokens: int, timeline: Timeline, settings: Settings) -> int:
    """The first step with at least `tokens` tokens before it, counting seq_len for each row."""
    rows = -(-tokens // settings.seq_len)
    if settings.epoch_end != "drop":
        return timeline.step_from(rows)
    for run in timeline.delivered(range(timeline.steps)):
        size = timeline.batch_size(run.start)
        if rows <= len(run) * size:
            return run.start - (-rows // size)
        rows -= len(run) * size
    return timeline.steps + 2


def by_size(sizes: list[int], temperature: float) -> tuple[int, ...]:
    if temperature == 1:
        return integer_weights(sizes)
    # Decimal, because the C library's pow may differ between machines in its last bit.
    exact = Context(prec=30)
    power, largest = exact.divide(1, Decimal(str(temperature))), max(sizes)
    shares = (exact.power(exact.divide(size, largest), power) for size in sizes)
    return integer_weights([max(round(exact.multiply(share, 10**12)), 1) for share in shares])


def check_same_tokenizer(main: Snapshot, other: Snapshot) -> None:
    def described(snapshot: Snapshot) -> str:
        info = snapshot.info
        return f"sha256 {info.tokenizer_sha256[:16]}, EOS {info.eos_id}, BOS {info.bos_id}"

    if described(main) != described(other):
        raise MismatchError(
            f"datasets {main.root.name!r} ({main.info.tokenizer}: {described(main)}) and "
            f"{other.root.name!r} ({other.info.tokenizer}: {described(other)}) were tokenized "
            "differently, so their ids cannot be mixed. "
            "Build or import them with the same tokenizer, EOS and BOS."
        )
