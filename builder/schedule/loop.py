"""Keeps the workers busy with every source's units, and watches the time and the disk."""

import shutil
import time
from concurrent.futures import FIRST_COMPLETED, wait

from tokenreel.builder.progress import Control, Progress
from tokenreel.builder.resume.receipts import Remaining
from tokenreel.builder.schedule.source import BuildContext, SourceBuild
from tokenreel.errors import BuildError
from tokenreel.store.manifest import Split
from tokenreel.wording import amount, size


class Schedule:
    def __init__(self, shop: BuildContext, work: dict[str, dict[Split, Remaining]]) -> None:
        self._shop = shop
        ended = shop.manifest.builds[-1].ends
        self._lanes = [
            SourceBuild(shop, name, work.get(name, {}))
            for name in shop.recipe.sources
            if name not in ended
        ]
        self._ended_tokens = sum(e.tokens for splits in ended.values() for e in splits.values())
        self._start = time.monotonic(), self._tokens()
        self._forecast_given = False
        self.progress = Progress(self._tokens())

    def run(self, control: Control) -> None:
        try:
            self._shop.observer.progress(self.progress)
            while lanes := [lane for lane in self._lanes if not lane.ended]:
                control.check()
                self._advance(lanes)
                self._report()
        finally:
            for lane in self._lanes:
                lane.close()

    def _advance(self, lanes: list[SourceBuild]) -> None:
        """Start one unit, or wait for one; then commit what can be."""
        workers = self._shop.pool.workers
        futures = [future for lane in lanes for future in lane.futures]
        unfinished = [future for future in futures if not future.done()]
        hungry = [lane for lane in lanes if lane.wants_unit()]
        # Finished units wait on disk for a slow one before them, so their number is bounded too.
        if hungry and len(unfinished) <= workers * 1.5 and len(futures) < 4 * workers:
            min(hungry, key=lambda lane: lane.lead).start_unit()
        elif not any(lane.futures[0].done() for lane in lanes if lane.futures):
            wait(unfinished, timeout=0.2, return_when=FIRST_COMPLETED)
        for lane in lanes:
            lane.collect()

    def _tokens(self) -> int:
        return self._ended_tokens + sum(lane.tokens for lane in self._lanes)

    def _report(self) -> None:
        tokens, (started, tokens_then) = self._tokens(), self._start
        rate = (tokens - tokens_then) / (time.monotonic() - started)
        estimates = [lane.estimate() for lane in self._lanes]
        tokens_left, bytes_left = (sum(e[i] for e in estimates if e) for i in (0, 1))
        if bytes_left and not self._shop.bucket:
            self._check_disk(tokens_left, bytes_left, whole=all(estimates))
        expected = round(tokens + tokens_left)
        self.progress = Progress(tokens, expected, rate, tokens_left / rate if rate else None)
        self._shop.observer.progress(self.progress)

    def _check_disk(self, tokens_left: float, bytes_left: float, whole: bool) -> None:
        root = self._shop.writer.root
        free = shutil.disk_usage(root).free
        forecast = f"about {amount(tokens_left)} more tokens will take {size(bytes_left)}"
        if bytes_left > free and bytes_left > free + self._staged():
            raise BuildError(
                f"the build cannot fit: {forecast}, and {root} has {size(free)} free. Make room, "
                "or set a smaller budget with --tokens. What is built so far is kept."
            )
        if whole and not self._forecast_given:
            self._forecast_given = True
            self._shop.observer.note(f"{forecast}, of {size(free)} free")

    def _staged(self) -> int:
        """What running units have written: it has left the free space but is still forecast."""
        try:
            return sum(file.stat().st_size for file in self._shop.writer.staging.glob("unit-*/*"))
        except FileNotFoundError:  # renamed under us; the next look will do
            return 2**62
