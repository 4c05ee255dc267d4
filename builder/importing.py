"""`tokenreel import`: a dataset whose tokens stay in other tools' files."""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.builder.access import Access
from tokenreel.builder.encode.tokenizer_files import files_of
from tokenreel.builder.encode.vocabulary import describe, read_vocabulary, token_or_id
from tokenreel.builder.inputs.signatures import HEAD_BYTES, LFS_POINTER, identify
from tokenreel.errors import DataError, InputError, MismatchError, UsageError
from tokenreel.pool import usable_cores
from tokenreel.store.files import REPAIR, sha256_of
from tokenreel.store.foreign import olmo
from tokenreel.store.foreign.base import head
from tokenreel.store.foreign.formats import find_files, looks_held_out, read_file
from tokenreel.store.foreign.scan import Marks, Scanned, scan
from tokenreel.store.manifest import (
    FORMAT,
    Build,
    Dtype,
    End,
    Manifest,
    Masking,
    Shard,
    Source,
    Split,
    TokenizerInfo,
)
from tokenreel.store.records import read_head, record_numbers
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.writer import (
    Superseded,
    Writer,
    foreign_files,
    is_own,
    tokenizer_file,
    unit_stem,
)
from tokenreel.values import check_name, digest
from tokenreel.wording import file_name, listed

_REMARKS = {
    "known": "files were imported before",
    "resumed": "shards had been read by an import that was stopped",
    "copies": "files have the same tokens as one that is already there, and were left out",
    "empty_files": "files hold no tokens",
    "empty": "empty documents were left out",
    "cut": "files are cut inside a document, whose part there counts as a document of its own",
}


class Import(NamedTuple):
    paths: Sequence[str]
    out: Path
    format: str | None = None
    dtype: Dtype | None = None
    source: str = "default"
    split: Split | None = None
    tokenizer: str | None = None
    eos: str | None = None
    bos: str | None = None
    force: bool = False


class _Found(NamedTuple):
    path: Path
    kind: tuple[Dtype, bool]  # its dtype, and whether its documents' boundaries are known
    scanned: Scanned


def run_import(job: Import) -> list[str]:
    """Add the files to one split of one source, all or nothing. Gives remarks for the user."""
    check_name(job.source, "source")
    paths, split = find_files(job.paths), job.split or "train"
    last, old = _existing(job)
    _check_paths(job, paths, old)
    tokenizer, definition = _tokenizer(job, old)
    sources = dict(old.sources) if old else {}
    fresh = _unseen(paths, sources, job.source, split)
    with (
        contextlib.closing(Writer(job.out, last)) as writer,
        _threads() as files,
        _threads() as spans,
    ):
        source = sources.get(job.source, Source())
        before = source.splits.get(split, ())
        stems = (unit_stem(split, number) for number in itertools.count(len(before)))
        scratch = writer.staging.with_name(f"{last + 1:010}-{0:016}")  # the claim removes it
        marks = Marks(tokenizer.eos_id, tokenizer.bos_id)
        one = functools.partial(_read, job, marks, scratch, spans)
        found = list(files.map(one, fresh, stems))
        counts = sum((f.scanned.counts for f in found), Counter(known=len(paths) - len(fresh)))
        manifest = old and replace(old, sources=sources)
        found = _without_copies(found, sources, job.source, split, counts)
        if shards := [shard for f in found for shard in f.scanned.shards]:
            manifest = _manifest(old, tokenizer, found, counts)
            manifest = manifest.with_masks(_masks(old, job.source, found))
            placed = writer.place(scratch, job.source, shards)
            sources[job.source] = replace(source, splits=source.splits | {split: before + placed})
            recipe = {"import": [str(f.path) for f in found], "source": job.source, "split": split}
            build = Build(
                id=digest([[build.id for build in manifest.builds], list(map(_pinned, placed))]),
                inputs_sha256=digest([shard.files["tokens"] for shard in placed]),
                recipe=recipe,
                recipe_sha256=digest(recipe),
                sources=tuple(sorted(sources)),
            )
            manifest = replace(manifest, sources=sources, builds=(*manifest.builds, build))
            manifest = manifest.after([End(name) for name in sources])
        if not manifest:
            raise InputError(f"there are no tokens in {listed(map(str, paths))}. Check the path.")
        *earlier, latest = manifest.builds
        latest = latest.with_notes({"folder": file_name(os.path.realpath(job.out))})
        manifest = replace(manifest, builds=(*earlier, latest))
        if manifest != old or scratch.exists():
            try:
                writer.claim(manifest, definition)
            except Superseded:
                raise MismatchError(f"{job.out} changed meanwhile. Run this again.") from None
    return [f"{counts[key]:,} {text}" for key, text in _REMARKS.items() if counts[key]]


