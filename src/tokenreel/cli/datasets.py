"""ls, info, verify and upgrade."""

import contextlib
import json
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from click import argument, option
from msgspec.structs import astuple

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.cli.output import Cell, table
from tokenreel.errors import TokenreelError, UnavailableError, require
from tokenreel.extras import needs
from tokenreel.values import plain
from tokenreel.wording import listed, printable

if TYPE_CHECKING:
    from tokenreel.store.snapshot import Info, Snapshot

_TIMEOUT = 10


class _Datasets(NamedTuple):
    names: Callable[[], list[str]]
    describe: Callable[[str], "Info"]


@contextlib.contextmanager
def _served(server: str, security: options.FindSecurity) -> Iterator[_Datasets]:
    from tokenreel.trainer.backends.client import Client
    from tokenreel.wire.messages import read_info
    from tokenreel.wire.replicas import Replicas

    with contextlib.closing(Replicas(server, Client, security())) as replicas:

        def ask(rpc: str, **fields: Any) -> Any:
            return replicas.ask(lambda client, left: client.call(rpc, left, **fields), _TIMEOUT)

        yield _Datasets(
            lambda: list(ask("ListDatasets").datasets),
            lambda name: read_info(ask("DescribeDataset", dataset=name).info),
        )


def _under(root: str) -> _Datasets:
    from tokenreel.store.beats import current_info
    from tokenreel.store.catalog import Catalog
    from tokenreel.store.listing import datasets_under

    places = datasets_under(root)
    return _Datasets(lambda: list(places), lambda name: current_info(Catalog().open(places[name])))


@command("data")
@argument("root", metavar="[ROOT]", required=False)
@option("--server", metavar="HOST:PORT,...", help="List a data server's, in place of ROOT.")
@options.as_json
@options.secured
def ls(root: str | None, server: str | None, as_json: bool, security: options.FindSecurity) -> None:
    """List the datasets in a folder, or under a bucket's URL."""
    require(bool(root) != bool(server), "give a folder or a URL, or else --server.")
    found: dict[str, Info | str] = {}
    with _served(server, security) if server else contextlib.nullcontext(_under(str(root))) as one:
        for name in one.names():
            try:
                found[name] = one.describe(name)
            except UnavailableError:
                raise
            except TokenreelError as error:
                found[name] = str(error)
    errors = {name: info for name, info in found.items() if isinstance(info, str)}
    if as_json:
        unreadable = {name: {"status": "unreadable", "error": errors[name]} for name in errors}
        print(json.dumps(plain(found) | unreadable, indent=2))
    elif not found:
        print(f"There is no dataset at {root or server}.")
    else:
        header = "dataset", "status", "documents", "tokens", "unfinished", "sources", "tokenizer"
        print(printable(table(header, [(name, *_summary(info)) for name, info in found.items()])))
        for name, text in errors.items():
            print(printable(f"\n{name}: {text}"))


def _summary(info: "Info | str") -> tuple[Cell, ...]:
    """Its documents and tokens are those that a new run reads."""
    if isinstance(info, str):
        return "unreadable", None, None, None, "", ""
    whole = [size for splits in info.sources.values() for size in splits.values()]
    unfinished = [size for splits in info.unfinished.values() for size in splits.values()]
    documents = sum(s.documents for s in whole) - sum(s.documents for s in unfinished)
    waiting = sum(size.tokens for size in unfinished)
    return (
        info.status,
        documents if info.boundaries else None,
        info.tokens - waiting,
        waiting or None,
        listed(info.sources, most=3),
        info.tokenizer,
    )


@command("data/corpus")
@argument("folder", metavar="DATASET")
@options.server
@options.as_json
@options.secured
def info(folder: str, server: str | None, as_json: bool, security: options.FindSecurity) -> None:
    """Show what a dataset holds."""
    if server:
        with _served(server, security) as served:
            held = served.describe(folder)
        print(json.dumps(plain(held), indent=2) if as_json else _described(held, {}))
        return
    from tokenreel.store.beats import current_info
    from tokenreel.store.catalog import Catalog

    snapshot = Catalog().open(folder)
    if as_json:
        manifest = snapshot.header
        counts = {name: source.counts for name, source in manifest.sources.items()}
        more = {"counts": counts, "builds": manifest.builds, "masks": manifest.masked}
        print(json.dumps(plain(current_info(snapshot)) | plain(more), indent=2))
    else:
        show_dataset(snapshot)


