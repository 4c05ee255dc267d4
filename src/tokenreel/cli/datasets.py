"""build, info and verify."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tokenreel.cli.output import table
from tokenreel.errors import UsageError
from tokenreel.extras import needs

_Folder = Annotated[Path, Argument(metavar="DIR", help="The dataset's folder.")]


def build(
    out: Annotated[
        str, Option(metavar="DIR", help="The dataset's folder; with --builder, its name.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Files, folders, globs, or hf://datasets/ORG/NAME."),
    ] = None,
    recipe: Annotated[
        Path | None, Option(help="A YAML or JSON recipe, in place of inputs.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="A Hub name, a folder, a tokenizer.json, or `bytes`.")
    ] = None,
    eos: Annotated[
        str | None, Option(help="Ends each document: auto (default), none, or a token.")
    ] = None,
    bos: Annotated[
        str | None, Option(help="Starts each document: none (default), auto, or a token.")
    ] = None,
    text_key: Annotated[
        str | None, Option(help="The text's field or column; a.b if nested.")
    ] = None,
    format: Annotated[
        str | None, Option(help="json, parquet, arrow, csv or text, if names do not tell.")
    ] = None,
    document: Annotated[
        str | None, Option(help="In text files, a document is a file (default), line or paragraph.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The inputs' encoding, if not UTF-8.")] = None,
    validation: Annotated[
        float | None, Option(help="The fraction to hold out for validation.")
    ] = None,
    test: Annotated[float | None, Option(help="The fraction to hold out for testing.")] = None,
    tokens: Annotated[
        str | None, Option(help="Stop at this many training tokens, such as 1B.")
    ] = None,
    on_error: Annotated[
        str | None, Option(help="At a broken record: fail (default) or skip.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Processes to use; one a core by default.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Rebuild, deleting the dataset's own files.")
    ] = False,
    builder: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Have a builder service do the work.")
    ] = None,
) -> None:
    """Tokenize inputs into a dataset. Run it again to resume, or to append."""
    from tokenreel.builder.display import Display
    from tokenreel.builder.recipe import load_recipe

    flags = {
        "tokenizer": tokenizer,
        "eos": eos,
        "bos": bos,
        "text_key": text_key,
        "format": format,
        "document": document,
        "encoding": encoding,
        "validation": validation,
        "test": test,
        "tokens": tokens,
        "on_error": on_error,
    }
    overrides: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    if not builder:
        with needs("build"):
            from tokenreel.builder import api

        print(
            api.build(
                inputs or (), out=out, recipe=recipe, workers=workers, force=force, **overrides
            )
        )
        return
    if workers:
        raise UsageError("a builder service has its own --workers. Leave it out here.")
    from tokenreel.builder.submit import submit

    with Display() as display:
        report = submit(builder, out, *load_recipe(inputs or (), recipe, overrides), force, display)
    print(report)


def info(
    folder: _Folder,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the recipes too.")] = False,
) -> None:
    """Show what a dataset holds."""
    from tokenreel.store.snapshot import Snapshot
    from tokenreel.values import plain, printable

    snapshot = Snapshot.open(folder)
    held, manifest = snapshot.info, snapshot.manifest
    if as_json:
        counts = {name: source.counts for name, source in manifest.sources.items()}
        print(
            json.dumps(plain(held) | plain({"counts": counts, "builds": manifest.builds}), indent=2)
        )
        return
    print(f"status       {held.status}{printable(f': {held.error}') if held.error else ''}")
    print(f"fingerprint  {held.fingerprint}")
    print(f"tokenizer    {printable(held.tokenizer)} ({manifest.tokenizer.library})")
    print(f"vocabulary   {held.vocab_size:,} ids as {held.dtype}")
    print(f"EOS, BOS     {held.eos_id}, {held.bos_id}\n")
    rows = [
        (name, split, size.documents, size.tokens, size.shards, held.weights.get(name))
        for name, splits in held.sources.items()
        for split, size in splits.items()
    ]
    print(table(("source", "split", "documents", "tokens", "shards", "weight"), rows))


def verify(
    folder: _Folder,
    recipe: Annotated[
        Path | None, Option(help="Also prove that it came from this recipe and its inputs.")
    ] = None,
) -> None:
    """Check every file's sha256 and every shard's index."""
    from tokenreel.store import verify as store

    snapshot = store.verify(folder)
    if recipe:
        with needs("build"):
            from tokenreel.builder.attest import attest
            from tokenreel.builder.recipe import load_recipe

        attest(snapshot, *load_recipe((), recipe, {}))
    files, status = sum(1 for _ in snapshot.manifest.files()), snapshot.manifest.status
    origin = f", and it came from {recipe}" if recipe else ""
    caveat = "" if status == "complete" else f" It is unfinished ({status})."
    print(f"{folder} is intact: {files:,} files match their hashes{origin}.{caveat}")
