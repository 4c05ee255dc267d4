"""import, export, push and pull."""

from pathlib import Path
from typing import Any

from click import Choice, argument, option

from tokenreel.cli import options
from tokenreel.cli.datasets import show_dataset
from tokenreel.cli.help import command

_threads = option("--workers", type=options.POSITIVE, default=8, help="Files to copy at a time.")
_replace = option("--force", is_flag=True, help="Replace another dataset that is there.")


@command("megatron/prose.idx --out data/prose", name="import")
@argument("paths", nargs=-1, required=True)
@option("--out", required=True, metavar="DIR", type=options.PATH, help="The dataset's folder.")
@option("--format", help="megatron, nanogpt, llm.c, datatrove or olmo; by default, detected.")
@option("--dtype", type=Choice(["uint16", "uint32"]), help="Where the files cannot tell.")
@option("--source", default="default", show_default=True, help="The source to add them to.")
@option("--split", type=Choice(["train", "validation", "test"]), help="[default: train]")
@option("--tokenizer", help="The one that made them, for showing text and for mixing.")
@option(
    "--eos", metavar="ID|TOKEN", help="Ends each document; the boundaries, if no index has them."
)
@option("--bos", metavar="ID|TOKEN", help="Starts each document, as in llm.c's files.")
@option("--force", is_flag=True, help="Start afresh, deleting only the dataset's own files.")
def import_files(**arguments: Any) -> None:
    """Make a dataset from other tools' token files, which stay where they are.

    PATHS are files, folders or globs. Run it again to add more.
    """
    from tokenreel.builder.importing import Import, run_import
    from tokenreel.store.snapshot import Snapshot

    remarks = run_import(Import(**arguments))
    show_dataset(Snapshot.open(arguments["out"]))
    print(*(f"\n{remark}" for remark in remarks), sep="", end="\n" * bool(remarks))


@command("data/prose --format megatron --out exported")
@options.folder
@option("--out", required=True, metavar="DIR", type=options.PATH, help="A folder for the files.")
@option("--format", type=Choice(["megatron", "nanogpt"]), required=True)
@option("--source", help="One source; by default, all.")
@option("--force", is_flag=True, help="Overwrite files of the same names.")
@option("--drop-masks", is_flag=True, help="Export a source that has loss masks, without them.")
def export(folder: Path, **arguments: Any) -> None:
    """Write a dataset's tokens for Megatron or nanoGPT."""
    from tokenreel.store.foreign import export as foreign
    from tokenreel.store.snapshot import Snapshot

    for path in foreign.export(Snapshot.open(folder), **arguments):
        print(path)


@command("data/corpus s3://bucket/sets/corpus")
@argument("original", metavar="DIR")
@argument("target", metavar="URL|DIR")
@_threads
@_replace
def push(**arguments: Any) -> None:
    """Copy a dataset to a bucket or another folder. Run it again to resume, or to update."""
    _copy(**arguments)


@command("s3://bucket/sets/corpus data/corpus")
@argument("original", metavar="URL|DIR")
@argument("target", metavar="DIR")
@_threads
@_replace
def pull(**arguments: Any) -> None:
    """Copy a dataset from a bucket or another folder. Run it again to resume, or to update."""
    _copy(**arguments)


def _copy(original: str, target: str, workers: int, force: bool) -> None:
    from tokenreel.store.remote.places import open_place
    from tokenreel.store.remote.transfer import copy_dataset
    from tokenreel.wording import size

    copied = copy_dataset(open_place(original), open_place(target), force, workers)
    if copied.ahead:
        print(f"{target} already has all of {original} and more, so it is left as it is.")
    else:
        print(f"{target} is up to date: {copied.files:,} files copied, {size(copied.size)}.")
