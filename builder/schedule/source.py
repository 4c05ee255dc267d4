"""One source's units: cut in order, run in any order, committed in order.

A source reads its feeds one after another, so that timing never affects a split's order.

    CUTTING ──no unit is left, or the budget is met──▶ DRAINING ──all are committed──▶ ENDED
       ▲                                                  │
       └───────────────── another feed ───────────────────┘

A unit runs, waits for those before it, and is committed. It runs again first if their tokens have
left it less of a budget than it used.
"""

import enum
import math
import os
import shutil
from collections import Counter, deque
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from tokenreel.builder.encode.task import Outcome, Task
from tokenreel.builder.encode.unit import encode_unit
from tokenreel.builder.resume.receipts import Remaining
from tokenreel.builder.schedule.commits import Committer
from tokenreel.builder.schedule.context import BuildContext
from tokenreel.builder.schedule.units import Cutter, Piece
from tokenreel.errors import TokenreelError
from tokenreel.store.manifest import Split
from tokenreel.store.writer import unit_of

_TOKENS_PER_BYTE = 0.25  # a guess, until the first unit is measured


class Stage(enum.Enum):
    CUTTING = enum.auto()  # the current feed may have more units
    DRAINING = enum.auto()  # it has no more, and some may still be running
    ENDED = enum.auto()


class Estimate(NamedTuple):
    """What is still to come."""

    tokens: float = 0
    size: float = 0  # on disk


class _Running(NamedTuple):
    task: Task
    future: Future[list[Outcome]]


