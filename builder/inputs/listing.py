"""Expands a recipe's files, folders, globs and Hub datasets into inputs, in a fixed order."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenreel.builder.access import Access
from tokenreel.builder.inputs import hub, hub_options
from tokenreel.builder.inputs.folders import Folders, before_wildcards, is_hidden
from tokenreel.builder.inputs.formats import format_of
from tokenreel.builder.inputs.records import Input
from tokenreel.builder.inputs.remote import list_objects
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError, NotFoundError, UsageError
from tokenreel.store.manifest import Split
from tokenreel.wording import listed

_ABOUT = re.compile(r"(readme[\w-]*|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|eval)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_MOST_EXAMINED = 5  # files of no known format, for a message


def check_places(recipe: Recipe, base: Path, access: Access) -> None:
    """Refuse a recipe that names a forbidden place, before anything shows what exists there."""
    for source in recipe.sources.values():
        for pattern in itertools.chain(*source.feeds.values()):
            if pattern.startswith("hf://"):
                wanted = hub.parse_url(pattern)
                access.remote(f"hf://datasets/{wanted.repo}/{wanted.path}")
            elif "://" in pattern:
                access.remote(pattern)
            else:
                fixed = before_wildcards(os.path.expanduser(pattern))
                access.local(base / fixed, pattern)


class Listing:
    """`inputs[source][split]` is in reading order. `revisions` pins each Hub dataset's commit."""

    def __init__(
        self,
        recipe: Recipe,
        base: Path,
        outs: Sequence[str | Path],
        access: Access,
        pinned: Mapping[str, str],
    ) -> None:
        self._base = base
        self._pinned = pinned
        places = (str(out) if "://" in str(out) else os.path.realpath(out) for out in outs)
        self._outs = tuple(f"{place.rstrip('/')}/" for place in places)  # never read as inputs
        check_places(recipe, base, access)
        self._folders = Folders(base, self._outs, access, self._pass)
        self.revisions: dict[str, str] = {}
        self.warnings: list[str] = []
        self.objections: list[str] = []  # why the Hub's datasets would be misread
        self.passed_over: dict[str, list[str]] = {}  # by reason
        self._beside_records: list[str] = []  # text files that may be there by accident
        self.inputs = {
            name: {split: self._feed(recipe, source, split) for split in source.feeds}
            for name, source in recipe.sources.items()
        }
        self._check_apart()
        for name, feeds in self.inputs.items():
            self._warn_of_held_out(feeds["train"])
            formats = {input.format for inputs in feeds.values() for input in inputs}
            for key, format in (("separator", "text"), ("records_key", "json")):
                if getattr(recipe.sources[name], key) and format not in formats:
                    self.warnings.append(
                        f"`{key}` is for {format} files, and source {name} has none."
                    )

    def notes(self) -> Iterator[str]:
        for reason, names in self.passed_over.items():
            yield f"passed over {len(names):,} ({reason}): {listed(names, most=5)}"
        if names := self._beside_records:
            yield f"reading {len(names):,} text files beside record files: {listed(names)}"

    def _feed(self, recipe: Recipe, source: SourceRecipe, split: Split) -> list[Input]:
        inputs: dict[str, Input] = {}
        for pattern in source.feeds[split]:
            remote = self._hub if pattern.startswith("hf://") else self._objects
            expand = remote if "://" in pattern else self._local
            found = list(expand(pattern, source, split))
            if not found:
                for name in self.passed_over.get("of no known format", [])[:_MOST_EXAMINED]:
                    self._folders.name_its_kind(name)
                raise NotFoundError(
                    f"{pattern} holds no file of a known format. Check the path, or name the "
                    "format with --format."
                )
            for input in found:
                if inputs.setdefault(input.path, input) is not input:
                    self._pass("listed twice, and read once", input.name)

        def seeded(input: Input) -> bytes:
            return hashlib.sha256(f"{recipe.seed}/{input.name}".encode()).digest()

        return (
            sorted(inputs.values(), key=seeded) if source.shuffle_files else list(inputs.values())
        )

    def _objects(self, url: str, source: SourceRecipe, split: Split) -> Iterator[Input]:
        objects = {}
        fixed = before_wildcards(url)
        for name, found in list_objects(url):
            if is_hidden(name[len(fixed) :]):
                self._pass("hidden", name)
            elif not name.startswith(self._outs):
                objects[name] = found
        for name, format in self._formats(list(objects), source):
            yield Input(name, name, *objects[name], format)

    def _hub(self, url: str, source: SourceRecipe, split: Split) -> Iterator[Input]:
        wanted = hub.parse_url(url)
        top, key = f"hf://datasets/{wanted.repo}", f"{wanted.repo}@{wanted.revision}"
        commit = self.revisions.get(key) or self._pinned.get(key) or hub.resolve_commit(wanted)
        self.revisions[key] = commit
        found, config = hub.list_files(wanted, commit, split)
        files = {f"{top}/{file[0]}": file for file in found}
        fixed = len(before_wildcards(wanted.path))
        for name in [name for name in files if wanted.path and is_hidden(files[name][0][fixed:])]:
            self._pass("hidden", name)
            del files[name]
        if config:
            unknown = [name for name in files if not (source.format or format_of(name))]
            ways = [f"it has files such as {name}" for name in unknown[:1]]
            if ways := [*hub_options.differences(config, source), *ways]:
                self.objections.append(
                    f"{url} would not give the documents that `datasets` gives: {'; '.join(ways)}. "
                    f"To read its files as they are, name them: {top}/PATH."
                )
        for name, format in self._formats(list(files), source):
            path, size, stamp = files[name]
            if path.startswith("datasets/") and "@" in path:
                raise InputError(f"the card of {wanted.repo} names {path}, which is outside it.")
            yield Input(name, f"{top}@{commit}/{path}", size, stamp, format)

    def _local(self, pattern: str, source: SourceRecipe, split: Split) -> Iterator[Input]:
        pattern = os.path.expanduser(pattern)
        if not (self._base / pattern).is_file():
            for name, format in self._formats(self._folders.names(pattern, split), source):
                yield self._folders.input(name, format)
        elif named := source.format or format_of(pattern):
            yield self._folders.input(pattern, named)
        else:
            self._folders.name_its_kind(pattern)
            raise UsageError(
                f"cannot tell the format of {pattern} from its name. Name it with --format "
                "json, parquet, arrow, csv or text."
            )

    def _formats(self, names: list[str], source: SourceRecipe) -> Iterator[tuple[str, str]]:
        formats = {name: source.format or format_of(name) for name in names}
        has_records = any(format not in (None, "text") for format in formats.values())
        for name, format in formats.items():
            if not format:
                self._pass("of no known format", name)
            elif has_records and _ABOUT.fullmatch(os.path.basename(name)):
                self._pass("about the data, not data", name)
            else:
                if has_records and format == "text":
                    self._beside_records.append(name)
                yield name, format

    def _warn_of_held_out(self, inputs: list[Input]) -> None:
        """Code has many files with "test" in their names, so text files need a "train" too."""
        shared = len(os.path.commonprefix([os.path.dirname(i.name) + "/" for i in inputs]))  # noqa: RUF071
        own = {
            input: input.name[input.name.rfind("/", 0, shared) + 1 :].lower() for input in inputs
        }
        has_training = any(map(_TRAINING.search, own.values()))
        held_out = [
            input.name
            for input, name in own.items()
            if (has_training or input.format != "text") and _HELD_OUT.search(name)
        ]
        if 0 < len(held_out) < len(inputs):
            self.warnings.append(
                f"these files look held out, and go into train: {listed(held_out, most=5)}. To "
                "keep them out, name only the training files, and give the others as a recipe's "
                "`validation_inputs` and `test_inputs`."
            )

    def _pass(self, reason: str, name: str) -> None:
        self.passed_over.setdefault(reason, []).append(name)

    def _check_apart(self) -> None:
        splits: dict[str, Split] = {}
        for feeds in self.inputs.values():
            for split, inputs in feeds.items():
                for input in inputs:
                    if splits.setdefault(input.path, split) != split:
                        raise UsageError(
                            f"{input.name} is an input of both {splits[input.path]} and {split}. "
                            "Narrow the paths, so that each file is in one split."
                        )
