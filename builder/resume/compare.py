"""Compares a recipe with an existing dataset: what may stay, and what is left to do."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenreel.builder.encode.vocabulary import Vocabulary
from tokenreel.builder.inputs.formats import place, read_records
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.inputs.records import Blank, Broken, bare
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume.receipts import Remaining, Reread, remaining
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError
from tokenreel.store.manifest import SPLITS, Manifest, Masking, Source, Split
from tokenreel.store.writer import tokenizer_file
from tokenreel.values import convert, digest

# A source may gain inputs and fields, and change its share. The rest decides what its tokens are.
_MAY_CHANGE = ("inputs", "validation_inputs", "test_inputs", "weight", "fields")


class Comparison(NamedTuple):
    sources: dict[str, Source]  # as they stand, for each source of the recipe
    work: dict[str, dict[Split, Remaining]]  # only feeds that have something to read
    differences: list[str]


def holds_tokens(manifest: Manifest) -> bool:
    return any(source.splits for source in manifest.sources.values())


def check_first_records(recipe: Recipe, listing: Listing) -> None:
    """Catch a wrong key or format from each source's first record."""
    for name, source in recipe.sources.items():
        input = listing.inputs[name]["train"][0]
        records = (record for record in read_records(input, source) if record[1] is not Blank.LINE)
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
    if manifest and (differences := _differences(manifest, recipe, vocabulary, list(kept))):
        return Comparison(sources, {}, differences)

    work: dict[str, dict[Split, Remaining]] = {}
    budgets, differences = recipe.budgets(), []
    for name, source in sources.items():
        inputs, source_recipe = listing.inputs[name], recipe.sources[name]
        trained = sum(shard.tokens for shard in source.splits.get("train", ()))
        met = trained >= budgets.get(name, {}).get("train", math.inf)
        for feed in {**inputs, **source.receipts}:
            receipts = source.receipts.get(feed, ())
            left = remaining(
                root, receipts, inputs.get(feed, ()), source_recipe, recipe.seed, reread
            )
            differences += left.differences
            if left.inputs and not (feed == "train" and met):
                work.setdefault(name, {})[feed] = left
    return Comparison(sources, work, differences)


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
    for name in kept:
        if name not in recipe.sources:
            pairs.append((f"source {name}", "listed", None))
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
    return [
        f"{what} was {_shown(was)} and is {_shown(now)}" for what, was, now in pairs if was != now
    ]


def _shown(value: object) -> str:
    return "none" if value is None else msgspec.json.encode(value).decode()
