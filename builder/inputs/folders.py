"""Finds the local files that a path or a glob names, in a fixed order."""

import fnmatch
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenreel.builder.access import Access
from tokenreel.builder.inputs.records import Input
from tokenreel.builder.inputs.streams import NotData, open_text
from tokenreel.errors import InputError, NotFoundError
from tokenreel.store.manifest import Split
from tokenreel.wording import file_name, listed

_HIDDEN = re.compile(r"\..*|__pycache__|__MACOSX|_SUCCESS|_temporary", re.DOTALL)


def is_hidden(path: str) -> bool:
    """Whether a folder or a glob passes it over. Spark leaves unfinished work in `_temporary`."""
    return any(map(_HIDDEN.fullmatch, path.split("/")))


def before_wildcards(pattern: str) -> str:
    """The start of a pattern, up to the first name with a wildcard in it.

    >>> before_wildcards("web/2024/part-*.jsonl")
    'web/2024/'
    """
    return re.split(r"[^/]*[*?\[]", pattern)[0]


class Folders:
    """The files that names reach from `base`. Nothing inside one of `outs` is found.

    `pass_over` is given a reason and a name, for each thing that is left out.
    """

    def __init__(
        self,
        base: Path,
        outs: tuple[str, ...],
        access: Access,
        pass_over: Callable[[str, str], None],
    ) -> None:
        self._base = base
        self._outs = outs
        self._access = access
        self._pass_over = pass_over
        self._real: dict[str, str] = {}  # saves resolving each file of a folder already resolved

    def names(self, pattern: str, split: Split) -> list[str]:
        """Those of the files in a folder, or in all that a glob matches."""
        path = self._base / pattern
        if os.path.lexists(path):
            matches = [pattern]
        else:
            top = "/" if os.path.isabs(pattern) else "."
            found = set(self._glob(top, pattern.strip("/").split("/"), set()))
            matches = sorted(found, key=lambda name: name.split("/"))
        if not matches:
            raise NotFoundError(f"there is no input at {path}. Check the path.")
        seen: set[str] = set()
        names = (name for match in matches for name in self._walk(match, split, seen))
        return list(dict.fromkeys(names))

    def input(self, name: str, format: str) -> Input:
        real = self._real.pop(name, None) or self._access.local(self._base / name, name)
        name = file_name(name)
        try:
            info = os.stat(real)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}.") from None
        if not stat.S_ISREG(info.st_mode):
            raise InputError(f"{name} is not a regular file. Write its content to one first.")
        return Input(name, real, info.st_size, str(info.st_mtime_ns), format)

    def name_its_kind(self, name: str) -> None:
        """Refuse a local file as an archive, or whatever else its first bytes show it to be."""
        if "://" not in name:
            try:
                with open_text(self.input(name, "text"), None):
                    pass
            except NotData:
                raise
            except InputError:
                pass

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
                self._pass_over("hidden", _child(name, entry.name))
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
                self._pass_over(f"not part of the saved dataset's {split} split", child)
            elif is_hidden(entry.name):
                self._pass_over("hidden", child)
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


def _child(folder: str, name: str) -> str:
    return name if folder == "." else os.path.join(folder, name)
