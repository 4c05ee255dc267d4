"""Ranks under torch.distributed: what they agree on, and one that skips a collective call."""

import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from tests.support import Service, build, faulty, make_texts, torchrun, write_jsonl
from tokenreel import Loader, UnavailableError, open_dataset
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.select.share import Share
from tokenreel.trainer.ranks.roll_call import _Roll, roll_call

FOLLOWING = {"seq_len": 16, "follow": True, "on_exhausted": "stop", "shuffle": "none"}

_FOLLOWERS = f"""
import json, sys, torch, torch.distributed as dist, tokenreel
dist.init_process_group("gloo")
loader = tokenreel.Loader(sys.argv[1], global_batch_size=4, **{FOLLOWING})
batches, said = loader.forever(), []
for batch in batches:
    finished = torch.tensor(int(loader.finished))
    dist.all_reduce(finished)
    said.append(int(finished))
json.dump(said, open(f"{{sys.argv[2]}}/{{dist.get_rank()}}.json", "w"))
dist.barrier()
dist.destroy_process_group()
"""


def test_followers_all_finish_at_the_last_step(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(30)), tmp_path / "data")
    (tmp_path / "script.py").write_text(_FOLLOWERS)
    with torchrun(2, tmp_path / "script.py", tmp_path / "data", tmp_path) as job:
        assert job.wait() == 0
    *before, last = json.loads((tmp_path / "1.json").read_text())
    assert (set(before), last) == ({0}, 2)


@contextlib.contextmanager
def half_built(tmp_path):
    """A frozen build. Its small source is finished, with four rows, and its large one is not."""
    sources = {
        "large": {"inputs": str(write_jsonl(tmp_path / "large.jsonl", make_texts(400)))},
        "small": {"inputs": str(write_jsonl(tmp_path / "small.jsonl", ["x" * (16 * 4 - 1)]))},
    }
    sources["large"]["weight"] = 1
    sources["small"]["weight"] = 1000  # the builder keeps to these, and so ends it first
    recipe = {"tokenizer": "bytes", "unit_bytes": 512, "sources": sources}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    out = tmp_path / "root" / "out"
    command = "build", "--recipe", tmp_path / "recipe.json", "--workers", "1", "--out", out
    with faulty(out, "freeze", "link:14", *command, stderr=subprocess.DEVNULL) as builder:
        assert os.WIFSTOPPED(os.waitpid(builder.pid, os.WUNTRACED)[1])
        assert list(Snapshot.open(out).header.builds[-1].ends) == ["small"]
        yield out, builder


def finishing(loader):
    return [loader.finished for _ in loader.forever()]


@pytest.mark.parametrize("epoch_end", ["partial", "drop"])
def test_a_run_that_a_finished_source_ends_is_finished_during_the_build(tmp_path, epoch_end):
    options = FOLLOWING | {"weights": {"large": 1, "small": 1}, "epoch_end": epoch_end}
    with half_built(tmp_path) as (out, _), Service("serve", out.parent) as server:
        for where in ({"dataset": out}, {"dataset": "out", "server": server.address}):
            loader = Loader(**where, **options, global_batch_size=3, timeout=20)
            assert finishing(loader) == [False, False, True]
            assert Loader(**where, state=loader.state_dict()).finished


def test_a_step_that_may_yet_be_the_last_waits_until_that_is_known(tmp_path):
    with half_built(tmp_path) as (out, builder):
        rows = open_dataset(out).info.sources["large"]["train"].tokens // 16
        weights = {"large": rows, "small": 1}  # so that the large one runs out first
        loader = Loader(out, **FOLLOWING, weights=weights, global_batch_size=rows + 1, timeout=1)
        with pytest.raises(UnavailableError, match="enough for 0 steps"):
            next(loader.forever())
        builder.send_signal(signal.SIGCONT)
        assert builder.wait() == 0
    *before, last = finishing(loader)
    assert (set(before), last) == ({False}, True)


def test_a_roll_call_ignores_what_an_earlier_attempt_of_the_job_left():
    store = torch.distributed.HashStore()

    def call(rank, timeout=30):
        roll_call(store, Share(rank, 3), "come", timeout)

    with pytest.raises(UnavailableError, match="rank 0 did not come"):
        call(2, timeout=0.1)
    for rank in (0, 1):  # they were killed as they waited
        _Roll(store, Share(rank, 3), "come").outcome()
    with ThreadPoolExecutor(3) as threads:
        early = [threads.submit(call, rank) for rank in (2, 0)]
        assert not wait(early, timeout=0.5).done
        assert [f.result() for f in (*early, threads.submit(call, 1))] == [None] * 3


_ONE_SKIPS = """
import json, logging, sys, torch, torch.distributed as dist, tokenreel
logging.basicConfig(filename=f"{sys.argv[2]}/log")
dist.init_process_group("gloo")
rank, said = dist.get_rank(), []
loader = tokenreel.Loader(sys.argv[1], seq_len=16, global_batch_size=6, timeout=3)
next(iter(loader))
if rank != 1:
    try:
        loader.amend(weights={"code": 1})
    except tokenreel.UnavailableError as error:
        said.append(str(error))
total = torch.ones(())
dist.all_reduce(total)  # the rank that skipped has been waiting here
said += [int(total), loader.amend(weights={"prose": 1}), loader.state_dict()]
json.dump(said, open(f"{sys.argv[2]}/{rank}.json", "w"))
dist.barrier()
dist.destroy_process_group()
"""


def test_a_rank_that_skips_an_amendment_is_named_and_the_job_can_go_on(mix, tmp_path):
    (tmp_path / "script.py").write_text(_ONE_SKIPS)
    with torchrun(3, tmp_path / "script.py", mix, tmp_path) as job:
        assert job.wait() == 0
    alone = Loader(mix, seq_len=16, global_batch_size=6)
    next(iter(alone))
    after = [3, alone.amend(weights={"prose": 1}), alone.state_dict()]
    said = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert said[1] == after
    for error, *rest in (said[0], said[2]):
        assert error.startswith("rank 1 did not call amend() within 3 s")
        assert rest == after
    assert "waiting for rank 1 to call amend()" in (tmp_path / "log").read_text()
