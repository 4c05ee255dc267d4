"""Expands a recipe's files, folders, globs and Hub datasets into inputs, in a fixed order."""

import fnmatch
import hashlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenreel.builder.access import Access
from tokenreel.builder.inputs import hub, hub_options
from tokenreel.builder.inputs.formats import format_of
from tokenreel.builder.inputs.records import Input
from tokenreel.builder.inputs.remote import list_objects
from tokenreel.builder.inputs.streams import NotData, open_text
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError, NotFoundError, UsageError
from tokenreel.store.manifest import Split
from tokenreel.wording import file_name, listed

_ABOUT = re.compile(r"(readme[\w-]*|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_HIDDEN = re.compile(r"\..*|__pycache__|__MACOSX|_SUCCESS|_temporary", re.DOTALL)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|eval)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_MOST_EXAMINED = 5  # files of no known format, for a message


def is_hidden(path: str) -> bool:
    """Whether a folder or a glob passes it over. Spark leaves unfinished work in `_temporary`."""
    return any(map(_HIDDEN.fullmatch, path.split("/")))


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
                fixed = re.split(r"[^/]*[*?\[]", os.path.expanduser(pattern))[0]
                access.local(base / fixed, pattern)


def _child(folder: str, name: str) -> str:
    return name if folder == "." else os.path.join(folder, name)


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
        self._base, self._access, self._pinned = base, access, pinned
        places = (str(out) if "://" in str(out) else os.path.realpath(out) for out in outs)
        self._outs = tuple(f"{place.rstrip('/')}/" for place in places)  # never read as inputs
        check_places(recipe, base, access)
        self._real: dict[str, str] = {}  # saves resolving each file of a folder already resolved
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
                    self._name_its_kind(name)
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
        objects, fixed = {}, re.split(r"[^/]*[*?\[]", url)[0]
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
        fixed = len(re.split(r"[^/]*[*?\[]", wanted.path)[0])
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
        path = self._base / pattern
        if path.is_file():
            format = source.format or format_of(pattern)
            if not format:
                self._name_its_kind(pattern)
                raise UsageError(
                    f"cannot tell the format of {pattern} from its name. Name it with --format "
                    "json, parquet, arrow, csv or text."
                )
            yield self._input(pattern, format)
            return
        literal = os.path.lexists(path)
        top, parts = ("/" if os.path.isabs(pattern) else "."), pattern.strip("/").split("/")
        found = [pattern] if literal else set(self._glob(top, parts, set()))
        matches = sorted(found, key=lambda name: name.split("/"))
        if not matches:
            raise NotFoundError(f"there is no input at {path}. Check the path.")
        seen: set[str] = set()
        names = dict.fromkeys(name for match in matches for name in self._walk(match, split, seen))
        for name, format in self._formats(list(names), source):
            yield self._input(name, format)

    def _glob(self, name: str, parts: list[str], seen: set[tuple[str, int]]) -> Iterator[str]:
        """As the `glob` module, but it survives loops of links and lists no forbidden folder."""
        if not parts:
            if os.path.lexists(self._base / name):
                yield name
            return
        part, rest = parts[0], parts[1:]
        if not re.search(r"[*?\[]", part):
            yield from self._glob(_child(name, part), rest, seen)
            return
        real = self._access.local(self._base / name, name)
        if not os.path.isdir(real) or (real, len(parts)) in seen:
            return
        seen.add((real, len(parts)))
        if part == "**":
            yield from self._glob(name, rest, seen)
        for entry in self._entries(real, name):
            deeper = parts if part == "**" else rest
            if not fnmatch.fnmatchcase(entry.name, part) or (deeper and not entry.is_dir()):
                continue
            if is_hidden(entry.name) and part[0] != entry.name[0]:
                self._pass("hidden", _child(name, entry.name))
            else:
                yield from self._glob(_child(name, entry.name), deeper, seen)

    def _entries(self, real: str, name: str) -> list[os.DirEntry[str]]:
        try:
            return sorted(os.scandir(real), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}.") from None

    def _walk(self, name: str, split: Split, seen: set[str]) -> Iterator[str]:
        """The files at or under `name`: depth first, by code point."""
        real = self._access.local(self._base / name, name)
        if f"{real}/".startswith(self._outs) or real in seen:
            return
        if not os.path.isdir(real):
            yield name
            return
        seen.add(real)
        entries = self._entries(real, name)
        wanted = self._saved_to_disk(name, [entry.name for entry in entries], split)
        for entry in entries:
            child = _child(name, entry.name)
            if wanted is not None and entry.name not in wanted:
                self._pass(f"not part of the saved dataset's {split} split", child)
            elif is_hidden(entry.name):
                self._pass("hidden", child)
            elif entry.is_file(follow_symlinks=False):
                self._real[child] = entry.path
                yield child
            else:
                yield from self._walk(child, split, seen)

    def _saved_to_disk(self, name: str, entries: list[str], split: Split) -> set[str] | None:
        """The entries to read, if the folder was written by `datasets`' save_to_disk."""
        if "dataset_dict.json" in entries:
            wanted = {str(split)}
        elif "state.json" in entries and "dataset_info.json" in entries:
            state = Path(self._access.local(self._base / name / "state.json", name))
            try:
                wanted = {
                    file["filename"] for file in json.loads(state.read_bytes())["_data_files"]
                }
            except (OSError, ValueError, LookupError, TypeError):
                raise InputError(f"{name}/state.json does not list its data files.") from None
        else:
            return None
        if missing := wanted - set(entries):
            raise InputError(
                f"the saved dataset {name} has no {min(missing)}; it has {listed(entries)}. "
                "Copy it again, or name the folder of one split."
            )
        return wanted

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

    def _input(self, name: str, format: str) -> Input:
        real = self._real.pop(name, None) or self._access.local(self._base / name, name)
        name = file_name(name)
        try:
            info = os.stat(real)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}.") from None
        if not stat.S_ISREG(info.st_mode):
            raise InputError(f"{name} is not a regular file. Write its content to one first.")
        return Input(name, real, info.st_size, str(info.st_mtime_ns), format)

    def _name_its_kind(self, name: str) -> None:
        """Refuse a local file as an archive, or whatever else its first bytes show it to be."""
        if "://" not in name:
            try:
                with open_text(self._input(name, "text"), None):
                    pass
            except NotData:
                raise
            except InputError:
                pass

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