@contextlib.contextmanager
def _threads() -> Iterator[Executor]:
    """After an error or Ctrl-C, work that has not begun is dropped."""
    threads = ThreadPoolExecutor(usable_cores())
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def _pinned(shard: Shard) -> Shard:
    """Without its checksums, which take no part in any id."""
    return replace(shard, files={k: file for k, file in shard.files.items() if k != "checksums"})


def _existing(job: Import) -> tuple[int, Manifest | None]:
    """The last record's number, and the dataset to add to."""
    if job.out.exists() and not job.out.is_dir():
        raise UsageError(f"the output {job.out} is a file. Name a folder for the dataset.")
    numbers = record_numbers(job.out)
    if job.force:
        return max(numbers, default=-1), None
    if numbers and (found := read_head(job.out)).manifest.imported and not found.manifest.selection:
        try:
            Snapshot.open(job.out).check_sizes()
        except DataError as error:
            moved = "If its files have moved without it, import them all again with --force."
            raise DataError(str(error).replace(REPAIR, moved)) from None
        return found.number, found.manifest
    if numbers:
        maker = "select" if found.manifest.selection else "build"
        raise MismatchError(
            f"{job.out} was made by `tokenreel {maker}`. Import into another --out; a run can mix "
            "the two. --force deletes what is there."
        )
    others = (
        [name for name in foreign_files(job.out) if name != "shards"] if job.out.exists() else []
    )
    if others:
        raise MismatchError(
            f"{job.out} holds other things ({listed(others, most=3)}). Use an empty folder, or "
            "--force, which deletes only a dataset's own files."
        )
    return -1, None


def _check_paths(job: Import, paths: list[Path], old: Manifest | None) -> None:
    held_out = [str(path) for path in paths if looks_held_out(path)]
    has_training = old is not None and "train" in old.sources.get(job.source, Source()).splits
    known = {f.outside.path for f in old.files() if f.outside} if old else set()
    new = [path for path in held_out if os.path.realpath(path) not in known]
    if new and not job.split and (has_training or len(held_out) < len(paths)):
        raise UsageError(
            f"{listed(new, most=3)} may be held out. Import it apart, into the same --out, with "
            "--split validation; or to train on it, give --split train."
        )
    for path in paths:
        if is_own(os.path.relpath(path.resolve(), job.out.resolve())):
            raise UsageError(
                f"{path} is a shard of {job.out}, and would be deleted. Use another --out."
            )


def _without_copies(
    found: list[_Found], sources: dict[str, Source], name: str, split: Split, counts: Counter[str]
) -> list[_Found]:
    splits = sources.get(name, Source()).splits.items()
    held = {_content(shard): key for key, shards in splits for shard in shards}
    kept = []
    for file in found:
        places = {held.get(_content(shard)) for shard in file.scanned.shards}
        if not places or None in places:
            kept.append(file)
        elif places != {split}:
            raise MismatchError(
                f"{file.path} has the tokens of a file in another split. Leave it out."
            )
        else:
            counts["copies"] += 1
    return kept


def _content(shard: Shard) -> tuple[str, ...]:
    return tuple(shard.files[kind].sha256 for kind in ("tokens", "mask") if kind in shard.files)


def _masks(old: Manifest | None, source: str, found: list[_Found]) -> dict[str, Masking]:
    """A source has masks for all its files or for none, so that a missing one is noticed."""
    known = old.masked if old else {}
    shards = [(file.path, shard) for file in found for shard in file.scanned.shards]
    masked = any("mask" in shard.files for _, shard in shards)
    if old and source in old.sources:
        masked = source in known
    for path, shard in shards:
        if ("mask" in shard.files) != masked:
            raise MismatchError(
                f"{path} has {'no' if masked else 'a'} {olmo.LABELS_MASK} file beside it, unlike "
                f"other files of source {source!r}. Copy what is missing, or use another --source."
            )
    return known | {source: Masking()} if masked else known


