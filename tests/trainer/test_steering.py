"""Explaining and amending: the cases that the property test does not reach."""

import itertools
import json
import os

import pytest
import torch
from hypothesis import given, settings

import tokenreel
from tests.stream.test_properties import more_runs
from tests.support import build, make_texts, plainly, rows_of, run, torchrun, write_jsonl
from tokenreel import Loader, MismatchError, NotFoundError, UsageError

BASE = {"seq_len": 16, "global_batch_size": 4, "device": "numpy"}


def take(loader, count):
    return list(itertools.islice(loader.forever(), count))


@settings(max_examples=30)
@given(options=more_runs(batch_sizes=(7, 24)))
def test_locate_inverts_explain_with_every_option(mix, options):
    with Loader(mix, **options) as loader:
        batches, places = list(loader.forever()), {}
        for batch in batches:
            rows = loader.explain(batch.step).rows
            assert [(row.source, row.row_id) for row in rows] == rows_of([batch])
            assert [sum(p.tokens for p in row.pieces) for row in rows] == batch.lengths.tolist()
            for row in rows:
                for piece in row.pieces:
                    places.setdefault(piece.document, []).append((batch.step, row.row))
        for source, number in itertools.product(loader.sources, range(2)):
            [found] = loader.locate((source, number))
            assert [(p.step, p.row) for p in found.places] == places.get(found.document, [])


def test_text_and_origins_are_those_of_the_input(tmp_path, gpt2):
    texts = [*make_texts(3000), "bell\a escape\x1b[2J c1\x9b flip\u202e"]
    lines = (json.dumps({"id": f"n{i}", "text": text}) + "\n\n" for i, text in enumerate(texts))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    build(tmp_path / "a.jsonl", tmp_path / "data", tokenizer=gpt2, unit_bytes=100_000)
    options = {"seq_len": 256, "global_batch_size": 3001, "layout": "documents"}
    loader = Loader(tmp_path / "data", **options)
    rows = loader.explain(10**9, world_size=1).rows  # several replies long
    assert [row.row for row in rows] == list(range(3001))
    for row in rows:
        [(document, text)] = [(piece.document, piece.text) for piece in row.pieces]
        number = document.number
        assert (document.id, document.line) == (f"n{number}", 2 * number + 1)
        assert text == texts[number] + "<|endoftext|>"
    assert [found.document.number for found in loader.locate(id="n30")] == [30]
    with pytest.raises(NotFoundError, match=r"come from b\.jsonl, line 1"):
        loader.locate(input="b.jsonl", line=1)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    for more in ((), ("--full",), ("--json",)):
        said = run(
            "explain",
            tmp_path / "data",
            *flags,
            "--step",
            0,
            *more,
            env=None if more else ascii_only,
        ).stdout
        assert "bell\\" in said
        assert not set(said) & set("\a\x1b\x9b\u202e")


def test_a_ramp_regroups_the_same_rows_and_resumes_on_more_ranks(mix):
    ramp = [{"step": 3, "global_batch_size": 8}, {"tokens": 16 * 28, "global_batch_size": 24}]
    loader = Loader(mix, **BASE, schedule=ramp, micro_batch_size=2)
    promised, batches = len(loader), list(loader)
    assert promised == len(batches)
    assert [sum(b.step == step for b in batches) for step in range(7)] == [2, 2, 2, 4, 4, 12, 12]
    assert rows_of(batches) == rows_of(Loader(mix, **BASE))

    wide = Loader(mix, **BASE, schedule=ramp, rank=0, world_size=12)
    with pytest.raises(UsageError, match="12 ranks cannot share a global_batch_size of 4"):
        iter(wide)
    wide.load_state_dict(loader.state_dict())
    assert len(next(iter(wide)).row_ids) == 2


def test_an_amended_batch_size_may_be_given_at_a_restart(mix):
    loader = Loader(mix, **BASE)
    take(loader, 2)
    assert loader.amend(global_batch_size=6) == 2
    again = Loader(mix, **BASE | {"global_batch_size": 6}, rank=1, world_size=3)
    again.load_state_dict(loader.state_dict())
    assert rows_of(take(again, 1)) == rows_of(take(loader, 1))[2:4]
    assert again.state_dict() == loader.state_dict()


def test_amending_inside_a_step_finishes_it_first(mix):
    whole, parts = (Loader(mix, **BASE, micro_batch_size=size) for size in (None, 1))
    first, batches = take(whole, 1), []
    whole.amend(weights={"tiny": 1}, skip=range(1, 3))
    for batch in itertools.islice(parts.forever(), 12):
        batches.append(batch)
        if len(batches) == 2:
            assert parts.amend(weights={"tiny": 1}, skip=range(1, 3)) == 1
    assert rows_of(batches) == rows_of(first + take(whole, 2))
    assert parts.state_dict() == whole.state_dict()


