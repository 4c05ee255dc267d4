"""Gives fields to documents that are already built. It reads their inputs, and no token."""

import functools
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenreel.builder.fields import FieldTypes, ShardFields, write_shard_fields
from tokenreel.builder.inputs.formats import place, read_records
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.inputs.records import Input, Items, Record
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.resume.receipts import KnownInputs, Reading, read_receipt, reads_as
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import MismatchError
from tokenreel.store.fields import counted, kinds_by_name, without_fields
from tokenreel.store.manifest import Manifest, Shard, Source
from tokenreel.store.origins import Run
from tokenreel.store.remote.places import Folder, checked_blocks, open_place
from tokenreel.store.writer import shard_folder, stem_of, unit_of

_Values = dict[tuple[str, int], Sequence[Any]]  # each record's fields, by its input and line


class _Unit(NamedTuple):
    readings: list[tuple[Input, Reading]]
    shards: list[Shard]


class _Task(NamedTuple):
    """Consecutive units, of which the first starts an input."""

    dataset: str  # its folder or URL
    name: str
    source: SourceRecipe
    seed: int
    units: list[_Unit]


def with_kept_fields(recipe: Recipe, old: Manifest | None) -> Recipe:
    """A source keeps the fields that it has, unless the recipe moves or drops them."""

    def kept(name: str, source: SourceRecipe) -> SourceRecipe:
        had = counted(old.sources.get(name, Source()).counts) if old else {}
        paths = {field.name.lower(): field for field in (*had, *source.named_fields)}
        return replace(source, fields=tuple(f"{n}={path}" for n, path in paths.values() if path))

    sources = {name: kept(name, source) for name, source in recipe.sources.items()}
    return replace(recipe, sources=sources)


def lacking_fields(manifest: Manifest, recipe: Recipe) -> list[str]:
    """The sources with documents whose fields are not the recipe's."""

    def lacks(source: Source, wanted: SourceRecipe) -> bool:
        documents = sum(shard.documents for shard in itertools.chain(*source.splits.values()))
        had = {field: sum(kinds.values()) for field, kinds in counted(source.counts).items()}
        return bool(documents) and had != dict.fromkeys(wanted.named_fields, documents)

    sources = manifest.sources
    return [
        name
        for name, wanted in recipe.sources.items()
        if lacks(sources.get(name, Source()), wanted)
    ]


def refilled(
    root: Path,
    dataset: str,
    manifest: Manifest,
    recipe: Recipe,
    listing: Listing,
    submit: Callable[..., Future[Any]],
    note: Callable[[str], None],
) -> Manifest:
    """The manifest with new files of fields, which are in `dataset`. `root` has the receipts."""
    names = lacking_fields(manifest, recipe)
    sources = dict(manifest.sources)
    types = FieldTypes(kinds_by_name(s for name, s in sources.items() if name not in names), note)
    tasks = [
        _Task(dataset, name, recipe.sources[name], recipe.seed, units)
        for name in names
        if recipe.sources[name].fields
        for units in _unit_runs(root, sources[name], listing.inputs[name])
    ]
    made: dict[str, ShardFields] = {}  # by the path of the shard's origins
    for task, future in [(task, submit(_refill, task)) for task in tasks]:
        inputs = {reading.input: input for unit in task.units for input, reading in unit.readings}
        for path, fields in future.result().items():
            for line, input, name, kind in sorted(fields.firsts):
                types.add(name, kind, place(inputs[input], line))
            made[path] = fields
    for name in names:
        sources[name] = _with_fields(sources[name], made)
    return replace(manifest, sources=sources)


def _unit_runs(root: Path, source: Source, feeds: dict[Any, list[Input]]) -> Iterator[list[_Unit]]:
    shards: dict[int, list[Shard]] = {}
    for shard in itertools.chain(*source.splits.values()):
        shards.setdefault(unit_of(shard.files["origins"]), []).append(shard)
    for feed, receipts in source.receipts.items():
        known = KnownInputs(feeds[feed])
        units: list[_Unit] = []
        for number, own in itertools.groupby(receipts, unit_of):
            readings = [one for receipt in own for one in read_receipt(root, receipt).readings]
            paired = [(input, one) for one in readings if (input := known.of(one))]
            units.append(_Unit(paired, shards.get(number, [])))
            ends_an_input = any(reading.last for _, reading in paired[-1:])
            if ends_an_input or number == unit_of(receipts[-1]):
                yield units
                units = []


def _refill(task: _Task) -> dict[str, ShardFields]:
    made = {}
    records: Items | None = None  # what is left of an input that a unit has begun
    for unit in task.units:
        values: _Values = {}
        for input, reading in unit.readings:
            records = records or Items(read_records(input, task.source))
            keep = functools.partial(_keep, values, reading.input)
            if not reads_as(records, reading, task.seed, keep):
                raise MismatchError(
                    f"the input {input.name} has changed since it was read, so its fields may be "
                    "those of other documents. Restore it, or rebuild with --force."
                )
            records = None if reading.last else records
        for shard in unit.shards:
            made[shard.files["origins"].path] = _write(task, shard, values)
    return made


def _keep(values: _Values, input: str, records: list[Record]) -> None:
    values.update(((input, number), fields) for number, _, _, fields in records)


def _write(task: _Task, shard: Shard, values: _Values) -> ShardFields:
    dataset = open_place(task.dataset)
    origins = shard.files["origins"]
    runs = msgspec.json.Decoder(Run).decode_lines(b"".join(checked_blocks(dataset, origins)))
    places = [(run.input, line + shard.line_offset) for run in runs for line in run.lines]
    rows = [values[one] for one in places]
    with tempfile.TemporaryDirectory(prefix="tokenreel-") as name:
        folder = Path(name)
        made = write_shard_fields(
            folder, stem_of(origins), task.source.named_fields, rows, *zip(*places, strict=True)
        )
        path = f"{shard_folder(task.name)}/{made.file.path}"
        dataset.write(path, lambda: checked_blocks(Folder(folder), made.file), made.file.size)
    return made._replace(file=replace(made.file, path=path))


def _with_fields(source: Source, made: dict[str, ShardFields]) -> Source:
    counts = Counter(without_fields(source.counts))

    def changed(shard: Shard) -> Shard:
        files = {kind: file for kind, file in shard.files.items() if kind != "fields"}
        if fields := made.get(files["origins"].path):
            files["fields"] = fields.file
            counts.update(fields.counts)
        return replace(shard, files=files)

    splits = {split: tuple(map(changed, shards)) for split, shards in source.splits.items()}
    return replace(source, splits=splits, counts=dict(counts))
