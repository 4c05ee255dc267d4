"""Live runs: what loaders report, and what a server makes of it."""

import json
import time

import pytest

from tests.support import SMALL, Service, marks, metric, run, wait_until
from tokenreel import Loader
from tokenreel.dataserver.runs import Heard, Runs, summaries
from tokenreel.v1 import data_pb2 as pb


def test_a_run_is_shown_once_at_its_consumed_step_over_replicas_and_an_amendment(root):
    serve = "serve", root, "--http", "127.0.0.1:0"
    with Service(*serve, "--workers", 2) as one, Service(*serve) as other:
        servers = f"{one.address},{other.address}"

        def shown():
            return json.loads(run("status", "--server", servers, "--runs", "--json").stdout)

        ranks = [Loader("mix", server=servers, rank=r, world_size=4, **SMALL) for r in range(4)]
        for loader in ranks:
            marks(loader.forever(), 3)
            loader.amend(weights={"code": 3, "tiny": 1})
            marks(loader.forever(), 2)
        with ranks[0].held_out(global_batch_size=4) as validation:
            steps = len(list(validation))
        [found] = wait_until(
            lambda: [r for r in shown() if (r["step"], r["ranks"], len(r["mix"])) == (5, 4, 2)]
        )
        assert (found["state"], found["mix"]) == ("running", {"code": 0.75, "tiny": 0.25})
        assert sorted(rank["rank"] for rank in found["slowest"]) == [0, 1, 2, 3]
        assert [(r["split"], r["step"]) for r in found["held_out"]] == [("validation", steps)]
        assert "mix: code 75.0%, tiny 25.0%" in run("status", "--server", servers).stdout
        assert metric(other.http, f'tokenreel_run_step{{dataset="mix",run="{found["name"]}"') == 5

        for loader in ranks:
            loader.close()
        wait_until(lambda: [(r["state"], r["step"]) for r in shown()] == [("ended", 5)])


def test_4096_ranks_make_a_small_summary_with_the_right_ones_in_it(monkeypatch):
    runs, now = Runs(), [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def report(rank, step, waiting=0.0):
        about = {"run": "a", "world_size": 4096, "steps_per_second": 1, "interval_seconds": 8}
        return runs.note(
            pb.ReportProgressRequest(
                **about, rank=rank, step=step, waiting=waiting, plan_sha256=b"x"
            ),
            "",
        )

    def summary():
        return summaries(Heard.of(runs.described()), [])

    report(7, 40)
    now[0] += 60
    asked = [
        report(rank, 50 if rank == 9 else 100 + rank % 8, waiting=0.4 * (rank == 11))
        for rank in range(4096)
        if rank != 7
    ]
    [found] = summary()
    assert (sum(asked), found.ranks, found.step) == (1, 4095, 103)
    assert [rank.rank for rank in found.slowest[:3]] == [7, 9, 11]
    assert [rank.steps_behind for rank in found.slowest[1:]] == [53, 0, 0, 0]
    assert found.slowest[0].silent_seconds == pytest.approx(60)
    assert found.ByteSize() < 300
    now[0] += 60
    assert summary()[0].state == "silent"
    now[0] += 15 * 60
    assert summary() == []
