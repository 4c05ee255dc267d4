"""Shows a build on standard error: a bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
import time
from typing import Any, Self

from tokenreel.builder.progress import Progress
from tokenreel.wording import amount, printable

_SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, show_progress: bool = True) -> None:
        self._show_progress = show_progress
        self._bar: Any = None
        self._latest: Progress | None = None
        self._printed: tuple[float, Progress | None] = (0, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        elif self._latest and self._latest != self._printed[1]:
            self._print(self._latest)

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)  # rich moves it above the bar

    def progress(self, progress: Progress) -> None:
        if not self._show_progress:
            return
        self._latest = progress
        if sys.stderr.isatty():
            self._draw(progress)
        elif progress.tokens and (
            not self._printed[1] or time.monotonic() > self._printed[0] + _SECONDS_BETWEEN_LINES
        ):
            self._print(progress)

    def _print(self, progress: Progress) -> None:
        if progress.tokens:
            share = progress.tokens / max(progress.expected_tokens, progress.tokens)
            self.note(f"{share:4.0%}  {_described(progress)}")
            self._printed = time.monotonic(), progress

    def _draw(self, progress: Progress) -> None:
        if not self._bar:
            import rich.console
            import rich.progress

            self._bar = rich.progress.Progress(
                rich.progress.BarColumn(bar_width=24),
                rich.progress.TaskProgressColumn(),
                rich.progress.TextColumn("{task.description}"),
                console=rich.console.Console(stderr=True),
                redirect_stdout=False,
            )
            self._bar.add_task("", total=None)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            completed=progress.tokens,
            total=progress.expected_tokens or None,
            description=_described(progress),
        )


def _described(progress: Progress) -> str:
    text = f"{amount(progress.tokens)} tokens, {amount(progress.tokens_per_second)} tokens/s"
    if progress.seconds_left is None:
        return text
    return f"{text}, {datetime.timedelta(seconds=round(progress.seconds_left))} left"
