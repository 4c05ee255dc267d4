"""`loader.steps()`: the loss of a step is divided by the targets of all its ranks."""

import itertools
import json

import pytest
import torch
from hypothesis import given, settings

from tests.stream.test_properties import more_runs
from tests.support import PROJECT, plainly, rows_of, run, torchrun
from tests.trainer.gradients import QUARANTINE, RUNS, assert_same, make_model, trained_alone
from tokenreel import Loader, UsageError

BASE = {"seq_len": 16, "global_batch_size": 4, "device": "numpy"}

_RANKS = """
import os, sys, torch, torch.distributed as dist, tokenreel
from tests.trainer.gradients import *
dist.init_process_group("gloo")
reductions, all_reduce, results = [], dist.all_reduce, {}
dist.all_reduce = lambda *arguments, **options: reductions.append(all_reduce(*arguments, **options))
for name, options in RUNS.items():
    for quarantine in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(make_model())
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        loader = tokenreel.Loader(sys.argv[1], **options, micro_batch_size=1)
        if quarantine:
            loader.amend(quarantine=QUARANTINE)
        reductions.clear()
        sizes, fillers = [], 0
        for step in loader.steps():
            for batch in step:
                (summed_loss(model(batch["input_ids"]), batch) * step.loss_scale).backward()
                fillers += batch.sources == [None]
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(len(step))
        results[name, quarantine] = flat(model.parameters()), sizes, fillers, len(reductions)
torch.save(results, f"{sys.argv[2]}/{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # torch still has the group, whose threads can abort an ordinary exit
"""


def test_two_ranks_get_the_gradient_of_one_process(mix, tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(PROJECT)!r})\n{_RANKS}")
    with torchrun(2, tmp_path / "script.py", mix, tmp_path) as job:
        assert job.wait() == 0
    results = torch.load(tmp_path / "0.pt")
    assert len(results) == 8
    for (name, quarantine), (weights, sizes, fillers, reductions) in results.items():
        held = QUARANTINE * quarantine
        assert_same(weights, trained_alone(mix, RUNS[name], make_model(), quarantine=held))
        assert (sizes[:2], bool(fillers)) == ([2, 4], True), name
        arithmetic = name == "packed" and not quarantine
        assert reductions == (0 if arithmetic else len(sizes))


@settings(max_examples=40)
@given(options=more_runs(batch_sizes=(24,)))
def test_without_a_process_group_the_backend_counts(mix, server, options):
    def amended(dataset, **more):
        loader = Loader(dataset, **options | more | {"mask_repeats": options["seq_len"] == 64})
        if options["seed"] == 1:
            loader.amend(quarantine=[(loader.sources[0], 0)])
        return loader

    with amended(mix) as alone:
        key, first = ("targets", 0) if options["shift"] else ("labels", 1)
        batches = alone.forever() if alone.settings.split == "train" else alone
        expected = [(b.step, (b[key][:, first:] != -100).sum()) for b in batches]
    for dataset, address in ((mix, None), ("mix", server)):
        with amended(dataset, server=address, rank=2, world_size=3, micro_batch_size=4) as loader:
            steps = list(loader.steps())
        assert [(step.number, step.loss_tokens) for step in steps] == expected
        assert [s.loss_scale for s in steps] == [3 / n if n else 0 for _, n in expected]


def test_the_counts_follow_a_skip_and_a_quarantine_in_mid_run(mix):
    alone, ranked = (Loader(mix, **BASE, rank=0, world_size=n, max_steps=12) for n in (1, 2))
    counts = []
    for loader in (alone, ranked):
        counts.append([])
        for step in loader.steps():
            if step.number in (2, 7):
                some = [("prose", number) for number in range(step.number * 5)]
                after = step.number + 1
                assert loader.amend(skip=range(after, after + 2), quarantine=some) == after
            counts[-1].append((step.number, step.loss_tokens))
    assert counts[0] == counts[1]
    assert [number for number, _ in counts[0]] == [0, 1, 2, 5, 6, 7, 10, 11]
    assert len({count for _, count in counts[0]}) > 2


def test_steps_have_the_batches_and_states_of_forever(mix):
    stepping, plain = (Loader(mix, **BASE, micro_batch_size=2, max_steps=70) for _ in range(2))
    batches = plain.forever()
    for step in stepping.steps():
        assert stepping.step == step.number
        for batch in step:
            assert plainly([batch]) == plainly([next(batches)])
            assert stepping.state_dict() == plain.state_dict()
            assert batch.loss_scale == step.loss_scale
    assert (stepping.finished, stepping.cursor.epoch) == (True, 1)


def test_a_step_may_be_left_kept_or_gone_through_twice(mix):
    loader = Loader(mix, **BASE, micro_batch_size=2)
    expected = rows_of(itertools.islice(Loader(mix, **BASE), 4))
    steps = loader.steps()
    kept, left, twice = next(steps), next(steps), next(steps)
    assert rows_of(twice) == rows_of(twice) == expected[8:12]
    assert rows_of(kept) + rows_of(left) == expected[:8]
    assert loader.step == 3
    next(iter(next(steps)))
    assert rows_of(next(loader.steps())) == expected[12:]  # a step comes whole, or not at all
    loader.seek(step=1)
    assert next(steps).number == 1


def test_a_step_with_no_targets_has_a_scale_of_zero(mix):
    loader = Loader(mix, **BASE, sources=["tiny"])
    documents = loader.info.sources["tiny"]["train"].documents
    loader.amend(quarantine=[("tiny", number) for number in range(documents)])
    step = next(loader.steps())
    assert (step.loss_tokens, step.loss_scale) == (0, 0)


def test_held_out_has_the_runs_shape_and_none_of_its_mix(mix, tmp_path, caplog):
    shape = {"seq_len": 16, "global_batch_size": 4, "layout": "documents", "shift": True}
    schedule = [{"step": 1, "weights": {"code": 1}}]
    training = shape | {"weights": {"tiny": 9, "prose": 1}, "schedule": schedule, "crop": 3}
    (tmp_path / "train.yaml").write_text(json.dumps(training | {"shuffle": "block"}))
    loader = Loader(mix, settings=tmp_path / "train.yaml", max_steps=2, micro_batch_size=2)
    expected = Loader(mix, **shape, split="validation", micro_batch_size=2)
    assert plainly(loader.held_out("validation")) == plainly(expected)
    assert len(rows_of(loader.held_out(max_rows=5))) == 5
    assert "held_out" not in caplog.text
    Loader(mix, settings=tmp_path / "train.yaml", split="validation")
    assert "with the weights and schedule of the training settings" in caplog.text
    assert "loader.held_out('validation')" in caplog.text
    with pytest.raises(UsageError, match="validation and test"):
        loader.held_out("train")
    said = run("plan", mix, "--settings", tmp_path / "train.yaml", "--split", "validation").stderr
    assert "with the weights and schedule of the training settings" in said


def test_the_steps_of_a_held_out_split_are_one_epoch_each_time(mix):
    validation = Loader(mix, seq_len=16, global_batch_size=4, layout="bestfit").held_out()
    expected = [batch.loss_tokens for batch in validation]
    for _ in range(2):
        assert [step.loss_tokens for step in validation.steps()] == expected
    with pytest.raises(AttributeError, match=r"from loader\.steps"):
        _ = next(iter(validation)).loss_scale


def test_held_out_has_the_sources_that_were_added(mix, root):
    loader = Loader(mix, **BASE, sources={"a": "code"})
    loader.amend(weights={"a": 1, "b": 1}, sources={"b": f"{root}/mix:prose"})
    assert loader.held_out().sources == ["a", "b"]
