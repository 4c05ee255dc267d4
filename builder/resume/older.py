"""Where release 0.1 read or cut otherwise, and what that means for the datasets that it made."""

import functools
from pathlib import Path

from tokenreel.builder.encode.names import Names
from tokenreel.builder.encode.vocabulary import Vocabulary
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.inputs.records import Input, Record
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume.receipts import KnownInputs, by_input, reads_the_same
from tokenreel.builder.schedule.units import cuts_may_differ
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import MismatchError
from tokenreel.store.manifest import Build, Manifest
from tokenreel.wording import listed

_NEWLY_HIDDEN = frozenset({"_temporary", "_SUCCESS"})
_LARGEST_POINTER = 1024  # bytes, of Git LFS


def made_by_0_1(build: Build) -> bool:
    return not build.note("cuts")


def began_by_0_1(manifest: Manifest) -> bool:
    """Whether its latest build is unfinished, and release 0.1's."""
    return manifest.status != "complete" and made_by_0_1(manifest.builds[-1])


def is_passed_over_now(name: str) -> bool:
    return not _NEWLY_HIDDEN.isdisjoint(name.split("/"))


def reader_was_corrected(input: Input, source: SourceRecipe) -> bool:
    if input.format == "text":
        return source.document == "paragraph" or input.size <= _LARGEST_POINTER
    return input.format == "csv"


def tokenizer_fault(vocabulary: Vocabulary) -> str:
    assert vocabulary.in_0_1
    if vocabulary.definition != vocabulary.in_0_1.definition:
        return "it ignored the tokens that only tokenizer_config.json adds"
    return "it took the number in `eos` or `bos` for a token's text, and not for its id"


def cuts_differ(recipe: Recipe, listing: Listing) -> bool:
    """Whether the recipe's `cuts` may matter."""
    return any(
        cuts_may_differ(inputs, recipe.sources[name], recipe.unit_bytes)
        for name, feeds in listing.inputs.items()
        for inputs in feeds.values()
    )


def revisions(recipe: Recipe, listing: Listing, hidden: list[str]) -> list[str]:
    """What may make this build differ from 0.1's build of the same recipe. Its id includes them."""
    feeds = (inputs for feeds in listing.inputs.values() for inputs in feeds.values())
    found = {
        "cuts 2": recipe.cuts == 2 and cuts_differ(recipe, listing),
        "csv 2": any(input.format == "csv" for inputs in feeds for input in inputs),
        "specials 2": bool(hidden),
    }
    return [name for name, applies in found.items() if applies]


def check_specials(
    root: Path, manifest: Manifest, recipe: Recipe, listing: Listing, hidden: list[str]
) -> None:
    """Refuse to finish a build in which release 0.1 made special ids from ordinary text."""
    names = Names(hidden)

    def look(input: Input, records: list[Record]) -> None:
        for number, text, _, _ in records:
            if isinstance(text, str) and (found := names.pattern.search(text)):
                fault = f"it made a special id of {found[0]!r} in {input.name}, line {number}"
                raise refusal(root, [fault])

    for name, feeds in listing.inputs.items():
        receipts = manifest.sources[name].receipts if name in manifest.sources else {}
        for feed, files in receipts.items():
            known = KnownInputs(feeds.get(feed, []))
            for readings in by_input(root, files):
                if input := known.of(readings[-1]):
                    each = functools.partial(look, input)
                    reads_the_same(input, readings, recipe.sources[name], recipe.seed, each)


def refusal(root: Path, misread: list[str]) -> MismatchError:
    return MismatchError(
        f"{root} cannot be carried on, since {_faults(misread)}. Build it anew in another --out, "
        "or go on with release 0.1."
    )


def warning(misread: list[str]) -> str:
    return f"{_faults(misread)}. For the right documents, build it anew."


def _faults(misread: list[str]) -> str:
    return f"release 0.1 made it, and read it otherwise than this release does: {listed(misread)}"