class SourceBuild:
    """Takes one source through its stages."""

    def __init__(self, context: BuildContext, name: str, feeds: dict[Split, Remaining]) -> None:
        self._context = context
        self._name = name
        self._feeds = deque(feeds.items())
        self._budgets = context.manifest.builds[-1].budgets.get(name, {})
        self._committer = Committer(context, name)
        receipts = context.manifest.sources[name].receipts.values()
        self._next_number = max((unit_of(files[-1]) + 1 for files in receipts), default=0)
        self._running: deque[_Running] = deque()
        self._cutter: Cutter | None = None
        self._cut_error: TokenreelError | None = None
        self._stored_left = {
            split: float(sum(input.size for input in feed.inputs)) for split, feed in feeds.items()
        }
        self._weight = context.recipe.weights.get(name) or sum(self._stored_left.values()) or 1
        self._measured: Counter[str] = Counter()  # over the units committed by this run
        self.stage = Stage.DRAINING
        self._open_feed()

    @property
    def tokens(self) -> int:
        return self._committer.tokens.total()

    @property
    def futures(self) -> list[Future[list[Outcome]]]:
        return [unit.future for unit in self._running]

    @property
    def lead(self) -> float:
        """How far ahead of its share this source is. The one furthest behind goes next."""
        return (self.tokens + self._running_tokens()) / self._weight

    def wants_unit(self) -> bool:
        """Work is not started if the units already running look like enough for the budget."""
        needed = self._limits().get("train", math.inf)
        return self.stage is Stage.CUTTING and self._running_tokens() < needed

    def estimate(self) -> Estimate | None:
        """None until there is a measure."""
        measured = self._measured
        if not self._feeds:
            return Estimate()
        if not measured["tokens"]:
            return None
        density = measured["tokens"] / max(measured["stored"], 1)
        tokens = 0.0
        for split, _ in self._feeds:
            allowed = self._budgets.get(split, math.inf) - self._committer.tokens[split]
            tokens += max(min(self._stored_left[split] * density, allowed), 0)
        return Estimate(tokens, tokens * measured["written"] / measured["tokens"])

    def start_unit(self) -> None:
        assert self._cutter
        folder = self._context.writer.staging / f"unit-{os.urandom(8).hex()}"
        folder.mkdir()
        try:
            pieces = self._cutter.take(self._next_number, folder)
        except TokenreelError as error:  # the units before it still count
            pieces, self._cut_error = None, error
        if not pieces:
            self.stage = Stage.DRAINING
            return
        number = self._next_number - 1 if pieces[0].resumed else self._next_number
        self._next_number = number + 1
        self._running.append(self._submit(self._task(folder, number, pieces)))

    def collect(self) -> None:
        """Commit the finished units that are next in order, and move on after a feed's last."""
        while self._running and self._running[0].future.done():
            task, future = self._running.popleft()
            outcomes, limits = future.result(), self._limits()
            if task.limits != limits and _depends_on(outcomes, limits):
                self._running.appendleft(self._submit(task._replace(limits=limits)))
                return
            for index, outcome in enumerate(outcomes):
                self._committer.commit(task, index, outcome)
            shutil.rmtree(task.folder, ignore_errors=True)
            self._measure(task, outcomes)
            if self._limits().get("train") == 0:
                self.close()
                self._cut_error = None
                self.stage = Stage.DRAINING
        if self.stage is Stage.DRAINING and not self._running:
            self._end_feed()

    def close(self) -> None:
        for unit in self._running:
            unit.future.cancel()
        self._running.clear()
        if self._cutter:
            self._cutter.close()

    @property
    def _feed(self) -> Split:
        return self._feeds[0][0] if self._feeds else "train"

    def _open_feed(self) -> None:
        if not self._feeds:
            return
        _, feed = self._feeds[0]
        recipe = self._context.recipe
        feed_size = feed.size if recipe.cuts > 1 else 0
        source = recipe.sources[self._name]
        self._cutter = Cutter(feed.inputs, feed.resume, source, recipe, feed_size)
        self._committer.items = feed.resume.items
        self.stage = Stage.CUTTING

    def _end_feed(self) -> None:
        if self._cut_error:
            raise self._cut_error
        if self._feeds:
            self._feeds.popleft()
        self._open_feed()
        if not self._feeds:
            self._committer.end()
            self.stage = Stage.ENDED

    def _task(self, folder: Path, number: int, pieces: list[Piece]) -> Task:
        context = self._context
        recipe = context.recipe
        return Task(
            root=context.writer.root,
            bucket=context.bucket,
            folder=folder,
            name=self._name,
            number=number,
            pieces=pieces,
            source=recipe.sources[self._name],
            feed=self._feed,
            tokenizer=context.manifest.tokenizer,
            masking=context.manifest.masked.get(self._name),
            seed=recipe.seed,
            validation=recipe.held_out("validation").fraction,
            test=recipe.held_out("test").fraction,
            skip_broken=recipe.on_error == "skip",
            limits=self._limits(),
        )

    def _submit(self, task: Task) -> _Running:
        return _Running(task, self._context.pool.submit(encode_unit, task))

    def _limits(self) -> dict[Split, int]:
        """What is left of each budget. The training one does not stop a held-out feed."""
        return {
            split: max(budget - self._committer.tokens[split], 0)
            for split, budget in self._budgets.items()
            if self._feed in ("train", split)
        }

    def _running_tokens(self) -> float:
        measured = self._measured
        rate = measured["train"] / measured["size"] if measured["train"] else _TOKENS_PER_BYTE
        return rate * sum(piece.size for unit in self._running for piece in unit.task.pieces)

    def _measure(self, task: Task, outcomes: list[Outcome]) -> None:
        stored = sum(piece.stored for piece in task.pieces)
        self._stored_left[task.feed] -= stored
        self._measured.update(stored=round(stored), size=sum(piece.size for piece in task.pieces))
        for split, shard in (item for outcome in outcomes for item in outcome.shards.items()):
            written = sum(file.size for file in shard.files.values())
            self._measured.update({split: shard.tokens}, tokens=shard.tokens, written=written)


def _depends_on(outcomes: list[Outcome], limits: dict[Split, int]) -> bool:
    """Whether a unit that ran before its true, tighter limits were known must run again."""
    made: Counter[Split] = Counter()
    for outcome in outcomes:
        made.update({split: shard.tokens for split, shard in outcome.shards.items()})
    reached = any(tokens >= limits.get(split, math.inf) for split, tokens in made.items())
    return reached or outcomes[-1].failure is not None
