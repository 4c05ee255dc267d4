"""status."""

import contextlib
import json
import statistics
import textwrap
from typing import TYPE_CHECKING, Any

from click import option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.cli.output import table
from tokenreel.errors import MismatchError
from tokenreel.wording import amount, listed, printable

if TYPE_CHECKING:
    from tokenreel.wire.placement import Replica

_TIMEOUT = 5
_NOBODY = "No trainer is connected."
_USUAL_LAG = 8  # messages; a loader holds that many, so healthy ranks can differ by as much


@command("--server data-0:50051,data-1:50051")
@option(
    "--server",
    metavar="HOST:PORT,...",
    default="127.0.0.1:50051",
    show_default=True,
    help="The data servers.",
)
@option(
    "--runs/--streams",
    "by_run",
    default=None,
    help="What was trained on, or what was sent.  [default: --runs; with --json, --streams]",
)
@options.as_json
@options.secured
def status(server: str, by_run: bool | None, as_json: bool, security: options.FindSecurity) -> None:
    """Show each run's step, speed and mix, and its slowest ranks."""
    from tokenreel.stream.plan.features import RUNS
    from tokenreel.trainer.backends.client import Client
    from tokenreel.wire.replicas import Replicas

    with contextlib.closing(Replicas(server, Client, security())) as replicas:

        def ask(rpc: str, *needs: str) -> dict["Replica", Any]:
            return replicas.ask_all(lambda one, left: one.call(rpc, left, set(needs)), _TIMEOUT)

        if by_run or (by_run is None and not as_json):
            try:
                _show_runs(ask("ListRuns", RUNS), as_json)
                return
            except MismatchError:  # release 0.1 knows only streams
                if by_run:
                    raise
        _show_streams(ask("ListStreams"), as_json)


def _show_runs(replies: dict["Replica", Any], as_json: bool) -> None:
    from tokenreel.dataserver.summaries import merged
    from tokenreel.wire.messages import all_fields_of

    runs = merged(reply.runs for reply in replies.values())
    if as_json:
        print(json.dumps(all_fields_of(runs), indent=2))
    else:
        print(printable("\n\n".join(map(_run_in_words, runs)) or _NOBODY))


def _run_in_words(run: Any) -> str:
    from tokenreel.dataserver.summaries import state_in_words

    length = f" of {run.max_steps:,}" if run.max_steps else ""
    lines = [
        f"run {run.name}: {run.dataset} ({run.split}), {state_in_words(run)}, "
        f"{run.ranks:,} of {run.world_size:,} ranks",
        f"  step {run.step:,}{length}, {amount(run.tokens_per_second)} tokens/s",
    ]
    if run.state == "streaming":
        lines[1] += ", as sent: its loaders do not report what they have consumed"
    if run.mix:
        shares = sorted(run.mix.items(), key=lambda item: (-item[1], item[0]))
        lines.append(f"  mix: {listed(f'{name} {share:.1%}' for name, share in shares)}")
    lines += [f"  {one.split}: step {one.step:,}, {state_in_words(one)}" for one in run.held_out]
    rows = [
        (
            rank.rank,
            rank.step,
            rank.steps_behind,
            f"{rank.waiting:.0%}",
            rank.peer,
            f"silent for {rank.silent_seconds:.0f} s" if rank.silent_seconds else "",
        )
        for rank in run.slowest
    ]
    if rows:
        header = "slowest ranks", "step", "behind", "waits for data", "client", ""
        lines.append(textwrap.indent(table(header, rows), "  "))
    return "\n".join(lines)


def _show_streams(replies: dict["Replica", Any], as_json: bool) -> None:
    from tokenreel.wire.messages import read_cursor

    runs: dict[str, list[dict[str, Any]]] = {}
    for replica, reply in replies.items():
        for stream in reply.streams:
            fields = {field.name: getattr(stream, field.name) for field in stream.DESCRIPTOR.fields}
            fields |= {"cursor": read_cursor(stream.cursor)._asdict(), "server": replica.address}
            runs.setdefault(stream.run, []).append(fields)
    for ranks in runs.values():
        ranks.sort(key=lambda rank: rank["rank"])
        usual = statistics.median_high(rank["step"] for rank in ranks)
        slack = _USUAL_LAG * max(rank["steps_per_message"] for rank in ranks)
        for rank in ranks:
            rank |= {
                "steps_behind": max(usual - rank["step"], 0),
                "straggler": usual - rank["step"] > slack,
            }
    if as_json:
        print(json.dumps(runs, indent=2))
    else:
        print(printable("\n\n".join(map(_described, runs.values())) or _NOBODY))


def _described(ranks: list[dict[str, Any]]) -> str:
    first, connected = ranks[0], len({rank["rank"] for rank in ranks})
    title = (
        f"run {first['run']}: {first['dataset']} ({first['split']}), "
        f"seed {first['cursor']['seed']}, {connected} of {first['world_size']} ranks connected"
    )
    header = (
        "rank",
        "step",
        "epoch",
        "offset",
        "behind",
        "tokens/s",
        "idle s",
        "server",
        "client",
        "",
    )
    rows = [
        (
            rank["rank"],
            rank["step"],
            rank["cursor"]["epoch"],
            rank["cursor"]["offset"],
            rank["steps_behind"],
            round(rank["tokens_per_second"]),
            round(rank["idle_seconds"]),
            rank["server"],
            rank["peer"].partition(":")[2],
            "<- straggler"
            if rank["straggler"]
            else "waiting for the build"
            if rank["waiting"]
            else "",
        )
        for rank in ranks
    ]
    return f"{title}\n{table(header, rows)}"