def show_dataset(snapshot: "Snapshot") -> None:
    from tokenreel.store.beats import current_info

    header = snapshot.header
    types = snapshot.field_types
    name = header.tokenizer.name or "unknown"
    facts = {
        "tokenizer": f"{name} ({header.tokenizer.library or 'imported'})",
        "fields": ", ".join(f"{field} ({kind})" for field, kind in types.items()),
        "view of": header.parent.path if header.parent else "",
        "selected": json.dumps(header.selection) if header.selection else "",
    }
    held = current_info(snapshot)
    if held.unfinished and header.finished_build:
        facts["fingerprint"] = (
            f"{snapshot.finished_fingerprint} of what new runs read\n"
            f"{held.fingerprint} with the unfinished part"
        )
    print(_described(held, facts))
    if snapshot.unchecked:
        print(f"\n{snapshot.advice}")


def _described(held: "Info", more: dict[str, str]) -> str:
    facts = {
        "status": f"{held.status}: {held.error}" if held.error else held.status,
        "fingerprint": held.fingerprint + (" with the unfinished part" if held.unfinished else ""),
        "tokenizer": held.tokenizer or "unknown",
        "vocabulary": f"{held.vocab_size:,} ids as {held.dtype}",
        "EOS, BOS": f"{held.eos_id}, {held.bos_id}",
        "loss masks": ", ".join(held.masked),
    } | more
    lines = [
        f"{label:13}{textwrap.indent(fact, ' ' * 13).lstrip()}"
        for label, fact in facts.items()
        if fact
    ]
    parts = ["\n".join(lines), *_sizes(held)]
    if not held.boundaries:
        parts.append(
            "The boundaries of its documents are unknown, so only the packed layout works."
        )
    return printable("\n\n".join(parts))


def _sizes(held: "Info") -> list[str]:
    """A table of what runs read, and one of what is unfinished."""
    from tokenreel.store.snapshot import SplitInfo

    finished: list[tuple[Cell, ...]] = []
    unfinished: list[tuple[Cell, ...]] = []
    for name, splits in held.sources.items():
        for split, whole in splits.items():
            new = held.unfinished.get(name, {}).get(split, SplitInfo())
            old = SplitInfo(*(a - b for a, b in zip(astuple(whole), astuple(new), strict=True)))
            for rows, size in ((finished, old), (unfinished, new)):
                if size.shards:
                    documents = size.documents if held.boundaries else None
                    weight = held.weights.get(name)
                    rows.append((name, split, documents, size.tokens, size.shards, weight))
    header = "source", "split", "documents", "tokens", "shards", "weight"
    if not unfinished:
        return [table(header, finished)]
    waiting = (
        f"Unfinished, and read only with follow or allow_unfinished:\n{table(header, unfinished)}"
    )
    if not finished:
        return [waiting]
    advice = "`tokenreel rollback` abandons the unfinished part."
    return [f"What new runs read:\n{table(header, finished)}", waiting, advice]


@command("data/mix --recipe recipe.yaml")
@options.folder
@option("--recipe", type=options.PATH, help="Also check that it came from this recipe.")
def verify(folder: Path, recipe: Path | None) -> None:
    """Check every file's sha256 and every shard's index."""
    from tokenreel.store import verify as store
    from tokenreel.store.records import read_head

    snapshot = store.verify(folder)
    if recipe:
        with needs("build"):
            from tokenreel.builder.recipe import load_recipe
            from tokenreel.builder.resume.attest import attest

        attest(snapshot, *load_recipe((), recipe, {}))
    files = sum(1 for _ in read_head(folder).manifest.files())
    status = snapshot.header.status
    origin = f", and it came from {recipe}" if recipe else ""
    caveat = "" if status == "complete" else f" It is unfinished ({status})."
    print(f"{folder} is intact: {files:,} files match their hashes{origin}.{caveat}")
    if snapshot.unchecked:
        print(snapshot.advice)


@command("data/corpus")
@options.folder
@options.workers
def upgrade(folder: Path, workers: int | None) -> None:
    """Add checksums to a dataset from release 0.1. Running jobs go on. Run it again to resume."""
    from tokenreel.pool import usable_cores
    from tokenreel.store import upgrade as store

    shards = store.upgrade(folder, workers or usable_cores())
    print(f"{folder} is up to date: {shards:,} shards were given checksums.")