def _tokenizer(job: Import, old: Manifest | None) -> tuple[TokenizerInfo, bytes | None]:
    eos, bos = token_or_id(job.eos), token_or_id(job.bos)
    if job.tokenizer:
        read = files_of(job.tokenizer, Path.cwd(), Access())
        vocabulary = read_vocabulary(job.tokenizer, job.eos, job.bos, read)
        if (
            old
            and vocabulary.in_0_1
            and tokenizer_file(vocabulary.in_0_1.definition) == old.tokenizer.file
        ):
            vocabulary = vocabulary._replace(definition=vocabulary.in_0_1.definition)
        info, definition = replace(describe(vocabulary), library=""), vocabulary.definition
    elif isinstance(eos, str) or isinstance(bos, str):
        raise UsageError("without a --tokenizer, give --eos and --bos as ids, such as 50256.")
    else:
        info, definition = TokenizerInfo("", None, "", 0, eos, bos, {}), None
    if not old:
        return info, definition
    for name in ("sha256", "eos_id", "bos_id"):
        if getattr(info, name) not in (None, "", getattr(old.tokenizer, name)):
            raise MismatchError(
                f"{job.out} was imported with another tokenizer, --eos or --bos. Leave them out "
                "to use the same, or use --force to start afresh."
            )
    return old.tokenizer, None


def _unseen(paths: list[Path], sources: dict[str, Source], name: str, split: Split) -> list[Path]:
    """The files that are new. The others must be unchanged; their times are updated in place."""
    fresh = {str(path.resolve()): path for path in paths}
    given = dict(fresh)

    def current(shard: Shard, where: tuple[str, Split]) -> Shard:
        file = shard.files["tokens"]
        if not file.outside or not (path := given.get(file.outside.path)):
            return shard
        fresh.pop(file.outside.path, None)
        stat, problem = path.stat(), ""
        if where != (name, split):
            problem = f"is already in the {where[1]} split of source {where[0]}"
        elif stat.st_size != file.outside.size or (
            stat.st_mtime_ns != file.outside.mtime_ns
            and sha256_of(path, file.outside.offset, file.size) != file.sha256
        ):
            problem = "has changed since it was imported"
        if problem:
            raise MismatchError(f"{path} {problem}. Use another --out, or --force to start afresh.")
        file = replace(file, outside=replace(file.outside, mtime_ns=stat.st_mtime_ns))
        return replace(shard, files=shard.files | {"tokens": file})

    for key, source in sources.items():
        splits = {
            s: tuple(current(shard, (key, s)) for shard in shards)
            for s, shards in source.splits.items()
        }
        sources[key] = replace(source, splits=splits)
    return list(fresh.values())


def _read(
    job: Import, marks: Marks, scratch: Path, spans: Executor, path: Path, stem: str
) -> _Found:
    with contextlib.suppress(OSError):
        if identify(head(path, HEAD_BYTES)) == LFS_POINTER:
            raise InputError(f"{path} is {LFS_POINTER}.")
    format, file = read_file(path, job.format, job.dtype)
    if format == "llm.c" and marks.eos is not None:
        raise UsageError(f"in {path}, the separator starts each document. Give it as --bos alone.")
    bounded = file.ends is not None or marks != (None, None)
    if file.mask is not None and not bounded:
        raise UsageError(
            f"{path} has a loss mask, and no .csv.gz to say where its conversations end. Copy that "
            "too, or name their separator with --eos or --bos."
        )
    return _Found(path, (file.dtype, bounded), scan(file, marks, scratch, stem, spans))


def _manifest(
    old: Manifest | None, tokenizer: TokenizerInfo, found: list[_Found], counts: Counter[str]
) -> Manifest:
    """What the dataset says of all its tokens, once the new files are known to fit that."""
    dtype, bounded = (old.dtype, old.boundaries) if old else found[0].kind
    for path, kind, scanned in found:
        if kind != (dtype, bounded):
            raise MismatchError(
                f"{path} differs from the dataset's other files in its dtype ({kind[0]} and "
                f"{dtype}), or in having an index. Import it apart, and mix the two datasets."
            )
        if tokenizer.file and scanned.largest_id >= tokenizer.vocab_size:
            raise InputError(
                f"{path} has the id {scanned.largest_id:,}, and the tokenizer {tokenizer.name} has "
                f"only {tokenizer.vocab_size:,}. Check --tokenizer and --dtype."
            )
    if counts["cut"] and not counts["separators"] and not old:
        raise UsageError("the separator given is nowhere in these files. Check its id.")
    vocab_size = max(tokenizer.vocab_size, *(f.scanned.largest_id + 1 for f in found))
    tokenizer, builds = replace(tokenizer, vocab_size=vocab_size), old.builds if old else ()
    return Manifest(FORMAT, "complete", "", dtype, tokenizer, builds, {}, True, bounded)
