"""Keeps the workers busy with every source's units, and watches the time and the disk."""

import shutil
import time
from concurrent.futures import FIRST_COMPLETED, wait

from tokenreel.builder.progress import Control, Progress
from tokenreel.builder.resume.receipts import Remaining
from tokenreel.builder.schedule.context import BuildContext
from tokenreel.builder.schedule.source import SourceBuild, Stage
from tokenreel.errors import BuildError
from tokenreel.store.manifest import Split
from tokenreel.wording import amount, size


class Schedule:
    def __init__(self, context: BuildContext, work: dict[str, dict[Split, Remaining]]) -> None:
        self._context = context
        ended = context.manifest.builds[-1].ends
        self._sources = [
            SourceBuild(context, name, work.get(name, {}))
            for name in context.recipe.sources
            if name not in ended
        ]
        self._ended_tokens = sum(e.tokens for splits in ended.values() for e in splits.values())
        self._start = time.monotonic(), self._tokens()
        self._forecast_given = False
        self.progress = Progress(self._tokens())

    def run(self, control: Control) -> None:
        try:
            self._context.observer.progress(self.progress)
            while sources := [
                source for source in self._sources if source.stage is not Stage.ENDED
            ]:
                control.check()
                self._advance(sources)
                self._report()
        finally:
            for source in self._sources:
                source.close()

    def _advance(self, sources: list[SourceBuild]) -> None:
        """Start one unit, or wait for one; then commit what can be."""
        workers = self._context.pool.workers
        futures = [future for source in sources for future in source.futures]
        unfinished = [future for future in futures if not future.done()]
        hungry = [source for source in sources if source.wants_unit()]
        # Finished units wait on disk for a slow one before them, so their number is bounded too.
        if hungry and len(unfinished) <= workers * 1.5 and len(futures) < 4 * workers:
            min(hungry, key=lambda source: source.lead).start_unit()
        elif not any(source.futures[0].done() for source in sources if source.futures):
            wait(unfinished, timeout=0.2, return_when=FIRST_COMPLETED)
        for source in sources:
            source.collect()

    def _tokens(self) -> int:
        return self._ended_tokens + sum(source.tokens for source in self._sources)

    def _report(self) -> None:
        tokens, (started, tokens_then) = self._tokens(), self._start
        rate = (tokens - tokens_then) / (time.monotonic() - started)
        estimates = [source.estimate() for source in self._sources]
        tokens_left = sum(estimate.tokens for estimate in estimates if estimate)
        bytes_left = sum(estimate.size for estimate in estimates if estimate)
        if bytes_left and not self._context.bucket:
            self._check_disk(tokens_left, bytes_left, whole=all(estimates))
        expected = round(tokens + tokens_left)
        self.progress = Progress(tokens, expected, rate, tokens_left / rate if rate else None)
        self._context.observer.progress(self.progress)

    def _check_disk(self, tokens_left: float, bytes_left: float, whole: bool) -> None:
        root = self._context.writer.root
        free = shutil.disk_usage(root).free
        forecast = f"about {amount(tokens_left)} more tokens will take {size(bytes_left)}"
        if bytes_left > free and bytes_left > free + self._staged():
            raise BuildError(
                f"the build cannot fit: {forecast}, and {root} has {size(free)} free. Make room, "
                "or set a smaller budget with --tokens. What is built so far is kept."
            )
        if whole and not self._forecast_given:
            self._forecast_given = True
            self._context.observer.note(f"{forecast}, of {size(free)} free")

    def _staged(self) -> int:
        """What running units have written: it has left the free space but is still forecast."""
        try:
            return sum(
                file.stat().st_size for file in self._context.writer.staging.glob("unit-*/**/*")
            )
        except FileNotFoundError:  # renamed under us; the next look will do
            return 2**62
