import itertools
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import tokenreel
from tests.support import EOS, build, plainly, rows_of, wait_until, write_jsonl
from tokenreel import Cursor, Loader, MismatchError, NotFoundError, Settings, UsageError

BASE = {"seq_len": 16, "global_batch_size": 8}


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten rows of four tokens, and one token more. Token i is the letter chr(65 + i)."""
    top = tmp_path_factory.mktemp("ten")
    build(write_jsonl(top / "a.jsonl", ["".join(map(chr, range(65, 105)))]), top / "ten")
    return lambda **options: Loader(
        top / "ten", **{"seq_len": 4, "global_batch_size": 4, "shuffle": "none"} | options
    )


def ids(batches):
    return [batch.row_ids.tolist() for batch in batches]


def test_the_three_ends_of_an_epoch(ten):
    partial, drop, carry = (ten(epoch_end=end) for end in ("partial", "drop", "carry"))
    whole = [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [(len(x), x.epoch_rows) for x in (partial, drop, carry)] == [(3, 10), (2, 8), (3, 12)]
    assert ids(partial) == ids(partial) == [*whole, [8, 9]]
    assert ids(drop) == ids(drop) == whole
    assert ids(carry) == [*whole, [8, 9, 0, 1]]
    assert (carry.cursor, len(carry), ids(carry)) == ((0, 1, 2), 2, [[2, 3, 4, 5], [6, 7, 8, 9]])
    assert partial.cursor == drop.cursor == carry.cursor == Cursor(seed=0, epoch=2, offset=0)


def test_labels_are_a_copy_and_targets_are_the_next_tokens(ten):
    batch = next(iter(ten()))
    assert list(batch) == ["input_ids", "labels"]
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
    batch["labels"][0, 0] = -100
    assert batch["input_ids"][0].tolist() == list(b"ABCD")
    *_, last = ten(shift=True)
    assert list(last) == ["input_ids", "targets"]
    assert last["input_ids"][-1].tolist() == list(b"efgh")
    assert last["targets"][-1].tolist() == [*b"fgh", EOS]


@pytest.mark.parametrize("layout", ["packed", "documents", "bestfit"])
@pytest.mark.parametrize("options", [{}, {"shift": True, "document_mask": True, "flatten": True}])
def test_a_rank_without_rows_gets_a_masked_filler(mix, layout, options):
    options = options | {
        "sources": ["tiny"],
        "seq_len": 64,
        "global_batch_size": 32,
        "layout": layout,
    }
    [batch] = Loader(mix, **options, rank=0, world_size=32)
    assert (batch.row_ids.tolist(), batch.sources, batch.loss_tokens) == ([-1], [None], 0)
    assert len(batch["input_ids"]) == 1
    assert (batch.get("labels", batch.get("targets")) == -100).all()


def test_a_short_step_keeps_its_micro_batches_and_state_is_the_steps_start(ten):
    loader, seen = ten(global_batch_size=8, micro_batch_size=2, rank=1, world_size=2), []
    assert len(loader) == 4
    for batch in loader:
        state = loader.state_dict()
        seen.append(
            (batch.row_ids.tolist(), batch.step, batch.ends_step, state["epoch"], state["offset"])
        )
    assert seen == [
        ([4, 5], 0, False, 0, 0),
        ([6, 7], 0, True, 0, 8),
        ([9], 1, False, 0, 8),
        ([-1], 1, True, 1, 0),
    ]


def test_seek(ten):
    loader = ten(shuffle="full")
    batches = plainly(itertools.islice(loader.forever(), 12))
    for place, step in (
        ({"step": 7}, 7),
        ({"epoch": 3, "offset": 4}, 10),
        ({"epoch": 0, "offset": 10}, 3),
    ):
        loader.seek(**place)
        assert plainly([next(iter(loader))]) == [batches[step]]
    loader.seek(step=10**12)
    assert next(iter(loader)).cursor == (0, 10**12 // 3, 4)
    for place, message in (
        ({"offset": 5}, "inside a step. Use epoch .* offset 4"),
        ({"offset": 11}, "one has 10 rows"),
        ({"step": -1}, "0 or more"),
        ({"step": 2**62}, "no step"),
        ({"step": 1, "epoch": 1}, "either"),
    ):
        with pytest.raises(UsageError, match=message):
            loader.seek(**place)


def test_the_order_depends_on_the_seed_and_epoch_but_not_on_batch_size_or_run_length(mix):
    def order(epoch=0, **options):
        return list(Loader(mix, **BASE | options).row_ids(epoch))

    assert order() == order(global_batch_size=5)
    assert order()[:24] == order(max_steps=3)
    assert len({tuple(rows) for rows in (order(), order(seed=1), order(1), order(1, seed=1))}) == 4
    assert sorted(order()) == sorted(order(1, seed=1)) == sorted(set(order()))


@pytest.mark.parametrize(
    ("key", "value", "saved"),
    [
        ("seq_len", 32, 16),
        ("seed", 1, 0),
        ("split", "validation", "train"),
        ("layout", "bestfit", "packed"),
        ("shift", True, False),
        ("shuffle", "block", "full"),
        ("weights", {"prose": 1.0, "code": 2.0}, None),
        ("global_batch_size", 4, 8),
        ("epoch_end", "drop", "partial"),
        ("sources", ["prose"], None),
        ("on_exhausted", "stop", "repeat"),
    ],
)
def test_a_changed_setting_is_refused_with_both_values(mix, key, value, saved):
    state, loader = Loader(mix, **BASE).state_dict(), Loader(mix, **BASE | {key: value})
    before = loader.state_dict()
    with pytest.raises(
        MismatchError, match=f"{key} was {saved!r} in the checkpoint and is"
    ) as error:
        loader.load_state_dict(state)
    written = json.dumps(value).replace(".0", "") if isinstance(value, dict | list) else repr(value)
    assert f"and is {written} now" in str(error.value)
    assert loader.state_dict() == before


def test_changed_data_is_refused_even_at_the_same_size_but_a_moved_dataset_is_fine(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", ["a" * 99]), tmp_path / "out")
    state = Loader(tmp_path / "out", **BASE).state_dict()
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    Loader(tmp_path / "moved", **BASE).load_state_dict(state)
    build(write_jsonl(tmp_path / "a.jsonl", ["b" * 99]), tmp_path / "out", force=True)
    with pytest.raises(MismatchError, match="cannot resume: the data of source 'default'"):
        Loader(tmp_path / "out", **BASE).load_state_dict(state)


def test_state_is_small_plain_and_the_same_on_every_rank(mix, tmp_path):
    states = [
        Loader(mix, **BASE, weights={"prose": 0.7, "code": 0.3}, rank=r, world_size=2).state_dict()
        for r in (0, 1)
    ]
    assert states[0] == states[1]
    assert {type(value) for value in states[0].values()} == {int, str}
    assert len(json.dumps(states[0])) < 2000
    loader = Loader(mix, **BASE, weights={"code": 3, "prose": 7})  # the same weights, spelled anew
    loader.load_state_dict(states[0])
    for wrong in ({}, None, {"loader": states[0]}, states[0] | {"plan": "{}"}):
        with pytest.raises(UsageError, match="not the result of"):
            loader.load_state_dict(wrong)
    with pytest.raises(MismatchError, match="Upgrade"):
        loader.load_state_dict(states[0] | {"format": 2})


def test_settings_can_be_a_value_or_a_file(mix, tmp_path):
    (tmp_path / "run.yaml").write_text("seq_len: 16\nglobal_batch_size: 4\nseed: 3")
    loaders = (
        Loader(mix, seq_len=np.int64(16), global_batch_size=8, seed=3),
        Loader(mix, settings=Settings(**BASE, seed=3)),
        Loader(mix, settings=tmp_path / "run.yaml", global_batch_size=8),
    )
    assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sequence_len": 4}, UsageError, "Did you mean 'seq_len'"),
        ({"seq_len": 0}, UsageError, "seq_len"),
        ({"layout": "best_fit"}, UsageError, "Did you mean 'bestfit'"),
        ({"rank": 0, "world_size": 3}, UsageError, "cannot share .* such as 9"),
        ({"rank": 2, "world_size": 2}, UsageError, "does not exist"),
        ({"world_size": 2}, UsageError, "both `rank` and `world_size`"),
        ({"micro_batch_size": 3}, UsageError, "divisor of 8"),
        ({"split": "val"}, NotFoundError, "no split 'val'"),
        ({"split": "test"}, NotFoundError, "no test documents.*--test"),
        ({"weights": {"proze": 1}}, NotFoundError, "'proze'.*Did you mean 'prose'"),
        ({"sources": ["proze"]}, NotFoundError, "'proze'.*Did you mean 'prose'"),
        ({"schedule": [{"step": 9, "weights": {"cod": 1}}]}, NotFoundError, "'cod'"),
        ({"weights": {"prose": -1}}, UsageError, "weight of source 'prose' is -1"),
        ({"weights": {"prose": float("nan")}}, UsageError, "weight of source 'prose' is nan"),
        ({"seq_len": 700}, UsageError, "source 'tiny' has .* too few for one row"),
        ({"global_batch_size": 9999, "epoch_end": "drop"}, UsageError, "would drop them all"),
        ({"bucket_steps": 4}, UsageError, "layout='documents'"),
        ({"follow": True, "shuffle": "full"}, UsageError, "shuffle='window'"),
        ({"row_ids": [1]}, UsageError, r"\(source, id\) pairs"),
        ({"row_ids": [("tiny", 999)]}, UsageError, "no row 999"),
        ({"device": "cuda:99"}, UsageError, "cannot use device"),
    ],
)
def test_mistakes_are_named_before_step_0(mix, server, remote, options, error, message):
    with pytest.raises(error, match=message):
        Loader("mix" if remote else mix, server=server if remote else None, **BASE | options)


def test_the_rank_comes_from_the_environment_and_an_unknown_one_is_refused(ten, monkeypatch):
    early = ten()
    monkeypatch.setenv("SLURM_NTASKS", "2")
    with pytest.raises(UsageError, match="every task would read the same rows"):
        ten()
    assert ids(ten(rank=1, world_size=2))[0] == [2, 3]
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="Set both"):
        ten()
    monkeypatch.setenv("RANK", "3")
    assert ids(ten())[0] == [3]
    with pytest.raises(UsageError, match="made as rank 0 of 1"):
        iter(early)


def test_it_logs_once_what_it_will_read_and_warns_of_repeats(mix, caplog):
    caplog.set_level(logging.INFO, "tokenreel")
    loader = Loader(mix, **BASE, weights={"prose": 1, "tiny": 1})
    rows = rows_of(loader)
    list(loader)
    [record] = caplog.records
    drawn = [row_id for source, row_id in rows if source == "tiny"]
    assert (
        f"tiny: {len(set(drawn))} rows, {len(drawn) / len(set(drawn)):.3g} passes" in record.message
    )
    assert record.levelname == "WARNING"


def prefetchers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("tokenreel-")}


@pytest.mark.parametrize("remote", [False, True])
def test_it_reads_ahead_and_leaves_no_thread_when_closed_or_dropped(mix, server, remote):
    before = prefetchers()
    loaders = [
        Loader("mix" if remote else mix, server=server if remote else None, **BASE)
        for _ in range(2)
    ]
    for index in range(2):
        next(iter(loaders[index]))
    wait_until(lambda: loaders[0]._delivery.prefetcher._reading._held > 1)
    assert loaders[0].step == 1
    loaders[0].close()
    del loaders[1]
    wait_until(lambda: prefetchers() <= before)
    with pytest.raises(UsageError, match="closed"):
        next(iter(loaders[0]))


MISUSE = """
import os, sys, torch, tokenreel
def make(): return tokenreel.Loader(sys.argv[1], seq_len=16, global_batch_size=8)
loader = make()
batches = iter(loader)
next(batches)

