"""The reference trainer, alone and under torchrun."""

import itertools
import json
import math
import os
import signal
import subprocess
from statistics import fmean

import pytest
import torch

from tests.support import children, run, torchrun, wait_until
from tokenreel import Loader, UsageError
from tokenreel.trainer.reference.checkpoint import RunFolder
from tokenreel.trainer.reference.model import Model, Shape, token_losses

SMALL = ["--dim", "16", "--layers", "1", "--heads", "2", "--seq-len", "32", "--device", "cpu"]


def metrics(out):
    path = out / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_two_ranks_killed_and_resumed_have_bit_identical_losses(server, tmp_path):
    def train(out):
        options = (
            "--server",
            server,
            "--max-steps",
            150,
            "--checkpoint-every",
            7,
            "--micro-batch-size",
            2,
        )
        return torchrun(
            2,
            "-m",
            "tokenreel",
            "train",
            "mix",
            *SMALL,
            *options,
            "--out",
            tmp_path / out,
            stderr=subprocess.PIPE,
        )

    with train("whole") as process:
        log = process.communicate()[1]
    assert process.returncode == 0, log
    assert "tokens/s" in log
    assert "waiting for data" in log

    with train("killed") as process:
        wait_until(lambda: len(metrics(tmp_path / "killed")) > 17, 120)
        for pid in (process.pid, *children(process)):
            os.kill(pid, signal.SIGKILL)
    assert len(metrics(tmp_path / "killed")) < 150
    with train("killed") as process:
        assert "resumed at step" in process.communicate()[1]

    whole, resumed = (
        [(m["step"], m["loss"], m.get("validation_loss")) for m in metrics(tmp_path / out)]
        for out in ("whole", "killed")
    )
    assert whole == resumed
    assert [step for step, _, _ in whole] == list(range(150))
    assert whole[-1][1] < whole[0][1] - 2


def test_losses_are_finite_on_filler_and_the_same_at_any_world_size(mix, tmp_path):
    command = [
        "train",
        mix,
        *SMALL,
        "--layout",
        "documents",
        "--document-mask",
        "--max-steps",
        4,
        "--global-batch-size",
        48,
        "--validation-rows",
        25,
    ]
    run(*command, "--out", tmp_path / "one")
    more = "--micro-batch-size", 1, "--out", tmp_path / "three"
    with torchrun(3, "-m", "tokenreel", *command, *more, stderr=subprocess.PIPE) as process:
        assert "unused" not in process.communicate()[1]
    assert process.returncode == 0
    for one, three in zip(metrics(tmp_path / "one"), metrics(tmp_path / "three"), strict=True):
        assert math.isfinite(one["loss"])
        assert three["loss"] == pytest.approx(one["loss"], rel=1e-4)
    assert list(one["validation_by_source"]) == ["code", "prose", "tiny"]
    for key in ("validation_loss", "validation_by_source", "bits_per_byte_by_source"):
        assert three[key] == pytest.approx(one[key], rel=1e-4)

    said = run(*command, "--out", tmp_path / "one", "--seq-len", 64, ok=False).stderr
    assert "seq_len was 32 in the checkpoint and is 64 now" in said
    assert len(metrics(tmp_path / "one")) == 4


_WATCHING_THE_GROUP = """
import weakref, tokenreel.cli, torch.distributed as dist
def destroy(as_usual=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    as_usual()
    print("kept" if group() else "freed")
dist.destroy_process_group = destroy
tokenreel.cli.main()
"""


def test_the_process_group_is_freed_before_its_threads_can_abort_the_exit(mix, tmp_path):
    (tmp_path / "script.py").write_text(_WATCHING_THE_GROUP)
    command = "train", mix, *SMALL, "--max-steps", 2, "--out", tmp_path / "run"
    with torchrun(2, tmp_path / "script.py", *command, stdout=subprocess.PIPE) as job:
        assert job.communicate()[0].count("freed") == 2
    assert job.returncode == 0


