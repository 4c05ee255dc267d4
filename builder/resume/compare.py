"""Compares a recipe with an existing dataset: what may stay, and what is left to do."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from tokenreel.builder.encode.vocabulary import Vocabulary
from tokenreel.builder.inputs.formats import place, read_records
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.inputs.records import Blank, Broken, Input, bare
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume import older
from tokenreel.builder.resume.copies import Originals
from tokenreel.builder.resume.receipts import (
    KnownInputs,
    Reading,
    Remaining,
    by_input,
    reads_the_same,
)
from tokenreel.builder.resume.rollback import finished_receipts
from tokenreel.builder.schedule.units import Resume
from tokenreel.builder.source_recipe import INPUT_KEYS, SourceRecipe
from tokenreel.errors import InputError
from tokenreel.store.manifest import SPLITS, Manifest, Masking, Source, Split
from tokenreel.store.writer import tokenizer_file
from tokenreel.values import convert, digest

Reread = Literal["none", "touched", "all"]  # which inputs to read again, to see if they changed

# A source may gain inputs and fields, and change its share. The rest decides what its tokens are.
_MAY_CHANGE = (*INPUT_KEYS, "weight", "fields")


class Comparison(NamedTuple):
    sources: dict[str, Source]  # as they stand, for each source of the recipe
    work: dict[str, dict[Split, Remaining]]  # only feeds that have something to read
    differences: list[str]
    misread: list[str]  # what release 0.1 got wrong in it
    warnings: list[str]


def holds_tokens(manifest: Manifest) -> bool:
    return any(source.splits for source in manifest.sources.values())


def check_first_records(recipe: Recipe, listing: Listing) -> None:
    """Catch a wrong key or format from each source's first record."""
    for name, source in recipe.sources.items():
        input = listing.inputs[name]["train"][0]
        records = (record for record in read_records(input, source) if type(record[1]) is not Blank)
        number, text, _, _ = next(records, bare(0, None))
        if isinstance(text, Broken) and (text.fatal or recipe.on_error == "fail"):
            raise InputError(f"{place(input, number)}: {text.reason}. Nothing was deleted.")


def compare(
    root: Path,
    manifest: Manifest | None,
    recipe: Recipe,
    vocabulary: Vocabulary,
    listing: Listing,
    reread: Reread = "touched",
) -> Comparison:
    """A source that has written no document yet is free to change in any way."""
    kept = {name: s for name, s in manifest.sources.items() if s.splits} if manifest else {}
    sources = {name: kept.get(name, Source()) for name in recipe.sources}
    found = Comparison(sources, {}, [], [], [])
    if manifest and (differences := _differences(manifest, recipe, vocabulary, list(kept))):
        former = vocabulary.in_0_1 if older.made_by_0_1(manifest.builds[0]) else None
        if not former or _differences(manifest, recipe, former, list(kept)):
            return found._replace(differences=differences)
        found.misread.append(older.tokenizer_fault(vocabulary))

    budgets = recipe.budgets()
    for name, feeds in listing.inputs.items():
        source = sources[name]
        met = _trained(source) >= budgets.get(name, {}).get("train", math.inf)
        originals = None
        if manifest and recipe.append:
            read = (one for own in finished_receipts(manifest, name) for one in by_input(root, own))
            originals = Originals(read, recipe.sources[name], recipe.seed)
        for feed in {**feeds, **source.receipts}:
            check = _FeedCheck(recipe, recipe.sources[name], reread, manifest, found)
            readings = by_input(root, source.receipts.get(feed, ()))
            left = check.remaining(readings, feeds.get(feed, []), originals)
            if feed != "train" or not met:
                found.differences.extend(check.interrupted)
                if left.inputs:
                    found.work.setdefault(name, {})[feed] = left
            elif left.inputs and recipe.append:
                found.warnings.append(
                    f"source {name} has met its budget, so {left.inputs[0].name} is not all read. "
                    "Raise the budget with --tokens."
                )
    if manifest and recipe.append:
        found.warnings.extend(_left_unread(manifest, budgets))
    return found


def _trained(source: Source) -> int:
    return sum(shard.tokens for shard in source.splits.get("train", ()))


def _left_unread(manifest: Manifest, budgets: dict[str, dict[Split, int]]) -> Iterator[str]:
    """For each source that a budget stopped, and that now has a higher one."""
    finished = manifest.finished_build
    assert finished
    for name, ends in finished.ends.items():
        was = finished.budgets.get(name, {}).get("train", math.inf)
        now = budgets.get(name, {}).get("train", math.inf)
        if "train" in ends and was <= ends["train"].tokens < now:
            yield (
                f"a budget stopped source {name} before, and --append reads only what it is given. "
                "To read the inputs that were not reached, list them too."
            )


