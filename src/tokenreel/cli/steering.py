"""explain, locate, digest, history and amend."""

import functools
import itertools
import json
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import IntRange, argument, option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.cli.output import table
from tokenreel.errors import UsageError

if TYPE_CHECKING:
    from tokenreel.stream.inspect.documents import Document
    from tokenreel.stream.inspect.explain import ExplainedRow
    from tokenreel.trainer.loader import Loader
    from tokenreel.trainer.saved.states import Saved

_TIMEOUT = 60
_NATURAL = IntRange(min=0)
_world_size = option(
    "--world-size", type=options.POSITIVE, help="For ranks; by default the checkpoint's, or 1."
)


def _opened(work: Callable[..., None]) -> Callable[..., None]:
    """The flags that name a run. The command gets `loader`, and what `--state` held as `saved`."""

    @argument("dataset")
    @options.server
    @options.secured
    @functools.wraps(work)
    def run(
        dataset: str,
        server: str | None,
        security: options.FindSecurity,
        state: Path | None,
        settings: dict[str, Any],
        **rest: Any,
    ) -> None:
        from tokenreel.trainer.loader import Loader
        from tokenreel.trainer.saved.states import find_state

        options.check_run_is_named(state, settings)
        saved, secret = find_state(state) if state else None, security()
        if "world_size" in rest:
            rest["world_size"] = rest["world_size"] or (saved.world_size if saved else 1)
        with Loader(
            dataset,
            server=server,
            state=saved.state if saved else None,
            world_size=1,
            device="numpy",
            timeout=_TIMEOUT,
            token=secret.token,
            tls=secret.tls,
            **settings,
        ) as loader:
            work(loader=loader, saved=saved, **rest)

    return run


@command("data/corpus --state runs/a --step 41207")
@option("--step", type=_NATURAL, required=True, help="The step to show, counted from 0.")
@_world_size
@option("--full", is_flag=True, help="Show all of each text, not just its start.")
@options.as_json
@options.state
@options.run_settings()
@_opened
def explain(
    loader: "Loader", saved: object, step: int, world_size: int, full: bool, as_json: bool
) -> None:
    """Show each row of a step: its rank, source, documents and text."""
    from tokenreel.store.parts import LEGEND
    from tokenreel.values import plain
    from tokenreel.wording import printable

    found = loader.explain(step, world_size=world_size)
    if as_json:
        print(json.dumps(plain(found) | {"cursor": found.cursor._asdict()}, indent=2))
        return
    _, epoch, offset = found.cursor
    skipped = " (skipped: the run does not deliver it)" if found.skipped else ""
    title = f"step {step}: epoch {epoch}, offset {offset}, {found.step_rows} rows{skipped}"
    parts = [f"{title}\n{LEGEND}", found.note, *(_row(row, full) for row in found.rows)]
    print(printable("\n\n".join(filter(None, parts))))


@command("data/corpus --state runs/a --id page-700")
@option("--id", multiple=True, help="A record's id. Repeatable.")
@option("--id-file", type=options.PATH, help="Has an id on each line.")
@option("--input", metavar="FILE", help="The input's path, or its last parts.")
@option("--line", type=options.POSITIVE, help="The line or row in it; by default, all.")
@option("--document", metavar="SOURCE:NUMBER", help="As `explain` shows it.")
@option("--steps", metavar="START:STOP", help="By default, through the next whole pass.")
@_world_size
@options.as_json
@options.state
@options.run_settings()
@_opened
def locate(
    loader: "Loader",
    saved: object,
    id: tuple[str, ...],
    document: str | None,
    steps: str | None,
    as_json: bool,
    **query: Any,
) -> None:
    """Find the steps and rows in which a document was, or will be, trained on."""
    from tokenreel.values import plain
    from tokenreel.wording import printable

    numbered = _document(document) if document else None
    found = loader.locate(numbered, id=id or None, steps=_steps(steps), **query)
    if as_json:
        print(json.dumps(plain(found), indent=2))
        return
    for location in found:
        rows = [
            (
                str(place.step),
                place.row,
                place.rank,
                str(place.row_id),
                f"{place.start}:{place.start + place.tokens}" if place.tokens else "",
                "skipped" if place.skipped else "past" if place.step < loader.step else "to come",
                "quarantined" if place.quarantined else "",
            )
            for place in location.places
        ]
        places = table(("step", "row", "rank", "row id", "tokens", "", ""), rows)
        nowhere = "no row of these steps has it"
        print(printable(_origin(location.document)), places if rows else nowhere, "", sep="\n")


@command("data/corpus --state runs/a --steps 0:1000")
@option("--steps", metavar="START:STOP", help="By default, all those before --state.")
@options.state
@options.run_settings()
@_opened
def digest(loader: "Loader", saved: object, steps: str | None) -> None:
    """Hash the tokens of a range of steps. The result is the same at any world size."""
    if not steps and not saved:
        raise UsageError("name the steps with --steps, such as 0:1000.")
    from tokenreel.stream.inspect.digest import as_text

    print(as_text(loader.digest(_steps(steps or f"0:{loader.step}") or range(0))))


