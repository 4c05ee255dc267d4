"""`append`: a recipe that lists only what is new, and takes the rest from the dataset."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import INPUT_KEYS
from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.store.manifest import Manifest
from tokenreel.values import convert, plain
from tokenreel.wording import listed


def with_recorded(root: Path, given: Recipe, manifest: Manifest | None) -> Recipe:
    """The last finished build's recipe, with the given inputs added and the given keys set."""
    if not manifest or not (finished := manifest.finished_build):
        raise NotFoundError(
            f"{root} has no finished build to append to. Check --out, or leave out --append."
        )
    recorded = finished.recipe
    fields = {key: value for key, value in plain(given).items() if value != ""}
    sources = dict(recorded["sources"])
    for name, source in _named(root, given, manifest).sources.items():
        sources[name] = _joined(sources.get(name, {}), plain(source))
    recipe = convert(recorded | fields | {"sources": sources}, Recipe, "the appended recipe")
    if manifest.status != "complete" and manifest.builds[-1].recipe != recipe.canonical():
        raise MismatchError(
            f"{root} has another append that is unfinished. Finish it with the command that "
            f"`tokenreel info` shows, or abandon it with `tokenreel rollback`, giving that any "
            "--store too."
        )
    return recipe


def only_new(root: Path, given: Recipe, whole: Recipe, manifest: Manifest) -> Recipe:
    """The whole recipe, but with only the sources and inputs that were given."""
    sources = {
        name: replace(whole.sources[name], **{key: getattr(source, key) for key in INPUT_KEYS})
        for name, source in _named(root, given, manifest).sources.items()
    }
    return replace(whole, sources=sources, validation=None, test=None)


def changes_only_inputs(whole: Recipe, manifest: Manifest) -> bool:
    def rest(recipe: dict[str, Any]) -> dict[str, Any]:
        sources = recipe["sources"].items()
        return recipe | {"sources": {n: one | dict.fromkeys(INPUT_KEYS) for n, one in sources}}

    return rest(whole.canonical()) == rest(manifest.builds[-1].recipe)


def _named(root: Path, given: Recipe, manifest: Manifest) -> Recipe:
    """Inputs that are given without a recipe go to the dataset's only source."""
    if list(given.sources) != ["default"] or "default" in manifest.sources:
        return given
    if len(manifest.sources) > 1:
        raise UsageError(
            f"{root} has several sources ({listed(sorted(manifest.sources))}). Say which grows in "
            "a --recipe, such as {sources: {NAME: {inputs: [NEW]}}}."
        )
    [name] = manifest.sources
    return replace(given, sources={name: given.sources["default"]})


def _joined(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    inputs = {
        key: list(dict.fromkeys([*old.get(key, ()), *new.get(key, ())])) for key in INPUT_KEYS
    }
    return old | new | inputs
