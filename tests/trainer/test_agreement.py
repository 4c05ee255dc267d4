"""Ranks under torch.distributed: what they agree on, and one that skips a collective call."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import Service, build, faulty, make_texts, torchrun, write_jsonl
from tokenreel import Loader, UnavailableError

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


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("epoch_end", ["partial", "drop"])
def test_the_last_step_waits_until_it_is_known_to_be_the_last(tmp_path, epoch_end, remote):
    """The small source ends the run, after whole steps, while the large one is still built."""
    sources = {
        "large": {"inputs": str(write_jsonl(tmp_path / "large.jsonl", make_texts(400)))},
        "small": {"inputs": str(write_jsonl(tmp_path / "small.jsonl", ["x" * (16 * 4 - 1)]))},
    }
    recipe = {"tokenizer": "bytes", "unit_bytes": 512, "sources": sources}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    out = tmp_path / "root" / "out"
    command = "build", "--recipe", tmp_path / "recipe.json", "--workers", "1", "--out", out
    options = FOLLOWING | {"weights": {"large": 1, "small": 1}, "epoch_end": epoch_end}
    with faulty(out, "freeze", "link:9", *command, stderr=subprocess.DEVNULL) as builder:
        assert os.WIFSTOPPED(os.waitpid(builder.pid, os.WUNTRACED)[1])
        with Service("serve", out.parent) as server:
            where = {"dataset": "out", "server": server.address} if remote else {"dataset": out}
            early = Loader(**where, **options, global_batch_size=3, timeout=1)
            finished = []
            with pytest.raises(UnavailableError, match="the build has made"):
                finished.extend(early.finished for _ in early.forever())
            builder.send_signal(signal.SIGCONT)
            assert builder.wait() == 0
            finished.extend(early.finished for _ in early.forever())
    assert finished == [False, False, True]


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
