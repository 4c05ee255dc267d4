"""`tokenreel.build`: the builder from Python."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, overload

from tokenreel.builder.display import Display
from tokenreel.builder.progress import Control, Progress
from tokenreel.builder.recipe import StrPath, load_recipe
from tokenreel.builder.report import Report
from tokenreel.builder.run import Job, Resources, run_build
from tokenreel.errors import UnavailableError


class BackgroundBuild:
    """A build in another thread. It stops if the process exits; the same call carries on."""

    progress: Progress

    def __init__(self, job: Job) -> None:
        self.progress = Progress()
        self._control = Control()
        self._result: Future[Report] = Future()
        self._opened = threading.Event()
        threading.Thread(target=self._run, args=(job,), daemon=True).start()
        self._opened.wait()
        if self._result.done():
            self._result.result()

    def done(self) -> bool:
        return self._result.done()

    def wait(self, timeout: float | None = None) -> Report:
        """The report, once the build is complete. If it failed, its error is raised."""
        try:
            return self._result.result(timeout)
        except TimeoutError:
            raise UnavailableError(f"the build is still running after {timeout} s.") from None

    def cancel(self) -> None:
        """Stop the build, keeping what it has committed."""
        self._control.cancel()
        self._result.exception()

    def _run(self, job: Job) -> None:
        background = self

        class Observer(Display):
            def progress(self, progress: Progress) -> None:
                background.progress = progress
                background._opened.set()

        try:
            self._result.set_result(run_build(job, Observer(), self._control))
        except BaseException as error:
            self._result.set_exception(error)
        finally:
            self._opened.set()


@overload
def build(
    inputs: StrPath | Sequence[StrPath] = (),
    *,
    out: StrPath,
    background: Literal[False] = False,
    **options: Any,
) -> Report: ...
@overload
def build(
    inputs: StrPath | Sequence[StrPath] = (),
    *,
    out: StrPath,
    background: Literal[True],
    **options: Any,
) -> BackgroundBuild: ...
def build(
    inputs: StrPath | Sequence[StrPath] = (),
    *,
    out: StrPath,
    recipe: StrPath | Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    store: StrPath | None = None,
    force: bool = False,
    progress: bool = True,
    background: bool = False,
    **options: Any,
) -> Report | BackgroundBuild:
    """Build the dataset `out`, from `inputs` or from a `recipe` (a file or a mapping).

    `options` are a recipe's keys, such as `tokenizer`, `text_key`, `validation` and `tokens`. With
    `background=True`, this returns as soon as `Loader(out, follow=True)` can open the dataset.
    """
    resources = Resources(workers, scheduler, None if store is None else os.fspath(store))
    job = Job(*load_recipe(inputs, recipe, options), output_at(out), resources, force)
    if background:
        return BackgroundBuild(job)
    with Display(progress) as display:
        return run_build(job, display, Control())


def output_at(out: StrPath) -> Path | str:
    """A bucket's URL, or an absolute path."""
    place = os.fspath(out)
    return place.rstrip("/") if "://" in place else Path(os.path.abspath(os.path.expanduser(out)))
