"""Waits until nobody else is writing a folder, and says what a build may go on from there."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tokenreel.builder.progress import Control, Observer
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume.compare import holds_tokens
from tokenreel.builder.resume.lease import Watcher
from tokenreel.errors import DataError, MismatchError
from tokenreel.store.manifest import Manifest
from tokenreel.store.records import read_head, record_numbers
from tokenreel.store.writer import foreign_files
from tokenreel.values import digest
from tokenreel.wording import listed


class Existing(NamedTuple):
    last: int  # the number of the folder's last record, or -1
    manifest: Manifest | None  # None if nothing there is to be kept


class Turns:
    """One builder's looks at a folder. `force` holds until the folder has been rebuilt."""

    def __init__(
        self, root: Path, recipe: Recipe, force: bool, observer: Observer, control: Control
    ) -> None:
        self.force = force
        self.overtaken = False  # another builder has written since this one started
        self._root = root
        self._recipe = recipe
        self._observer = observer
        self._control = control
        self._watcher = Watcher(root)
        self._note_once: Callable[[str], None] = functools.cache(observer.note)

    def wait(self) -> Existing:
        while True:
            self._wait_for_writer()
            if not (numbers := record_numbers(self._root)):
                self._check_empty()
                return Existing(-1, None)
            try:
                head = read_head(self._root)
            except (DataError, MismatchError):
                if not self.force or self._recipe.frozen:
                    raise
                return Existing(numbers[-1], None)
            if not self._watcher.live_writer(head.number):
                return Existing(head.number, head.manifest if self._keeps(head.manifest) else None)

    def _wait_for_writer(self) -> None:
        while beat := self._watcher.live_writer(max(record_numbers(self._root), default=-1)):
            self._note_once(
                f"process {beat.process} on {beat.host} is building {self._root}. This one shows "
                "its progress, and takes over if it stops."
            )
            self.overtaken = True
            self._observer.progress(beat.progress)
            self._control.check(pause=0.25)

    def _check_empty(self) -> None:
        others = list(foreign_files(self._root)) if self._root.exists() else []
        if others and not record_numbers(self._root):
            self._refuse_unless_forced(
                f"holds other things ({listed(others, most=3)})",
                "Use an empty folder, or --force to build beside them.",
            )

    def _keeps(self, manifest: Manifest) -> bool:
        same_recipe = manifest.builds[-1].recipe_sha256 == digest(self._recipe.canonical())
        if manifest.imported or manifest.selection:
            self._refuse_unless_forced(
                f"was made by `tokenreel {'select' if manifest.selection else 'import'}`",
                "Build into another --out; a run can mix the two. --force deletes what is there.",
            )
        if not same_recipe and not holds_tokens(manifest):
            return False
        if not same_recipe and self._recipe.frozen:
            self._refuse_unless_forced("was built from another recipe", "")
        if same_recipe and self.overtaken:
            self.force = False  # that was the rebuild
        return not self.force

    def _refuse_unless_forced(self, problem: str, fix: str) -> None:
        if self._recipe.frozen:
            raise MismatchError(
                f"{self._root} {problem}, and a frozen recipe builds only into an empty folder or "
                "its own. Use another --out."
            )
        if not self.force:
            raise MismatchError(f"{self._root} {problem}. {fix}")
