"""query, select and search."""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import IntRange, argument, option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.errors import require
from tokenreel.extras import needs
from tokenreel.wording import amount, listed, printable

if TYPE_CHECKING:
    from tokenreel.curate.search.search import FoundDocument

_USUAL_LIMIT = 100
_SECONDS_BETWEEN_LINES = 2

_dataset = argument("dataset", metavar="DIR|URL")


@command('data/corpus "SELECT input, sum(tokens) FROM documents GROUP BY 1"')
@_dataset
@argument("sql")
@option("--state", type=options.PATH, help=f"{options.STATE_HELP} Adds what that run has read.")
@options.as_json
@option("--out", metavar="FILE", type=options.PATH, help="Write .parquet, .csv, .json or .jsonl.")
def query(dataset: str, sql: str, state: Path | None, as_json: bool, out: Path | None) -> None:
    """Run SQL over a dataset's table `documents`."""
    with needs("query"):
        from tokenreel.cli import results
        from tokenreel.curate.query import querying
    require(not (out and as_json), "--out takes its format from the file's name. Leave out --json.")
    if out:
        results.check_suffix(out)
    with querying(dataset, sql, state) as result:
        if out:
            results.save(out, *result)
        elif as_json:
            results.write_json(sys.stdout.buffer, *result)
        else:
            results.show_table(*result)


@command('data/web --where "score > 3" --out data/good')
@_dataset
@option("--out", required=True, metavar="DIR", help="The new dataset's folder.")
@option("--where", metavar="SQL", help="Keep the documents for which this is true.")
@option("--exclude-ids", metavar="FILE", type=options.PATH, help="Has an id on each line.")
@option("--fraction", type=float, help="Keep this share of each source's training documents.")
@option("--group-by", metavar="SQL", help="Make a source of each value.")
@option("--order-by", metavar="SQL", help="Sort each source's documents, for a curriculum.")
@option("--shuffle", is_flag=True, help="Put each source's documents in a seeded order.")
@option("--seed", type=IntRange(min=0), default=0, help="For --fraction and --shuffle.")
@option("--state", type=options.PATH, help=f"{options.STATE_HELP} As for `query`.")
@option("--copy", is_flag=True, help="Copy the tokens, so that it needs no parent.")
def select(**arguments: Any) -> None:
    """Make a dataset of some of another's documents, without copying tokens."""
    with needs("query"):
        from tokenreel.curate import select as selecting
    print(selecting.select(**arguments))


@command('data/corpus "an exact passage"')
@_dataset
@argument("text", required=False)
@option("--file", type=options.PATH, help="Has a passage on each line. Prints a list of ids.")
@option("--text-key", default="text", show_default=True, help="If that file is JSON Lines.")
@option("--state", type=options.PATH, help=f"{options.STATE_HELP} Adds the steps.")
@option(
    "--limit", type=IntRange(min=0), help="Documents; 0 is all.  [default: 100; with --file, all]"
)
@options.workers
@options.scheduler
@options.as_json
def search(
    dataset: str,
    text: str | None,
    file: Path | None,
    text_key: str,
    state: Path | None,
    limit: int | None,
    workers: int | None,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Find the documents that have a text, and the steps that trained on it."""
    require((text is None) != (file is None), "give either a TEXT to find, or a --file of them.")
    with needs("query"):
        from tokenreel.curate.search.files import list_lines, read_passages
        from tokenreel.curate.search.search import Search, Workers
    from tokenreel.values import plain

    passages = read_passages(file, text_key) if file else {1: text or ""}
    lines = list(passages)
    job = Search(dataset, list(passages.values()), state)
    if job.unspellable:
        where = listed(str(lines[index]) for index in job.unspellable)
        _note(f"the tokenizer has no tokens for the passages on these lines: {where}")
    most = (_USUAL_LIMIT if limit is None and not file else limit) or math.inf
    tokens = job.documents.array.tokens
    found = list(job.find(most, Workers(scheduler, workers), _progress(tokens)))
    more = len(found) > most
    found = found[:-1] if more else found
    if as_json:
        print(json.dumps(plain(found), indent=2))
    else:
        for line in list_lines(job.documents, found) if file else map(_described, found):
            print(line)
    if more:
        _note(f"stopped at {len(found):,} documents, and there are more. Raise --limit.")
    else:
        _note(f"searched {amount(tokens)} tokens; documents that match: {len(found):,}")
    if file and state and not as_json:
        trained = sum(bool(one.steps) for one in found)
        _note(f"the run has trained on a match in {trained:,} of them. --json gives the steps.")


def _described(found: "FoundDocument") -> str:
    name = "" if found.id is None else f", id {found.id}"
    split = "" if found.split == "train" else f" ({found.split})"
    lines = [f"{found.source}:{found.number}{split} from {found.input}, line {found.line}{name}"]
    lines += (f"  tokens {m.start}:{m.start + m.tokens} | {m.text}" for m in found.matches)
    if found.count > len(found.matches):
        lines.append(f"  and {found.count - len(found.matches):,} more matches")
    for label, steps in (("steps so far", found.steps), ("steps to come", found.later_steps)):
        if steps is not None:
            lines.append(f"  {label}: {listed(map(str, steps), most=20) or 'none'}")
    return "".join(printable(line).replace("\n", "\\n") + "\n" for line in lines)


def _progress(total: int) -> Callable[[int], None]:
    started = said = time.monotonic()
    done = 0

    def advance(tokens: int) -> None:
        nonlocal done, said
        done += tokens
        if (now := time.monotonic()) > said + _SECONDS_BETWEEN_LINES:
            said = now
            rate = amount(done / (now - started))
            _note(f"{done / total:4.0%}  {amount(done)} tokens, {rate} tokens/s")

    return advance


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
