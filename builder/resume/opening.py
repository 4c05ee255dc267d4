"""The record with which a builder takes a dataset: what is kept, and the build that begins."""

from collections.abc import Mapping

from tokenreel.builder.encode.vocabulary import Examined
from tokenreel.builder.resume import older
from tokenreel.builder.resume.decision import Survey
from tokenreel.builder.resume.rollback import saved_state
from tokenreel.store.manifest import FORMAT, Build, Manifest, Note
from tokenreel.store.shard import dtype_for
from tokenreel.values import digest


def opening_record(survey: Survey, tokenizer: Examined, notes: Mapping[Note, str]) -> Manifest:
    """An unfinished build goes on under its own id, if its recipe and inputs are the same."""
    old = survey.old
    builds = list(old.builds) if old else []
    build = _next_build(survey, tokenizer, before=builds[-1].id if builds else "")
    if old and old.status != "complete" and _is_same(builds[-1], build, survey):
        build = builds.pop()
    elif old and builds[-1].finished:
        build = build.with_notes({"before": saved_state(old)})
    builds.append(build.with_notes(notes))
    info = tokenizer.info
    dtype = dtype_for(info.vocab_size)
    sources = survey.comparison.sources
    manifest = Manifest(FORMAT, "building", "", dtype, info, tuple(builds), sources)
    return manifest.with_masks(survey.vocabulary.masks)


def _next_build(survey: Survey, tokenizer: Examined, before: str) -> Build:
    old, recipe, vocabulary, listing, _ = survey
    recipe_sha256 = digest(recipe.canonical())
    inputs = _inputs_sha256(survey, older.revisions(recipe, listing, tokenizer.hidden))
    masks = [vocabulary.masks] if vocabulary.masks else []
    kept_commits = old.builds[-1].hub_commits if old and recipe.append else {}
    build = Build(
        id=digest([before, recipe_sha256, tokenizer.info, inputs, *masks]),
        inputs_sha256=inputs,
        recipe=recipe.canonical(),
        recipe_sha256=recipe_sha256,
        sources=tuple(sorted(recipe.sources)),
        revisions=kept_commits | listing.revisions,
        weights=recipe.weights,
        budgets=recipe.budgets(),
    )
    return build.with_notes({"cuts": str(recipe.cuts)})


def _is_same(unfinished: Build, next: Build, survey: Survey) -> bool:
    inputs = _inputs_sha256(survey, []) if older.made_by_0_1(unfinished) else next.inputs_sha256
    return (unfinished.recipe_sha256, unfinished.inputs_sha256) == (next.recipe_sha256, inputs)


def _inputs_sha256(survey: Survey, revisions: list[str]) -> str:
    """With revisions, release 0.1 sees other inputs, and does not go on under this build's id."""
    listed = [
        [name, feed, [(input.name, input.size, input.stamp) for input in found]]
        for name, feeds in sorted(survey.listing.inputs.items())
        for feed, found in feeds.items()
    ]
    return digest([*listed, *revisions])
