"""One source's units: cut in order, run in any order, committed in order."""

import math
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from tokenreel.builder.encode.unit import Fault, Outcome, Task, encode_unit
from tokenreel.builder.fields import FieldTypes
from tokenreel.builder.inputs.formats import place
from tokenreel.builder.progress import Observer
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.report import SKIPS
from tokenreel.builder.resume.receipts import Reading, Receipt, Remaining
from tokenreel.builder.schedule.units import Cutter, Lines
from tokenreel.errors import InputError, TokenreelError
from tokenreel.store.files import write_file
from tokenreel.store.manifest import Commit, Manifest, Split
from tokenreel.store.writer import Writer, unit_stem
from tokenreel.wording import file_name

_TOKENS_PER_BYTE = 0.25  # a guess, until the first unit is measured


class Workers(Protocol):
    @property
    def workers(self) -> int: ...

    def submit(self, function: Callable[[Task], Outcome], task: Task, /) -> Future[Outcome]: ...


class BuildContext(NamedTuple):
    """What all lanes of a build share."""

    recipe: Recipe
    manifest: Manifest
    writer: Writer
    pool: Workers
    observer: Observer
    bucket: str | None  # where workers put shards, if not in the writer's folder
    field_types: FieldTypes


class SourceBuild:
    """Reads the source's feeds one after another, so that timing never affects a split's order."""

    def __init__(self, shop: BuildContext, name: str, feeds: dict[Split, Remaining]) -> None:
        self._shop, self.name, self._feeds = shop, name, deque(feeds.items())
        source = shop.manifest.sources[name]
        self._budgets = shop.manifest.builds[-1].budgets.get(name, {})
        self._tokens = Counter(
            {
                split: sum(shard.tokens for shard in shards)
                for split, shards in source.splits.items()
            }
        )
        self._number = sum(map(len, source.receipts.values()))  # of the next unit to commit
        self._running: deque[tuple[Task, Future[Outcome]]] = deque()
        self._cutter: Cutter | None = None
        self._cut_error: TokenreelError | None = None
        self._items = 0  # committed lines or records of the current input
        self._first_skipped = ""
        self._stored_left = {
            split: float(sum(input.size for input in feed.inputs)) for split, feed in feeds.items()
        }
        self._weight = shop.recipe.weights.get(name) or sum(self._stored_left.values()) or 1
        self._measured: Counter[str] = Counter()  # over the units committed by this run
        self.ended = False
        self._open_feed()

    @property
    def tokens(self) -> int:
        return self._tokens.total()

    @property
    def futures(self) -> list[Future[Outcome]]:
        return [future for _, future in self._running]

    @property
    def lead(self) -> float:
        """How far ahead of its share this source is. The one furthest behind goes next."""
        return (self.tokens + self._running_tokens()) / self._weight

    def wants_unit(self) -> bool:
        """Work is not started if the units already running look like enough for the budget."""
        needed = self._limits().get("train", math.inf) if self._feed == "train" else math.inf
        return self._cutter is not None and self._running_tokens() < needed

    def estimate(self) -> tuple[float, float] | None:
        """The tokens and the bytes on disk still to come, once there is a measure of them."""
        measured = self._measured
        if self.ended or not self._feeds:
            return 0, 0
        if not measured["tokens"]:
            return None
        tokens = 0.0
        for split, _ in self._feeds:
            held = (
                max(self._stored_left[split], 0) * measured["tokens"] / max(measured["stored"], 1)
            )
            tokens += min(held, max(self._budgets.get(split, math.inf) - self._tokens[split], 0))
        return tokens, tokens * measured["written"] / measured["tokens"]

    def start_unit(self) -> None:
        assert self._cutter
        shop, number = self._shop, self._number + len(self._running)
        folder = shop.writer.staging / f"unit-{os.urandom(8).hex()}"
        folder.mkdir()
        try:
            pieces = self._cutter.take(number, folder)
        except TokenreelError as error:  # the units before it still count
            pieces, self._cut_error = None, error
        if not pieces:
            self._cutter = None
            return
        task = Task(
            root=shop.writer.root,
            bucket=shop.bucket,
            folder=folder,
            name=self.name,
            number=number,
            pieces=pieces,
            source=shop.recipe.sources[self.name],
            feed=self._feed,
            tokenizer=shop.manifest.tokenizer,
            masking=shop.manifest.masked.get(self.name),
            seed=shop.recipe.seed,
            validation=shop.recipe.held_out("validation").fraction,
            test=shop.recipe.held_out("test").fraction,
            skip_broken=shop.recipe.on_error == "skip",
            limits=self._limits(),
        )
        self._running.append((task, shop.pool.submit(encode_unit, task)))

    def collect(self) -> None:
        """Commit the finished units that are next in order, and end the source after its last."""
        while self._running and self._running[0][1].done():
            task, future = self._running.popleft()
            outcome, limits = future.result(), self._limits()
            if task.limits != limits and _depends_on(outcome, limits):
                task = task._replace(limits=limits)
                self._running.appendleft((task, self._shop.pool.submit(encode_unit, task)))
                return
            self._commit(task, outcome)
            if self._feed == "train" and self._limits().get("train") == 0:
                self.close()
                self._cut_error = None
        if self._running or self._cutter or self.ended:
            return
        if self._cut_error:
            raise self._cut_error
        if self._feeds:
            self._feeds.popleft()
        self._open_feed()
        if not self._feeds:
            self._end()

    def close(self) -> None:
        for _, future in self._running:
            future.cancel()
        self._running.clear()
        if self._cutter:
            self._cutter.close()
        self._cutter = None

    @property
    def _feed(self) -> Split:
        return self._feeds[0][0] if self._feeds else "train"

    def _open_feed(self) -> None:
        if self._feeds:
            inputs, resume, _ = self._feeds[0][1]
            recipe = self._shop.recipe
            self._cutter = Cutter(inputs, resume, recipe.sources[self.name], recipe)
            self._items = resume.items

    def _limits(self) -> dict[Split, int]:
        """What is left of each budget. The training one does not stop a held-out feed."""
        return {
            split: max(budget - self._tokens[split], 0)
            for split, budget in self._budgets.items()
            if self._feed in ("train", split)
        }

    def _running_tokens(self) -> float:
        measured = self._measured
        rate = measured["train"] / measured["size"] if measured["train"] else _TOKENS_PER_BYTE
        return rate * sum(piece.size for task, _ in self._running for piece in task.pieces)

    def _commit(self, task: Task, outcome: Outcome) -> None:
        line_offset = self._items if isinstance(task.pieces[0].part, Lines) else 0

        def described(fault: Fault) -> str:
            where = place(task.pieces[fault.piece].input, fault.number + line_offset)
            return f"{where}: {fault.broken.reason}."

        if isinstance(failure := outcome.failure, Fault):
            option = "set `on_error: skip`" if self._shop.recipe.frozen else "use --on-error skip"
            hint = "" if failure.broken.fatal else f" To go on without it, {option}."
            raise InputError(described(failure) + hint)
        if failure:
            raise failure

        inputs = {piece.input.name: piece.input for piece in task.pieces}
        for line, name, field, kind in outcome.first_values:
            self._shop.field_types.add(field, kind, place(inputs[name], line + line_offset))
        readings = []
        for index, (items, sha256) in enumerate(outcome.readings):
            input, part, _, _, last = task.pieces[index]
            last = last and (outcome.complete or index + 1 < len(outcome.readings))
            offset = part.start if isinstance(part, Lines) else 0
            path = file_name(input.path)
            readings.append(
                Reading(input.name, path, input.size, input.stamp, items, offset, last, sha256)
            )
            self._items = 0 if last else self._items + items
        skipped = [described(fault) for fault in outcome.skipped]
        receipt = msgspec.json.encode(Receipt(readings, skipped))
        self._shop.writer.commit(
            task.folder,
            Commit(
                source=self.name,
                feed=task.feed,
                receipt=write_file(
                    task.folder, unit_stem(task.feed, task.number), "receipt", receipt
                ),
                shards={
                    split: replace(shard, line_offset=line_offset)
                    for split, shard in outcome.shards.items()
                },
                counts=outcome.counts,
            ),
            uploaded=bool(task.bucket),
        )
        shutil.rmtree(task.folder, ignore_errors=True)
        self._number += 1
        self._measure(task, outcome)
        for message in skipped:
            self._first_skipped = self._first_skipped or f" The first was {message}"
            self._shop.observer.note(f"skipped {message}")

    def _measure(self, task: Task, outcome: Outcome) -> None:
        stored = sum(piece.stored for piece in task.pieces)
        self._stored_left[task.feed] -= stored
        self._measured.update(stored=round(stored), size=sum(piece.size for piece in task.pieces))
        self._measured.update({key: outcome.counts.get(key, 0) for key in ("records", *SKIPS)})
        for split, shard in outcome.shards.items():
            self._tokens[split] += shard.tokens
            written = sum(file.size for file in shard.files.values())
            self._measured.update({split: shard.tokens}, tokens=shard.tokens, written=written)

    def _end(self) -> None:
        if not self.tokens:
            fates = (
                f"{self._measured[key]:,} {text}"
                for key, text in SKIPS.items()
                if self._measured[key]
            )
            raise InputError(
                f"source {self.name!r} has no documents: {self._measured['records']:,} records "
                f"were read ({', '.join(fates) or 'it is empty'}).{self._first_skipped}"
            )
        self._shop.writer.end(self.name)
        self.ended = True


def _depends_on(outcome: Outcome, limits: dict[Split, int]) -> bool:
    """Whether a unit that ran before its true, tighter limits were known must run again."""
    return outcome.failure is not None or any(
        shard.tokens >= limits.get(split, math.inf) for split, shard in outcome.shards.items()
    )
