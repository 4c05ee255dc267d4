"""build and rollback."""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from click import Choice, argument, option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.errors import UsageError
from tokenreel.extras import needs


@command("corpus/ --tokenizer openai-community/gpt2 --out data/corpus")
@argument("inputs", nargs=-1)
@option("--out", required=True, metavar="DIR|URL", help="The dataset; with --builder, its name.")
@option("--recipe", type=options.PATH, help="A YAML or JSON recipe, in place of inputs.")
@option("--tokenizer", help="A Hub name, a folder, a tokenizer.json, or `bytes`.")
@option("--eos", metavar="auto|none|TOKEN|ID", help="Ends each document.  [default: auto]")
@option("--bos", metavar="auto|none|TOKEN|ID", help="Starts each document.  [default: none]")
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
@option("--separator", metavar="TEXT", help="In text files: what stands between documents.")
@option("--records-key", metavar="KEY", help="In JSON files: the list or object of records.")
@option("--quotes/--no-quotes", default=None, help="In CSV and TSV: whether quotes enclose fields.")
@option("--encoding", help="The inputs' encoding, if it is not UTF-8.")
@option("--validation", type=float, help="The fraction to hold out for validation.")
@option("--test", type=float, help="The fraction to hold out for testing.")
@option("--tokens", help="Stop at this many training tokens, such as 1B.")
@option("--on-error", metavar="fail|skip", help="What to do at a broken record.  [default: fail]")
@options.workers
@options.scheduler
@option("--store", metavar="URL|DIR", help="Restore the build from here first, and save it here.")
@option("--append", is_flag=True, default=None, help="Add these inputs to the dataset in --out.")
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
    """Tokenize inputs into a dataset. Run it again to resume.

    INPUTS are files, folders, globs, URLs such as s3://BUCKET/PATH, or hf://datasets/ORG/NAME.
    """
    # Arrow's own allocator reserves 1 GB, which counts against `ulimit -v`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if not builder and not flags["scheduler"]:
        from tokenreel.pool import start_early

        start_early(flags["workers"], "tokenreel.builder.encode.unit", "tokenizers")
    from tokenreel.builder.display import Display
    from tokenreel.builder.recipe import load_recipe

    resources = {key: flags.pop(key) for key in ("workers", "scheduler", "store")}
    overrides = {key: value for key, value in flags.items() if value is not None}
    if not builder:
        with needs("build"):
            from tokenreel.builder.api import output_at
            from tokenreel.builder.progress import Control
            from tokenreel.builder.run import Job, Resources, run_build

        _cancel_on_signals()
        checked, base = load_recipe(inputs, recipe, overrides)
        job = Job(checked, base, output_at(out), Resources(**resources), force)
        with Display() as display:
            built = run_build(job._replace(command=_this_command()), display, Control())
        print(built)
        return
    for key in filter(resources.get, resources):
        raise UsageError(f"a builder service has its own --{key}. Leave it out here.")
    from tokenreel.builder.service.submit import submit

    with Display() as display:
        report = submit(
            builder, security(), out, *load_recipe(inputs, recipe, overrides), force, display
        )
    print(report)


def _cancel_on_signals() -> None:
    """As Ctrl-C does. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _this_command() -> str:
    """Without --force, with which it would start again."""
    arguments = (argument for argument in sys.argv[1:] if argument != "--force")
    return f"cd {shlex.quote(os.getcwd())} && tokenreel {shlex.join(arguments)}"


@command("data/corpus")
@argument("dataset", metavar="DIR|URL")
@option("--store", metavar="URL|DIR", help="Its stored copy; by default, that of the append.")
def rollback(dataset: str, store: str | None) -> None:
    """Abandon an unfinished append, and return to the last finished build."""
    from tokenreel.builder.resume.rollback import rollback
    from tokenreel.wording import printable

    for line in rollback(dataset, store):
        print(printable(line))