def test_amending_after_an_epochs_last_batch_still_ends_the_loop(mix):
    loader = Loader(mix, **BASE)
    loader.amend(skip=range(3, 5))
    promised, count = len(loader), 0
    for _ in loader:
        count += 1
        if loader.cursor.epoch:
            loader.amend(weights={"code": 1})
    assert count == promised == len(Loader(mix, **BASE)) - 2


def test_amending_twice_at_a_step_changes_nothing(mix):
    loader, states = Loader(mix, **BASE), []
    take(loader, 3)
    for _ in range(2):
        loader.amend(weights={"code": 1}, global_batch_size=8, quarantine=[("code", 1)])
        states.append(loader.state_dict())
    assert states[0] == states[1]


def test_appended_data_joins_an_epoch_whole_and_other_datasets_can_be_added(tmp_path):
    inputs = [write_jsonl(tmp_path / f"{name}.jsonl", make_texts(30, name)) for name in "ab"]
    build(inputs[:1], tmp_path / "data")
    loader = Loader(tmp_path / "data", **BASE, layout="documents")
    before = len(rows_of(loader))
    build(inputs, tmp_path / "data")
    loader.amend(temperature=1)
    ids = sorted(row_id for _, row_id in rows_of(loader))
    assert ids == list(range(len(ids)))
    assert len(ids) > before

    build(inputs[1], tmp_path / "other")
    loader.amend(weights={"more": 1}, sources={"more": f"{tmp_path}/other:default"})
    again = Loader(tmp_path / "data", **BASE, layout="documents", state=loader.state_dict())
    assert plainly(take(again, 3)) == plainly(take(loader, 3))
    assert take(again, 1)[0].sources == ["more"] * 4


@pytest.mark.parametrize("remote", [False, True])
def test_a_refused_change_alters_nothing(mix, server, remote):
    where = {"dataset": "mix", "server": server} if remote else {"dataset": mix}
    loader, untouched = (Loader(**where, **BASE, rank=0, world_size=2) for _ in range(2))
    assert plainly(take(loader, 5)) == plainly(take(untouched, 5))
    for changes, kind, message in (
        ({}, UsageError, "nothing to change"),
        ({"weights": {}}, UsageError, "above zero"),
        ({"weights": {"prse": 1}}, NotFoundError, "Did you mean 'prose'"),
        ({"weights": {"prose": -1}}, UsageError, "finite number"),
        ({"weights": {"x": 1}, "sources": {"x": "code"}}, UsageError, "would repeat its rows"),
        ({"global_batch_size": 5}, UsageError, "2 ranks cannot share"),
        ({"global_batch_size": 0}, UsageError, "global_batch_size"),
        ({"skip": range(2, 9)}, UsageError, "starts at step 5 or later"),
        ({"skip": (6, 9)}, UsageError, "Give a range"),
        ({"quarantine": [("code", 999)]}, NotFoundError, "no document 999"),
        ({"quarantine": ["code:1"]}, NotFoundError, "have the id 'code:1'"),
        ({"quarantine": 7.5}, UsageError, "does not name a document"),
        ({"step": 4, "global_batch_size": 8}, UsageError, "5 or more"),
    ):
        with pytest.raises(kind, match=message):
            loader.amend(**changes)
    assert plainly(take(loader, 5)) == plainly(take(untouched, 5))
    assert loader.state_dict() == untouched.state_dict()


@pytest.mark.parametrize("remote", [False, True])
def test_changes_that_would_lose_rows_or_do_nothing_are_refused(mix, server, remote):
    where = {"dataset": "mix", "server": server} if remote else {"dataset": mix}
    loader = Loader(**where, **BASE)
    loader.amend(skip=range(6, 8))
    with pytest.raises(UsageError, match="lose their neighbours"):
        loader.amend(global_batch_size=16)
    loader.amend(global_batch_size=8)
    assert [batch.step for batch in take(loader, 4)] == [0, 1, 2, 4]
    with pytest.raises(UsageError, match="would repeat its rows"):
        loader.amend(
            weights={"z": 1}, sources={"z": "mix:code" if remote else f"{mix}/../mix:code"}
        )

    held_out = Loader(**where, **BASE, split="validation")
    list(held_out)
    with pytest.raises(UsageError, match="seek"):
        held_out.amend(quarantine=[("code", 0)])
    listed = Loader(**where, **BASE, row_ids=[("code", 3)]).state_dict()
    with pytest.raises(UsageError, match="only their hash"):
        Loader(**where, state=listed)


