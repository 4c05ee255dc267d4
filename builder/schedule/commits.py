"""Publishes one source's finished units: their shards, receipts and counts."""

from collections import Counter

import msgspec
from msgspec.structs import replace

from tokenreel.builder.encode.task import MOST_LISTED, Fault, Outcome, Task
from tokenreel.builder.inputs.formats import place
from tokenreel.builder.report import SKIPS
from tokenreel.builder.resume.receipts import Reading, Receipt
from tokenreel.builder.schedule.context import BuildContext
from tokenreel.builder.schedule.units import Lines
from tokenreel.errors import InputError
from tokenreel.store.files import write_file
from tokenreel.store.manifest import Commit
from tokenreel.store.writer import unit_stem
from tokenreel.wording import file_name


class Committer:
    """Takes a source's outcomes in order."""

    def __init__(self, context: BuildContext, name: str) -> None:
        source = context.manifest.sources[name]
        self.tokens = Counter(
            {split: sum(s.tokens for s in shards) for split, shards in source.splits.items()}
        )
        self.items = 0  # committed lines or records of the current input
        self._context = context
        self._name = name
        self._counts = Counter(source.counts)
        self._first_skipped = ""
        self._doubts: set[str] = set()

    def commit(self, task: Task, index: int, outcome: Outcome) -> None:
        """A failed outcome raises its error."""
        context = self._context
        line_offset = self.items if isinstance(task.pieces[0].part, Lines) else 0

        def described(fault: Fault) -> str:
            where = place(task.pieces[fault.piece].input, fault.number + line_offset)
            return f"{where}: {fault.broken.reason}."

        if isinstance(failure := outcome.failure, Fault):
            option = "set `on_error: skip`" if context.recipe.frozen else "use --on-error skip"
            hint = "" if failure.broken.fatal else f" To go on without it, {option}."
            raise InputError(described(failure) + hint)
        if failure:
            raise failure

        inputs = {piece.input.name: piece.input for piece in task.pieces}
        for line, name, field, kind in outcome.first_values:
            context.field_types.add(field, kind, place(inputs[name], line + line_offset))
        room = max(MOST_LISTED - self._counts["broken"], 0)
        skipped = list(map(described, outcome.skipped[:room]))
        receipt = msgspec.json.encode(Receipt(self._readings(task, outcome), skipped))
        folder = task.folder_of(index)
        folder.mkdir(exist_ok=True)  # a worker that uploads has its own
        commit = Commit(
            source=self._name,
            feed=task.feed,
            receipt=write_file(folder, unit_stem(task.feed, task.number), "receipt", receipt),
            shards={
                split: replace(shard, line_offset=line_offset)
                for split, shard in outcome.shards.items()
            },
            counts=outcome.counts,
        )
        context.writer.commit(folder, commit, uploaded=bool(task.bucket))
        self.tokens.update({split: shard.tokens for split, shard in outcome.shards.items()})
        self._tell_of(skipped, outcome.counts.get("broken", 0))
        self._counts.update(outcome.counts)
        for doubt in outcome.doubts:
            if doubt.broken.reason not in self._doubts:
                self._doubts.add(doubt.broken.reason)
                context.warn(described(doubt))

    def end(self) -> None:
        counts = self._counts
        if not self.tokens.total():
            fates = (f"{counts[key]:,} {text}" for key, text in SKIPS.items() if counts[key])
            raise InputError(
                f"source {self._name!r} has no documents: {counts['records']:,} records "
                f"were read ({', '.join(fates) or 'it is empty'}).{self._first_skipped}"
            )
        self._context.writer.end(self._name)

    def _readings(self, task: Task, outcome: Outcome) -> list[Reading]:
        readings = []
        for index, (items, sha256) in enumerate(outcome.readings):
            piece = task.pieces[index]
            input = piece.input
            last = piece.last and (outcome.complete or index + 1 < len(outcome.readings))
            offset = piece.part.start if isinstance(piece.part, Lines) else 0
            path = file_name(input.path)
            readings.append(
                Reading(input.name, path, input.size, input.stamp, items, offset, last, sha256)
            )
            self.items = 0 if last else self.items + items
        return readings

    def _tell_of(self, listed: list[str], skipped: int) -> None:
        note = self._context.observer.note
        for message in listed:
            self._first_skipped = self._first_skipped or f" The first was {message}"
            note(f"skipped {message}")
        if self._counts["broken"] <= MOST_LISTED < self._counts["broken"] + skipped:
            note(f"source {self._name!r} has more broken records, which are only counted")
