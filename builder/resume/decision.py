"""Decides what a build does with the dataset that it finds.

nothing there, or forced ─────────────────────────▶ START
anything that was read, or how, has changed ──────▶ refused
its documents lack fields that are asked for ─────▶ ADD_FIELDS, and then decide again
its last build is unfinished ─────────────────────▶ CARRY_ON
it is finished, and more or other is asked for ───▶ EXTEND
otherwise ────────────────────────────────────────▶ KEEP
"""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.builder.access import Access
from tokenreel.builder.encode.vocabulary import Vocabulary, find_vocabulary, stored_vocabulary
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume import append, older
from tokenreel.builder.resume.compare import Comparison, Reread, compare, holds_tokens
from tokenreel.builder.resume.refill import lacking_fields, with_kept_fields
from tokenreel.errors import MismatchError, UsageError, require
from tokenreel.store.manifest import Manifest
from tokenreel.values import digest
from tokenreel.wording import listed


class Action(enum.Enum):
    START = enum.auto()
    ADD_FIELDS = enum.auto()
    CARRY_ON = enum.auto()
    EXTEND = enum.auto()
    KEEP = enum.auto()


class Survey(NamedTuple):
    """What is asked for, beside what is there."""

    old: Manifest | None
    recipe: Recipe  # with all that it takes from the dataset
    vocabulary: Vocabulary
    listing: Listing
    comparison: Comparison


class Surveyor:
    """Finds a recipe's tokenizer and inputs once, however often the dataset changes meanwhile."""

    def __init__(
        self, recipe: Recipe, base: Path, outs: Sequence[str | Path], access: Access
    ) -> None:
        self._given = recipe
        self._base = base
        self._outs = outs
        self._access = access
        self._vocabulary = None if recipe.append else find_vocabulary(recipe, base, access)
        self._listing: Listing | None = None

    def survey(self, root: Path, old: Manifest | None, reread: Reread = "touched") -> Survey:
        recipe = to_list = self._given
        if not recipe.append:
            assert self._vocabulary
            vocabulary = self._vocabulary
        else:
            recipe = append.with_recorded(root, self._given, old)
            assert old
            to_list = append.only_new(root, self._given, recipe, old)
            vocabulary = self._vocabulary_to_append(root, old, recipe)
        if old and old.status != "complete" and old.builds[-1].note("cuts") != "2":
            recipe = replace(recipe, cuts=1)  # it ends as it began
        pinned = old.builds[-1].hub_commits if old else {}
        if not self._listing or not _agree(pinned, self._listing.revisions):
            self._listing = Listing(to_list, self._base, self._outs, self._access, pinned)
        comparison = compare(root, old, recipe, vocabulary, self._listing, reread)
        return Survey(old, with_kept_fields(recipe, old), vocabulary, self._listing, comparison)

    def _vocabulary_to_append(self, root: Path, old: Manifest, recipe: Recipe) -> Vocabulary:
        given = self._given
        if given.tokenizer or given.eos != "auto" or given.bos:  # they are compared as ever
            return find_vocabulary(recipe, self._base, self._access)
        return stored_vocabulary(root, old, recipe, self._base, self._access)


def _agree(pinned: dict[str, str], listed: dict[str, str]) -> bool:
    return all(pinned.get(name, commit) == commit for name, commit in listed.items())


def decide(root: Path, survey: Survey) -> Action:
    old, recipe, _, listing, comparison = survey
    if comparison.differences:
        raise _built_otherwise(root, survey, comparison.differences)
    if not old:
        action = Action.START
    elif old.status != "complete":
        action = Action.CARRY_ON
    elif comparison.work or not _same_recipe(recipe, old):
        action = Action.EXTEND
    else:
        action = Action.KEEP

    if action is not Action.KEEP and listing.objections:
        raise UsageError(listing.objections[0])
    if old and lacking_fields(old, recipe):
        require(
            not recipe.append,
            "other fields need all the inputs again, so ask for them without --append.",
        )
        action = Action.ADD_FIELDS
    if action is not Action.KEEP and comparison.misread:
        raise older.refusal(root, comparison.misread)
    if action in (Action.KEEP, Action.CARRY_ON) and _has_newer_cuts(survey):
        raise _built_otherwise(root, survey, ["cuts was 2 and is 1"])
    return action


def _has_newer_cuts(survey: Survey) -> bool:
    old, recipe = survey.old, survey.recipe
    if not old or recipe.cuts == 2 or old.builds[-1].note("cuts") != "2" or not holds_tokens(old):
        return False
    return older.cuts_differ(recipe, survey.listing)


def _same_recipe(recipe: Recipe, old: Manifest) -> bool:
    if recipe.append:
        return append.changes_only_inputs(recipe, old)
    return old.builds[-1].recipe_sha256 == digest(recipe.canonical())


def _built_otherwise(root: Path, survey: Survey, differences: list[str]) -> MismatchError:
    """The ways that lose nothing come first."""
    old = survey.old
    ways = []
    if survey.recipe.append:
        ways.append("A changed file needs a new name, and other options need a new source.")
    elif old and old.finished_build:
        ways.append("To add to it, give only the new inputs, with --append.")
    if old and old.finished_build and old.status != "complete":
        ways.append("`tokenreel rollback` abandons its unfinished append.")
    if not survey.recipe.append:
        ways.append("For a new dataset, use another --out, or --force, which deletes this one.")
    return MismatchError(
        f"{root} was built from something else: {listed(differences)}. {' '.join(ways)}"
    )