class _FeedCheck:
    """Checks what a feed has read against its inputs now, and adds what is amiss to `found`."""

    def __init__(
        self,
        recipe: Recipe,
        source: SourceRecipe,
        reread: Reread,
        manifest: Manifest | None,
        found: Comparison,
    ) -> None:
        self.interrupted: list[str] = []  # why no other input can be read
        self._recipe = recipe
        self._source = source
        self._reread = reread
        self._manifest = manifest
        self._found = found

    def remaining(
        self, read: Iterable[list[Reading]], inputs: list[Input], originals: Originals | None
    ) -> Remaining:
        known = KnownInputs(inputs)
        unread = {input.name: input for input in inputs}
        started, resume = [], Resume()
        for readings in read:
            latest = readings[-1]
            input = known.of(latest)
            if not input or not unread.pop(input.name, None):
                self._note_unlisted(readings)
                continue
            self._check_unchanged(input, readings)
            if not latest.last:
                started, resume = [input], _resume(input, readings)
        for input in list(unread.values()):
            if originals and (original := originals.of(input)):
                self._found.warnings.append(f"{input.name} is left out: it was read as {original}.")
                del unread[input.name]
        size = sum(input.size for input in inputs)
        return Remaining(started + list(unread.values()), resume, size)

    def _note_unlisted(self, readings: list[Reading]) -> None:
        name = readings[-1].input
        if self._recipe.append:
            if not readings[-1].last:
                self.interrupted.append(f"reading stopped inside {name}, which must be listed too")
            return
        if older.is_passed_over_now(name):
            if any(reading.items for reading in readings):
                self._found.misread.append(f"it read {name}, which is not data")
            return
        self._found.differences.append(f"the input {name} was read, and is no longer listed")

    def _check_unchanged(self, input: Input, readings: list[Reading]) -> None:
        assert self._manifest
        touched = any((r.size, r.stamp) != (input.size, input.stamp) for r in readings)
        by_0_1 = older.made_by_0_1(self._manifest.builds[-1])
        suspect = by_0_1 and older.reader_was_corrected(input, self._source)
        to_finish = self._manifest.status != "complete" or not readings[-1].last
        doubted = touched or (suspect and to_finish)
        if self._reread == "none" or not (doubted or self._reread == "all"):
            return
        if reads_the_same(input, readings, self._source, self._recipe.seed):
            return
        if suspect and not touched:
            self._found.misread.append(f"it took other documents from {input.name} than it has")
            return
        other = ", or release 0.1 misread it" if suspect else ""
        self._found.differences.append(
            f"the input {input.name} has changed since it was read{other}"
        )


def _resume(input: Input, readings: list[Reading]) -> Resume:
    latest = readings[-1]
    items = sum(reading.items for reading in readings)
    if latest.offset and (latest.size, latest.stamp) == (input.size, input.stamp):
        return Resume(items, latest.offset, items - latest.items)
    return Resume(items)


def _differences(
    manifest: Manifest, recipe: Recipe, vocabulary: Vocabulary, kept: list[str]
) -> list[str]:
    old, info = (
        convert(manifest.builds[-1].recipe, Recipe, "the recorded recipe"),
        manifest.tokenizer,
    )
    finished = [build.recipe for build in manifest.builds if build.finished]
    met = convert(finished[-1], Recipe, "the recorded recipe") if finished else None
    sha256 = tokenizer_file(vocabulary.definition).sha256
    if sha256 != info.sha256:
        return [
            f"the tokenizer was {info.name} (sha256 {info.sha256[:12]}) "
            f"and is {vocabulary.name} (sha256 {sha256[:12]})"
        ]

    names: dict[int | None, str] = {number: token for token, number in info.special_ids.items()}
    pairs: list[tuple[str, object, object]] = [
        (role, was if isinstance(now, int) else names.get(was), now)
        for role, was, now in (
            ("eos", info.eos_id, vocabulary.eos),
            ("bos", info.bos_id, vocabulary.bos),
        )
    ]
    pairs += [(key, getattr(old, key), getattr(recipe, key)) for key in ("seed", "unit_bytes")]
    for split in SPLITS:
        pairs.append((split, old.held_out(split).fraction, recipe.held_out(split).fraction))
        was, now = met.total(split) if met else 1, recipe.total(split)
        if (now or math.inf) < (was or math.inf):
            pairs.append((f"the {split} token budget, which can only rise,", was, now))
    dropped = []
    for name in kept:
        if name not in recipe.sources:
            dropped.append(f"source {name} is no longer listed")
            continue
        templates = (
            masks.get(name, Masking()).chat_template
            for masks in (manifest.masked, vocabulary.masks)
        )
        hashes = [template and f"sha256 {digest(template)[:12]}" for template in templates]
        pairs.append((f"the chat template of source {name}", hashes[0], hashes[1]))
        pairs += [
            (
                f"{key} of source {name}",
                getattr(old.sources[name], key),
                getattr(recipe.sources[name], key),
            )
            for key in SourceRecipe.__struct_fields__
            if key not in _MAY_CHANGE
        ]
    return dropped + [
        f"{what} was {_shown(was)} and is {_shown(now)}" for what, was, now in pairs if was != now
    ]


def _shown(value: object) -> str:
    return "none" if value is None else msgspec.json.encode(value).decode()
