"""status."""

import contextlib
import json
import statistics
from typing import Any

from click import command, option

from tokenreel.cli import options
from tokenreel.cli.output import table

_TIMEOUT = 5
_USUAL_LAG = 8  # messages; a loader holds that many, so healthy ranks can differ by as much


@command()
@option(
    "--server",
    metavar="HOST:PORT,...",
    default="127.0.0.1:50051",
    show_default=True,
    help="The data servers.",
)
@options.as_json
@options.secured
def status(server: str, as_json: bool, security: options.FindSecurity) -> None:
    """Show each connected run's ranks, cursors and rates."""
    from tokenreel.trainer.backends.client import Client
    from tokenreel.wire.messages import read_cursor
    from tokenreel.wire.replicas import Replicas
    from tokenreel.wording import printable

    with contextlib.closing(Replicas(server, Client, security())) as replicas:
        replies = replicas.ask_all(lambda client, left: client.call("ListStreams", left), _TIMEOUT)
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
        print(printable("\n\n".join(map(_described, runs.values())) or "No trainer is connected."))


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