def test_a_dataset_that_was_added_may_move(mix, tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(30)), tmp_path / "old")
    loader = Loader(mix, **BASE, weights={"code": 1})
    loader.amend(weights={"z": 1}, sources={"z": f"{tmp_path}/old:default"})
    state, expected = loader.state_dict(), plainly(take(loader, 3))
    (tmp_path / "old").rename(tmp_path / "new")
    sources = {"code": "code", "z": f"{tmp_path}/new:default"}
    again = Loader(mix, **BASE, weights={"code": 1}, sources=sources, state=state)
    assert plainly(take(again, 3)) == expected


class Marker:
    def __reduce__(self):
        return open, ("ran", "w")


def test_the_commands_read_and_change_saved_states(mix, server, tmp_path):
    loader = Loader(mix, **BASE)
    take(loader, 5)
    (tmp_path / "a.json").write_text(json.dumps({"kept": 1, "data": [loader.state_dict()]}))
    torch.save(
        {"model": torch.nn.Linear(2, 2), "x": Marker(), "d": loader.state_dict()}, tmp_path / "b.pt"
    )

    def command(name, *flags, **options):
        return run(name, "mix", "--server", server, *flags, cwd=tmp_path, **options)

    assert command("digest", "--state", "b.pt").stdout.strip() == f"{loader.digest(range(5)):016x}"
    assert not (tmp_path / "ran").exists()
    assert "call loader.amend()" in command("amend", "--state=b.pt", "--skip=7:9", ok=False).stderr

    flags = "--weights=code=1,tiny=2", "--global-batch-size=6", "--skip=7:9", "--quarantine=code:3"
    assert "from step 5 on" in command("amend", "--state", "a.json", *flags).stdout
    changes = {"skip": range(7, 9), "quarantine": [("code", 3)]}
    loader.amend(weights={"code": 1, "tiny": 2}, global_batch_size=6, **changes)
    assert json.loads((tmp_path / "a.json").read_text()) == {
        "kept": 1,
        "data": [loader.state_dict()],
    }
    told = run("plan", mix, "--state", tmp_path / "a.json", "--max-steps", 12, "--json").stdout
    assert json.loads(told)["rows"] == 5 * 4 + 5 * 6
    wrong = command("explain", "--state", "a.json", "--step", 0, "--seq-len", 8, ok=False)
    assert "seq_len was 16" in wrong.stderr


def test_a_followed_run_can_be_amended_once_its_build_is_finished(mix):
    options = BASE | {"follow": True, "weights": {"code": 1}}
    loader = Loader(mix, **options)
    take(loader, 3)
    loader.amend(weights={"code": 1, "prose": 1})
    again = Loader(mix, **options)
    again.load_state_dict(loader.state_dict())
    assert plainly(take(again, 90)) == plainly(take(loader, 90))


_RANKS = """
import json, sys, weakref, torch.distributed as dist, tokenreel
dist.init_process_group("gloo")
rank, said, kept = dist.get_rank(), [], []
group = weakref.ref(dist.group.WORLD)
loader = tokenreel.Loader(sys.argv[1], seq_len=16, global_batch_size=4)
next(iter(loader))
for changes in (
    {"weights": {"code": 1, "prose": 1 + rank}},
    {"skip": range(5, 7) if rank else "5:7"},
    {"weights": {"missing": 1}},
    {"weights": {"code": 1}},
):
    try:
        said.append(loader.amend(**changes))
    except tokenreel.TokenreelError as error:
        said.append(type(error).__name__)
        kept.append(error)
json.dump([said, loader.state_dict()], open(f"{sys.argv[2]}/{rank}.json", "w"))
dist.barrier()
dist.destroy_process_group()
assert group() is None, "the errors keep the group, whose threads can abort the exit"
"""


def test_ranks_that_disagree_all_get_an_error(mix, tmp_path):
    (tmp_path / "script.py").write_text(_RANKS)
    with torchrun(2, tmp_path / "script.py", mix, tmp_path) as process:
        assert process.wait() == 0
    alone = tokenreel.Loader(mix, **BASE)
    take(alone, 1)
    alone.amend(weights={"code": 1})
    errors = [MismatchError.__name__, MismatchError.__name__, NotFoundError.__name__]
    for rank in range(2):
        saved = json.loads((tmp_path / f"{rank}.json").read_text())
        assert saved == [[*errors, 1], alone.state_dict()]
