"""build, info, verify and upgrade."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import Choice, argument, command, option

from tokenreel.cli import options
from tokenreel.cli.output import table
from tokenreel.errors import UsageError
from tokenreel.extras import needs

if TYPE_CHECKING:
    from tokenreel.store.snapshot import Snapshot


@command()
@argument("inputs", nargs=-1)
@option("--out", required=True, metavar="DIR|URL", help="The dataset; with --builder, its name.")
@option("--recipe", type=options.PATH, help="A YAML or JSON recipe, in place of inputs.")
@option("--tokenizer", help="A Hub name, a folder, a tokenizer.json, or `bytes`.")
@option("--eos", metavar="auto|none|TOKEN", help="Ends each document.  [default: auto]")
@option("--bos", metavar="auto|none|TOKEN", help="Starts each document.  [default: none]")
@option("--text-key", help="The text's field or column; a.b if nested.  [default: text]")
@option("--id-key", help="The record's own id, which `explain` shows.  [default: id]")
@option("--chat", metavar="KEY", help="Read conversations from this key, such as messages.")
@option("--chat-template", metavar="FILE", help="In place of the tokenizer's own.")
@option("--train-on", type=Choice(["assistant", "last", "all"]), help="[default: assistant]")
@option("--max-tokens", type=int, help="The limit on a conversation, a prompt's pair or given ids.")
@option("--too-long", type=Choice(["drop", "truncate", "fail"]), help="[default: drop]")
@option("--prompt-key", metavar="KEY", help="Read prompts, which are not trained on.")
@option("--completion-key", metavar="KEY", help="What follows each prompt, and is trained on.")
@option(
    "--tokens-key", metavar="KEY", help="Read ids, such as input_ids, and take them as they are."
)
@option("--labels-key", metavar="KEY", help="Their labels, where -100 is not trained on.")
@option("--mask-key", metavar="KEY", help="Or their loss mask, of 0 and 1.")
@option(
    "--parse-special-tokens",
    is_flag=True,
    default=None,
    help="Turn special tokens' names into their ids, in text that was rendered elsewhere.",
)
@option("--fields", metavar="A,B.C,NAME=D", help="Keep these values too, for `query` and `select`.")
@option("--format", help="json, parquet, arrow, csv or text, if file names do not tell.")
@option("--document", help="In text files: file, line or paragraph.  [default: file]")
@option("--encoding", help="The inputs' encoding, if it is not UTF-8.")
@option("--validation", type=float, help="The fraction to hold out for validation.")
@option("--test", type=float, help="The fraction to hold out for testing.")
@option("--tokens", help="Stop at this many training tokens, such as 1B.")
@option("--on-error", metavar="fail|skip", help="What to do at a broken record.  [default: fail]")
@options.workers
@options.scheduler
@option("--store", metavar="URL|DIR", help="Restore the build from here first, and save it here.")
@option("--force", is_flag=True, help="Rebuild, deleting the dataset's own files.")
@option("--builder", metavar="HOST:PORT", help="Have a builder service do the work.")
@options.secured
def build(
    inputs: tuple[str, ...],
    out: str,
    recipe: Path | None,
    force: bool,
    builder: str | None,
    security: options.FindSecurity,
    **flags: Any,
) -> None:
    """Tokenize inputs into a dataset. Run it again to resume, or to append.

    INPUTS are files, folders, globs, URLs such as s3://BUCKET/PATH, or hf://datasets/ORG/NAME.
    """
    if not builder and not flags["scheduler"]:
        from tokenreel.pool import start_early

        start_early(flags["workers"], "tokenreel.builder.encode.unit", "tokenizers")
    from tokenreel.builder.display import Display
    from tokenreel.builder.recipe import load_recipe

    resources = {key: flags.pop(key) for key in ("workers", "scheduler", "store")}
    overrides = {key: value for key, value in flags.items() if value is not None}
    if not builder:
        with needs("build"):
            from tokenreel.builder import api

        print(api.build(inputs, out=out, recipe=recipe, force=force, **resources, **overrides))
        return
    for key in filter(resources.get, resources):
        raise UsageError(f"a builder service has its own --{key}. Leave it out here.")
    from tokenreel.builder.service.submit import submit

    with Display() as display:
        report = submit(
            builder, security(), out, *load_recipe(inputs, recipe, overrides), force, display
        )
    print(report)


@command()
@argument("folder", metavar="DIR|URL")
@options.as_json
def info(folder: str, as_json: bool) -> None:
    """Show what a dataset holds."""
    from tokenreel.store.catalog import Catalog
    from tokenreel.values import plain

    snapshot = Catalog().open(folder)
    held, manifest = snapshot.info, snapshot.header
    if as_json:
        counts = {name: source.counts for name, source in manifest.sources.items()}
        more = {"counts": counts, "builds": manifest.builds, "masks": manifest.masked}
        print(json.dumps(plain(held) | plain(more), indent=2))
    else:
        show_dataset(snapshot)


def show_dataset(snapshot: "Snapshot") -> None:
    from tokenreel.store.fields import column_type, kinds_by_name
    from tokenreel.wording import printable

    held, made_by = snapshot.info, snapshot.header.tokenizer.library or "imported"
    print(f"status       {held.status}{printable(f': {held.error}') if held.error else ''}")
    print(f"fingerprint  {held.fingerprint}")
    print(f"tokenizer    {printable(held.tokenizer) or 'unknown'} ({made_by})")
    print(f"vocabulary   {held.vocab_size:,} ids as {held.dtype}")
    print(f"EOS, BOS     {held.eos_id}, {held.bos_id}")
    kinds = kinds_by_name((snapshot.parent or snapshot).header.sources.values())
    facts = {
        "fields": ", ".join(f"{name} ({column_type(seen)})" for name, seen in kinds.items()),
        "loss masks": ", ".join(held.masked),
        "view of": snapshot.header.parent and snapshot.header.parent.path,
        "selected": snapshot.header.selection and json.dumps(snapshot.header.selection),
    }
    for label, fact in facts.items():
        if fact:
            print(f"{label:13}{printable(str(fact))}")
    print()
    rows = [
        (
            name,
            split,
            size.documents if held.boundaries else None,
            size.tokens,
            size.shards,
            held.weights.get(name),
        )
        for name, splits in held.sources.items()
        for split, size in splits.items()
    ]
    print(table(("source", "split", "documents", "tokens", "shards", "weight"), rows))
    if not held.boundaries:
        print("\nThe boundaries of its documents are unknown, so only the packed layout works.")
    if snapshot.unchecked:
        print(f"\n{snapshot.advice}")


@command()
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


@command()
@options.folder
@options.workers
def upgrade(folder: Path, workers: int | None) -> None:
    """Add checksums to a dataset from release 0.1. Running jobs go on. Run it again to resume."""
    from tokenreel.pool import usable_cores
    from tokenreel.store import upgrade as store

    shards = store.upgrade(folder, workers or usable_cores())
    print(f"{folder} is up to date: {shards:,} shards were given checksums.")
