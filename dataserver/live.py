"""The runs of one server, as its page, its metrics and `tokenreel status` show them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import Metric

from tokenreel.dataserver.plans import Plans
from tokenreel.dataserver.summaries import Heard, summaries
from tokenreel.errors import TokenreelError
from tokenreel.stream.plan.history import mix_at
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire.metrics import gauge


class Live:
    """What the server's processes have posted."""

    def __init__(self, posts: Sequence[dict[str, Any]]) -> None:
        self._posts = posts

    def streams(self) -> list[pb.Stream]:
        return [pb.Stream.FromString(stream) for post in self._posts for stream in post["streams"]]

    def plans(self) -> dict[str, bytes]:
        """Each run's, serialized, unless it is large."""
        streamed = {run: plan for post in self._posts for run, plan in post["plans"].items()}
        return streamed | {name: run.plan for name, run in self._heard.items() if run.plan}

    def runs(self, plans: Plans) -> list[pb.Run]:
        runs = summaries(self._heard, self.streams())
        serialized = self.plans()
        for run in runs:
            with contextlib.suppress(KeyError, TokenreelError):
                plan = plans.read(serialized[run.name]).plan
                run.mix.update(mix_at(plan, run.step))
        return runs

    @functools.cached_property
    def _heard(self) -> dict[str, Heard]:
        return Heard.of(run for post in self._posts for run in post["runs"])


def run_metrics(runs: Sequence[pb.Run]) -> Iterator[Metric]:
    every = [one for run in runs for one in (run, *run.held_out) if one.state != "streaming"]
    labelled = [((run.name, run.dataset, run.split), run) for run in every]
    names = ["run", "dataset", "split"]
    for name, field, text in (
        ("tokenreel_run_step", "step", "The step that the training loop is at."),
        ("tokenreel_run_tokens_per_second", "tokens_per_second", "Over all ranks."),
    ):
        rows = ((*labels, getattr(run, field)) for labels, run in labelled)
        yield gauge(name, text, names, rows)
    ranks = ((*labels, run.ranks * (run.state == "running")) for labels, run in labelled)
    yield gauge("tokenreel_run_ranks", "Ranks that report to this server.", names, ranks)
    mixes = ((*labels, *share) for labels, run in labelled for share in run.mix.items())
    yield gauge("tokenreel_run_mix", "A source's share of the rows.", [*names, "source"], mixes)
    for name, field, text in (
        ("tokenreel_rank_steps_behind", "steps_behind", "For a run's slowest ranks."),
        ("tokenreel_rank_waiting", "waiting", "The share of their time that they wait for data."),
    ):
        slow = (
            (*labels, str(rank.rank), getattr(rank, field))
            for labels, run in labelled
            for rank in run.slowest
        )
        yield gauge(name, text, [*names, "rank"], slow)