class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, get): self.get = get
    def __iter__(self): return iter(self.get())

for dataset in (loader, Wrapped(lambda: loader), Wrapped(lambda: batches), Wrapped(make)):
    workers = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    try: print("yielded", next(iter(workers)))
    except tokenreel.UsageError as error:
        print("refused" if "repeat the same rows" in str(error) else error)
print(next(batches).step)
"""


def test_dataloader_workers_forks_and_copies_are_refused(mix):
    result = subprocess.run([sys.executable, "-c", MISUSE, mix], capture_output=True, text=True)
    assert result.stdout.split() == [*["refused"] * 4, "1"], result.stderr
    with pytest.raises(UsageError, match="state_dict"):
        pickle.dumps(Loader(mix, **BASE))


def test_importing_is_light_and_numpy_output_needs_no_torch(mix):
    script = """
import sys, tokenreel
assert not {"numpy", "grpc", "torch", "msgspec"} & set(sys.modules)
batch = next(iter(tokenreel.Loader(sys.argv[1], seq_len=4, global_batch_size=1, device="numpy")))
assert not {"grpc", "torch", "tokenizers"} & set(sys.modules)
print(type(batch["input_ids"]).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script, os.fspath(mix)]) == b"ndarray\n"
    assert all(getattr(tokenreel, name) for name in tokenreel.__all__)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_batches_equal_cpu_batches(mix):
    batches = list(Loader(mix, **BASE, device="cuda"))
    assert all(batch["input_ids"].is_cuda for batch in batches)
    assert plainly(batches) == plainly(Loader(mix, **BASE))


def test_an_iterator_made_before_a_resume_follows_it(ten):
    loader = ten()
    batches = iter(loader)
    next(batches)
    loader.seek(epoch=2, offset=4)
    assert [batch.step for batch in batches] == [7, 8]


def test_the_summary_is_shown_when_logging_is_not_set_up(mix):
    script = "import sys, tokenreel; next(iter(tokenreel.Loader(sys.argv[1], **eval(sys.argv[2]))))"
    command = [sys.executable, "-c", script, mix, repr(BASE | {"device": "numpy"})]
    assert "1 passes an epoch" in subprocess.run(command, capture_output=True, text=True).stderr


def test_it_warns_if_the_sources_run_out_before_the_schedule_does(mix, caplog):
    schedule = [{"step": 20, "weights": {"prose": 1}}]
    loader = Loader(mix, **BASE, on_exhausted="renormalize", weights={"tiny": 1}, schedule=schedule)
    steps = len(list(loader.forever()))
    assert loader.finished
    assert f"after {steps} steps, before the change at step 20" in caplog.text