@command("data/corpus --state runs/a")
@options.as_json
@options.state
@options.run_settings()
@_opened
def history(loader: "Loader", saved: object, as_json: bool) -> None:
    """List a run's phases, past and planned: the step, the tokens so far, and what changes."""
    from tokenreel.stream.plan.history import described
    from tokenreel.values import plain

    milestones = loader.history()
    if as_json:
        print(json.dumps(plain(milestones), indent=2))
        return
    rows = [
        (
            str(milestone.step),
            milestone.tokens,
            "to come" if milestone.step >= loader.step and saved else "",
            "; ".join(itertools.starmap(described, milestone.changes.items())),
        )
        for milestone in milestones
    ]
    print(table(("step", "tokens", "", "what changes"), rows))


@command("data/mix --state runs/a --weights prose=7,code=3")
@option("--weights", help="Such as prose=7,code=3. Takes in appended data too.")
@option("--temperature", type=float, help="Weigh sources by size ** (1 / temperature).")
@option("--sources", help="Names for new sources, such as web=fineweb:default.")
@option("--global-batch-size", type=options.POSITIVE, help="The rows in a step.")
@option("--seq-len", type=options.POSITIVE, help="A divisor of the run's max_seq_len.")
@option("--ramp-steps", type=options.POSITIVE, help="Reach the weights and batch size gradually.")
@option("--ramp-tokens", help="Likewise, over a count of tokens such as 10B.")
@option("--ramp-rows", type=options.POSITIVE, help="What the batch size moves by at each stair.")
@option(
    "--schedule", help="YAML, or a file of it, to replace the rest of the schedule; [] ends it."
)
@option("--skip", metavar="START:STOP", help="Steps to leave out; STOP itself is kept.")
@option(
    "--quarantine",
    metavar="SOURCE:NUMBER|ID|FILE",
    multiple=True,
    help="A document, an id, or a file of ids. Repeatable.",
)
@option("--cut-conversations", is_flag=True, help="Let rows cut them, as a packed mix must.")
@option("--step", type=_NATURAL, help="From which step; by default, the state's next.")
@option("--out", type=options.PATH, help="Write a copy here, and leave --state as it is.")
@option("--state", type=options.PATH, required=True, help=options.STATE_HELP)
@option(
    "--settings",
    type=options.PATH,
    callback=lambda context, flag, path: options.read_settings(path),
    help="The run's own: for `row_ids`, or `sources` that have moved.",
)
@_opened
def amend(
    loader: "Loader",
    saved: "Saved",
    weights: str | None,
    sources: str | None,
    schedule: str | None,
    skip: str | None,
    quarantine: tuple[str, ...],
    out: Path | None,
    **changes: Any,
) -> None:
    """Change a stopped run. It then resumes with its original arguments."""
    from tokenreel.trainer.saved.states import rewrite_state

    step = loader.amend(
        weights=None if weights is None else options.parse_weights(weights),
        sources=None if sources is None else options.parse_sources(sources),
        schedule=None if schedule is None else options.parse_schedule(schedule),
        skip=_steps(skip),
        quarantine=[_quarantined(text, loader.sources) for text in quarantine],
        **changes,
    )
    print(f"{rewrite_state(saved, loader.state_dict(), out)} is amended from step {step} on.")


def _row(row: "ExplainedRow", full: bool) -> str:
    from tokenreel.store.parts import marked

    lines = [f"row {row.row}: rank {row.rank}, source {row.source}, row id {row.row_id}"]
    if row.repetitive:
        lines[0] += ", repetitive: no loss"
    for piece in row.pieces:
        part = f"tokens {piece.start}:{piece.start + piece.tokens} of {piece.document.tokens}"
        if piece.parts and piece.parts[0].trained is not None:
            part += f", {sum(some.tokens for some in piece.parts if some.trained)} trained"
        lines.append(f"  {_origin(piece.document)}, {part}{', quarantined' * piece.quarantined}")
        text = marked(piece.parts) or piece.text  # a 0.1 server gives no parts
        if not full:
            text = text[:200].replace("\n", "\\n") + "…" * (len(text) > 200)
        lines.append(textwrap.indent(text, "    | ", lambda _: True))
    return "\n".join(lines)


def _origin(document: "Document") -> str:
    name = "" if document.id is None else f", id {document.id}"
    text = f"{document.source}:{document.number} from {document.input}, line {document.line}{name}"
    return text.replace("\n", "\\n")


def _document(text: str) -> tuple[str, int]:
    source, _, number = text.rpartition(":")
    if not source or not number.isdecimal():
        raise UsageError(f"{text!r} does not name a document. Write it like prose:1234.")
    return source, int(number)


def _quarantined(text: str, sources: list[str]) -> tuple[str, int] | Path | str:
    source, _, number = text.rpartition(":")
    if source in sources and number.isdecimal():
        return source, int(number)
    return Path(text) if os.path.exists(text) else text


def _steps(text: str | None) -> range | None:
    if text is None:
        return None
    start, _, stop = text.partition(":")
    if not (start.isdecimal() and stop.isdecimal() and int(start) <= int(stop)):
        raise UsageError(f"{text!r} is not a range of steps. For 100 to 199, write 100:200.")
    return range(int(start), int(stop))
