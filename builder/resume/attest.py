"""Proves that a dataset came from a recipe."""

from pathlib import Path

from tokenreel.builder.access import Access
from tokenreel.builder.encode.vocabulary import find_vocabulary
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume.compare import compare
from tokenreel.errors import MismatchError, require
from tokenreel.store.records import read_head
from tokenreel.store.snapshot import Snapshot
from tokenreel.values import digest
from tokenreel.wording import listed


def attest(snapshot: Snapshot, recipe: Recipe, base: Path) -> None:
    """Check the recipe's hash and its tokenizer's, and read the inputs again to check theirs."""
    manifest = read_head(snapshot.root).manifest
    require(
        not manifest.selection,
        f"{snapshot.root} was made by `tokenreel select`, not from a recipe.",
    )
    build = manifest.builds[-1]
    recorded, given = build.recipe, recipe.canonical()
    if digest(recorded) != build.recipe_sha256:
        differences = ["the recipe in its manifest does not match its own hash"]
    elif recorded != given:
        keys = sorted(key for key in recorded | given if recorded.get(key) != given.get(key))
        differences = [f"{key} was {recorded.get(key)} and is {given.get(key)}" for key in keys]
    elif (
        recipe.frozen
        and recipe.on_error == "fail"
        and any(s.counts.get("broken") for s in manifest.sources.values())
    ):
        differences = ["broken records were skipped, which this recipe does not allow"]
    elif manifest.status != "complete":
        differences = [f"its build is not finished ({manifest.status})"]
    else:
        vocabulary = find_vocabulary(recipe, base, Access())
        listing = Listing(recipe, base, [snapshot.root], Access(), build.hub_commits)
        found = compare(snapshot.root, manifest, recipe, vocabulary, listing, reread="all")
        differences = found.differences
        unread = (feed.inputs[0].name for feeds in found.work.values() for feed in feeds.values())
        differences += [f"the input {name} is not in it" for name in unread]
    if differences:
        raise MismatchError(
            f"{snapshot.root} did not come from this recipe: {listed(differences)}. Its own is "
            "shown by `tokenreel info --json`."
        )
