"""Live runs: what loaders report, and what a server makes of it."""

import json
import time

import pytest

from tests.support import SMALL, Service, marks, metric, run, wait_until
from tokenreel import Loader
from tokenreel.dataserver.runs import Runs
from tokenreel.dataserver.summaries import Heard, merged, summaries
from tokenreel.stream.plan.history import mix_at
from tokenreel.stream.plan.state import read_state
from tokenreel.v1 import data_pb2 as pb


@pytest.mark.usefixtures("last_report_arrives")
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


def test_status_says_plainly_that_a_server_is_gone(root):
    with Service("serve", root) as server:
        pass
    shown = run("status", "--server", server.address, ok=False)
    assert shown.stderr.splitlines()[-1] == (
        f"error: after 5 s, no answer from {server.address} (Connection refused). Check that the "
        "server is running there, and that both ends agree about TLS."
    )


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


def test_replicas_and_processes_that_each_hear_some_ranks(monkeypatch):
    processes, now = [Runs() for _ in range(3)], [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def report(to, rank, world_size, step):
        fields = {"rank": rank, "world_size": world_size, "step": step, "interval_seconds": 2}
        processes[to].note(pb.ReportProgressRequest(run="a", **fields), "")

    report(0, 0, 4, 500)
    now[0] += 60
    for to, rank, step in ((1, 1, 520), (1, 2, 520), (2, 3, 400)):
        report(to, rank, 4, step)
    [run] = merged(summaries(Heard.of(one.described()), []) for one in processes)
    assert (run.state, run.step, run.ranks) == ("running", 520, 3)
    slow = [(rank.rank, rank.steps_behind, rank.silent_seconds) for rank in run.slowest[:2]]
    assert slow == [(0, 20, 60), (3, 120, 0)]

    now[0] += 1
    report(0, 0, 2, 100)  # it resumes on fewer ranks
    [run] = summaries(Heard.of(post for one in processes for post in one.described()), [])
    assert (run.step, run.world_size, [rank.rank for rank in run.slowest]) == (100, 2, [0])


def test_a_source_that_has_run_out_leaves_the_mix(mix):
    settings = {"weights": {"tiny": 3, "prose": 1}, "on_exhausted": "renormalize"}
    with Loader(mix, seq_len=8, global_batch_size=4, device="numpy", **settings) as loader:
        plan, _ = read_state(loader.state_dict())
        last = list(loader.forever())[-2]
    assert mix_at(plan, 0) == {"prose": 0.25, "tiny": 0.75}
    assert mix_at(plan, last.step) == dict.fromkeys(last.sources, 1)
