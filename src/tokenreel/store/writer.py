"""Commits to a dataset, one writer at a time, with no reliance on locks.

Two rules make a stale writer harmless. A commit is the creation of the next numbered record, which
only one writer can win. And every change that a writer makes is a rename or link into or out of its
own staging folder, which the next writer takes away before it changes anything itself.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from tokenreel.store.files import sync, write_file
from tokenreel.store.manifest import Commit, End, File, Manifest, Shard, Split, Status
from tokenreel.store.records import (
    check_name_of,
    encode_check,
    encode_record,
    read_head,
    record_numbers,
    record_path,
)

STAGING = re.compile(r"(\d{10})-[0-9a-f]{16}")
_OWN_FILE = re.compile(
    r"tokenizer-[0-9a-f]{16}\.json"
    r"|shards/[^/]+/(train|validation|test)-\d+-[0-9a-f]{16}"
    r"\.(tokens|picks|ends|mask|origins|fields|checksums|receipt)"
)


class Superseded(Exception):
    """Another writer has taken the dataset."""


class Writer:
    """Use `claim` first. `last` is the number of the record that the caller has seen, or -1."""

    def __init__(self, root: Path, last: int) -> None:
        self.root = root
        self.staging = root / "staging" / f"{last + 1:010}-{os.urandom(8).hex()}"
        self._last = last
        (root / "manifest").mkdir(parents=True, exist_ok=True)
        while not self.staging.exists():  # a writer that is leaving may remove the parent
            with contextlib.suppress(FileNotFoundError):
                self.staging.mkdir(parents=True)

    def claim(self, manifest: Manifest, tokenizer_json: bytes | None) -> None:
        """Become the writer, starting from `manifest`. Own files that it does not list go."""
        if tokenizer_json is not None:
            tokenizer = write_file(self.staging, "tokenizer", "json", tokenizer_json)
            sync(self.staging / tokenizer.path)
            (self.staging / tokenizer.path).rename(self.root / tokenizer.path)
        sync(self.root)
        self._append(manifest)
        if record_numbers(self.root)[-1] != self._last:  # that number was free only as a gap
            self._discard_record(self._last)
            raise Superseded
        for folder in self.staging.parent.iterdir():
            match = STAGING.fullmatch(folder.name)
            if match and int(match[1]) <= self._last and folder != self.staging:
                self._discard(folder)
        self._drop_old_records()
        listed = {file.path for file in manifest.files()}
        for path in own_files(self.root):
            if path not in listed:
                self._discard(self.root / path)

    def commit(self, folder: Path, commit: Commit, uploaded: bool = False) -> None:
        """Publish a unit whose finished files are in `folder`, inside the staging folder.

        With `uploaded`, its shards are in a bucket, and only its receipt is here.
        """
        receipt = self._moved(folder, commit.source, commit.receipt)
        shards = self.place(None if uploaded else folder, commit.source, commit.shards.values())
        by_split = dict(zip(commit.shards, shards, strict=True))
        self._append(replace(commit, shards=by_split, receipt=receipt))

    def place(self, folder: Path | None, source: str, shards: Iterable[Shard]) -> tuple[Shard, ...]:
        """Move shards' files from `folder` to their durable home. No record lists them yet."""
        placed = tuple(
            replace(s, files={kind: self._moved(folder, source, f) for kind, f in s.files.items()})
            for s in shards
        )
        sync(self.root / shard_folder(source))
        return placed

    def _moved(self, folder: Path | None, source: str, file: File) -> File:
        home = self.root / shard_folder(source)
        if not home.is_dir():
            home.mkdir(parents=True, exist_ok=True)
            sync(home.parent)
            sync(self.root)
        if folder and not file.outside:
            sync(folder / file.path)  # here, so that workers need not wait for the disk
            (folder / file.path).rename(home / file.path)
        return replace(file, path=f"{shard_folder(source)}/{file.path}")

    def end(self, source: str) -> None:
        self._append(End(source))

    def finish(self, status: Status, error: str = "") -> None:
        """Replace all records with one manifest."""
        head = read_head(self.root)
        if head.number != self._last:
            raise Superseded
        builds = head.manifest.builds
        if status == "complete":
            builds = tuple(build.without_passing_notes() for build in builds)
        self._append(replace(head.manifest, status=status, error=error, builds=builds))
        self._drop_old_records()

    @property
    def superseded(self) -> bool:
        return not self.staging.exists()

    def clear_units(self) -> None:
        """Free the space that uncommitted work takes."""
        for folder in self.staging.iterdir():
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.staging.parent.rmdir()

    def _append(self, record: Manifest | Commit | End) -> None:
        """A record's check follows it, since only the writer that wins its number may make one."""
        data = encode_record(record)
        draft = self._draft(data)
        check = self._draft(encode_check(data))
        path = record_path(self.root, self._last + 1)
        try:
            os.link(draft, path)
        except FileExistsError:  # NFS also says so if it had to send this request again
            if not _same_file(draft, path):
                raise Superseded from None
        self._last += 1
        check.rename(check_name_of(str(path)))
        sync(self.root / "manifest")
        draft.unlink()

    def _draft(self, data: bytes) -> Path:
        draft = self.staging / f"record-{os.urandom(8).hex()}"
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return draft

    def _drop_old_records(self) -> None:
        for number in record_numbers(self.root):  # oldest first, as readers expect
            if number < self._last:
                self._discard_record(number)
        for check in (self.root / "manifest").glob("*.xxh3"):
            if not check.with_suffix(".json").exists():  # release 0.1 leaves these behind
                self._discard(check)

    def _discard_record(self, number: int) -> None:
        path = record_path(self.root, number)
        self._discard(Path(check_name_of(str(path))))
        self._discard(path)

    def _discard(self, path: Path) -> None:
        trash = self.staging / f"trash-{os.urandom(8).hex()}"
        try:
            path.rename(trash)
        except FileNotFoundError:
            if self.superseded:
                raise Superseded from None
            return
        if trash.is_dir():
            shutil.rmtree(trash, ignore_errors=True)
        else:
            trash.unlink()


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except FileNotFoundError:
        return False


def tokenizer_file(tokenizer_json: bytes) -> File:
    sha256 = hashlib.sha256(tokenizer_json).hexdigest()
    return File(f"tokenizer-{sha256[:16]}.json", len(tokenizer_json), sha256)


def unit_stem(split: Split, unit: int) -> str:
    return f"{split}-{unit:06}"


def stem_of(file: File) -> str:
    """What the names of its shard's files start with."""
    return file.path.rpartition("/")[2].rpartition("-")[0]


def unit_of(file: File) -> int:
    return int(stem_of(file).partition("-")[2])


def shard_folder(source: str) -> str:
    return f"shards/{source}"


def is_own(path: str) -> bool:
    """Whether a path in a dataset is named as only tokenreel names them."""
    return bool(_OWN_FILE.fullmatch(path))


def own_files(root: Path) -> list[str]:
    found = (*root.glob("tokenizer-*"), *root.glob("shards/*/*"))
    paths = (path.relative_to(root).as_posix() for path in found)
    return list(filter(is_own, paths))


def foreign_files(root: Path) -> Iterator[str]:
    """What a folder with no manifest holds, apart from the remains of a build's first moments."""
    for entry in sorted(root.iterdir()):
        if entry.name in ("manifest", "staging") and entry.is_dir():
            inside = (path for path in entry.iterdir() if not STAGING.fullmatch(path.name))
            yield from (f"{entry.name}/{path.name}" for path in inside)
        elif not _OWN_FILE.fullmatch(entry.name) and entry.name not in ("lost+found", ".DS_Store"):
            yield entry.name