DISAGREE = """
import sys, torch.distributed as dist, tokenreel
dist.init_process_group("gloo")
rank = dist.get_rank()
for options, step in (
    ({"seed": rank}, 0),
    ({}, rank),
    ({"micro_batch_size": rank + 1}, 0),
    ({"rank": 0, "world_size": 2}, 0),
    ({"allow_unfinished": True}, 0),
):
    loader = tokenreel.Loader(sys.argv[1], seq_len=16, global_batch_size=4, **options)
    batches = iter(loader)
    loader.seek(step=step)
    try: said = len(next(batches).row_ids)
    except tokenreel.MismatchError as error: said = error
    with open(f"{sys.argv[2]}/{rank}", "a") as file: print(said, file=file)
dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_compare_plans_before_step_0(mix, tmp_path):
    (tmp_path / "script.py").write_text(DISAGREE)
    with torchrun(2, tmp_path / "script.py", mix, tmp_path) as process:
        assert process.wait() == 0
    seed, cursor, micro, same_rank, agreed = (tmp_path / "0").read_text().splitlines()
    assert "seed is 0 on rank 0 and 1 on rank 1" in seed
    assert "cursor is (0, 0, 0) on rank 0 and (0, 0, 4) on rank 1" in cursor
    assert "micro_batch_size is 1 on rank 0 and 2" in micro
    assert "same rank" in same_rank
    assert agreed == "2"
    assert (tmp_path / "1").read_text() == (tmp_path / "0").read_text()


@pytest.mark.parametrize("layout", ["packed", "bestfit"])
@pytest.mark.parametrize(("shift", "flatten"), [(False, False), (True, False), (False, True)])
def test_a_documents_loss_in_a_packed_row_equals_its_loss_alone(mix, layout, shift, flatten):
    torch.manual_seed(0)
    model = Model(Shape(261, 32, 2, 2)).double().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.5)  # large enough for attention to matter
    options = {"layout": layout, "shift": shift, "flatten": flatten, "document_mask": True}
    batch = next(iter(Loader(mix, seq_len=96, global_batch_size=6, **options)))
    packed, scored = (result.flatten() for result in token_losses(model, batch))
    leaky = token_losses(model, {k: v for k, v in batch.items() if k != "position_ids"})[
        0
    ].flatten()
    assert scored.sum() == batch.loss_tokens

    tokens, starts = batch["input_ids"].flatten(), (batch["position_ids"].flatten() == 0).nonzero()
    leaks = 0
    for where in torch.arange(len(tokens)).tensor_split(starts.flatten()[1:]):
        if scored[where].any():
            alone = token_losses(
                model, {"input_ids": tokens[where][None], "labels": tokens[where][None]}
            )[0][0, :-1]
            torch.testing.assert_close(packed[where][:-1], alone, rtol=1e-4, atol=1e-4)
            leaks += not torch.allclose(leaky[where][:-1], alone, atol=1e-2)
    assert leaks > 2


def test_validation_loss_is_the_mean_over_real_tokens_even_when_sources_run_out(mix, tmp_path):
    run("train", mix, *SMALL, "--layout", "documents", "--on-exhausted", "stop", "--out", tmp_path)
    saved = torch.load(tmp_path / "checkpoint.pt")
    model = Model(Shape(**saved["shape"])).requires_grad_(False)
    model.load_state_dict(saved["model"])
    losses, bits = {}, {}
    options = {"seq_len": 32, "global_batch_size": 1, "layout": "documents", "pad_multiple": 1}
    for batch in Loader(mix, split="validation", **options):
        [row], [source] = batch["input_ids"], batch.sources
        each = torch.nn.functional.cross_entropy(
            model(row[None])[0, :-1], row[1:], reduction="none"
        )
        losses.setdefault(source, []).extend(each.tolist())
        is_byte = row[1:] < 256  # the rest of the `bytes` tokenizer is special
        bits.setdefault(source, []).extend((each[is_byte] / math.log(2)).tolist())
    last = metrics(tmp_path)[-1]
    assert last["validation_by_source"] == pytest.approx(
        {name: fmean(v) for name, v in losses.items()}, rel=1e-5
    )
    assert last["bits_per_byte_by_source"] == pytest.approx(
        {name: fmean(v) for name, v in bits.items()}, rel=1e-5
    )
    assert last["validation_loss"] == pytest.approx(
        fmean(itertools.chain(*losses.values())), rel=1e-5
    )


def test_a_run_folder_is_not_shared(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"accuracy": 0.9}\n')
    folder = RunFolder(tmp_path, writes=True, kept=0)
    with pytest.raises(UsageError, match="another trainer"):
        RunFolder(tmp_path, writes=True, kept=0)
    with pytest.raises(UsageError, match="another program's"):
        folder.rewind(0)
