"""Changes of length, against the slow reference, and with everything else that reads a run."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import tokenreel
from tests import reference
from tests.steered import InPieces
from tests.support import build, make_texts, plainly, run, shards_of, write_jsonl
from tokenreel import Loader, MismatchError, UsageError
from tokenreel.store.catalog import Catalog
from tokenreel.stream.bound import Binder
from tokenreel.stream.inspect.forecast import forecast
from tokenreel.stream.settings import Change

NAMES = ["code", "prose", "tiny"]
STEPS = 70
lengths = st.sampled_from([8, 12, 24, 48])
changes = st.fixed_dictionaries(
    {},
    optional={
        "seq_len": lengths,
        "global_batch_size": st.sampled_from([2, 4, 10]),
        "weights": st.dictionaries(st.sampled_from(NAMES), st.sampled_from([1, 2.5]), min_size=1),
    },
).filter(bool)
runs = st.fixed_dictionaries(
    {
        "seq_len": lengths,
        "max_seq_len": st.just(48),
        "global_batch_size": st.sampled_from([2, 6, 14]),
        "seed": st.sampled_from([0, 7]),
        "epoch_end": st.sampled_from(["partial", "drop", "carry"]),
        "shuffle": st.sampled_from(["full", "block", "none"]),
        "block_rows": st.just(5),
        "shift": st.booleans(),
        "document_mask": st.booleans(),
        "on_exhausted": st.sampled_from(["repeat", "repeat", "renormalize", "stop"]),
        "max_steps": st.just(STEPS),
        "device": st.just("numpy"),
    }
)


def as_batch(step, made, s, quarantined=()):
    epoch, offset, rows = made
    s = replace(s, seq_len=sum(map(len, rows[0][2])) - s.shift)
    batch = reference.model_inputs([segments for _, _, segments in rows], s)
    for i, (name, _, segments) in enumerate(rows):
        for at, token in enumerate(token for segment in segments for token in segment):
            if (name, token.document) in quarantined:
                if at < s.seq_len:
                    batch["input_ids"][i][at] = s.pad_id
                if at >= s.shift:
                    batch["targets" if s.shift else "labels"][i][at - s.shift] = -100
    return batch | {"step": step, "cursor": (s.seed, epoch, offset), "rows": [r[:2] for r in rows]}


def check_questions(mix, loader, batches, at):
    """Resuming, seeking, digests, counts and the order's inverse all agree with the batches."""
    batch = batches[at % len(batches)]
    loader.seek(epoch=batch.cursor.epoch, offset=batch.cursor.offset)
    assert loader.step == batch.step
    state = loader.state_dict()
    halves = [
        next(Loader(mix, state=state, rank=rank, world_size=2, device="numpy").forever())
        for rank in range(2)
    ]
    assert [i for half in halves for i in half.row_ids if i >= 0] == batch.row_ids.tolist()
    steps = range(batches[-1].step + 1)
    assert loader.digest(steps) == sum(batch.digest for batch in batches) % 2**64

    rows = loader.explain(batch.step).rows
    assert [row.row_id for row in rows] == batch.row_ids.tolist()
    assert sum(row.loss_tokens for row in rows) == batch.loss_tokens
    piece = rows[-1].pieces[-1]
    [found] = loader.locate(piece.document, steps=steps)
    assert (batch.step, rows[-1].row, rows[-1].row_id, piece.start, piece.tokens) in [
        (place.step, place.row, place.row_id, place.start, place.tokens) for place in found.places
    ]

    told = forecast(Binder(Catalog()).bind(str(mix), loader._position.plan), len(steps))
    tokens = Counter()
    for batch in batches:
        for source in batch.sources:
            tokens[source] += batch["input_ids"].shape[1]
    assert +Counter({name: source.tokens for name, source in told.sources.items()}) == tokens
    assert told.rows == sum(len(batch.row_ids) for batch in batches)
    assert told.loss_tokens == sum(batch.loss_tokens for batch in batches)
    for milestone in loader.history():
        if milestone.step in steps:
            before = (b["input_ids"].size for b in batches if b.step < milestone.step)
            assert milestone.tokens == sum(before)


@settings(max_examples=40)
@given(
    options=runs,
    entries=st.dictionaries(st.integers(1, 40), changes, max_size=4),
    by_tokens=st.booleans(),
    at=st.integers(0, 99),
)
def test_a_schedule_equals_the_reference(mix, options, entries, by_tokens, at):
    when = (lambda n: {"tokens": n * 700}) if by_tokens else (lambda n: {"step": n})
    schedule = [when(number) | change for number, change in sorted(entries.items())]
    with Loader(mix, **options, schedule=schedule) as loader:
        batches, s = list(loader.forever()), loader.settings
        slow = InPieces(shards_of(mix), s, s.schedule)
        made = itertools.islice(iter(slow.next, None), len(batches))
        assert plainly(batches) == [as_batch(step, one, s) for step, one in enumerate(made)]
        assert len(batches) == STEPS or slow.changes or not slow.next()  # it has run out too
        check_questions(mix, loader, batches, at)


@settings(max_examples=40)
@given(
    options=runs.map(lambda options: options | {"on_exhausted": "repeat"}),
    amendments=st.dictionaries(
        st.integers(1, 40), changes | st.sampled_from(["skip", "quarantine"])
    ),
    at=st.integers(0, 99),
)
def test_amendments_equal_the_reference(mix, options, amendments, at):
    loader = Loader(mix, **options)
    s = loader.settings
    slow = InPieces(shards_of(mix), s)
    batches, quarantined = [], set()
    while not loader.finished:
        step = loader.step
        change = amendments.get(step)
        if change == "skip":
            assert loader.amend(skip=range(step, step + 3)) == step
            for _ in range(3):
                slow.next()
        elif change == "quarantine":
            named = [("prose", number) for number in range(step % 3, 30, 3)]
            assert loader.amend(quarantine=named) == step
            quarantined.update(named)
        elif change:
            assert loader.amend(**change) == step + len(slow.left)
            slow.changes.append(Change(**change, step=step))
        batches.append(next(loader.forever()))
        assert plainly(batches[-1:]) == [as_batch(slow.step, slow.next(), s, quarantined)]
    check_questions(mix, loader, batches, at)


STAGED = {
    "seq_len": 8,
    "max_seq_len": 32,
    "global_batch_size": 8,
    "shift": True,
    "device": "numpy",
    "schedule": [
        {"step": 5, "seq_len": 32, "global_batch_size": 2},
        {"tokens": 1000, "seq_len": 16},
    ],
}


def test_no_token_or_target_of_a_pass_is_repeated_or_lost(mix):
    loader = Loader(mix, **STAGED, sources=["prose"])
    count = len(loader)
    batches = list(loader)
    assert len(batches) == count
    assert [batch["input_ids"].shape for batch in batches[7:9]] == [(8, 8), (2, 32)]
    tokens = np.concatenate(list(tokenreel.open_dataset(mix).documents("prose")))
    read = np.zeros(len(tokens), int)
    for batch in batches:
        length = batch["input_ids"].shape[1]
        assert len(set(batch.row_ids * length // 32)) == len(batch.row_ids)  # none are neighbours
        for start, ids, targets in zip(
            batch.row_ids * length, batch["input_ids"], batch["targets"], strict=True
        ):
            assert [*ids, targets[-1]] == tokens[start : start + length + 1].tolist()
            read[start : start + length] += 1
    whole = (len(tokens) - 1) // 32 * 32
    assert read.tolist() == [1] * whole + [0] * (len(tokens) - whole)
    assert list(loader.row_ids(0)) == [("prose", i) for batch in batches for i in batch.row_ids]


def test_at_its_maximum_it_is_the_ordinary_order(mix):
    options = {"seq_len": 32, "global_batch_size": 6, "max_steps": 60, "device": "numpy"}
    declared = Loader(mix, **options, max_seq_len=32)
    assert plainly(declared.forever()) == plainly(Loader(mix, **options).forever())


def test_a_server_and_several_ranks_follow_a_change(mix, server):
    def everything(**where):
        loader = Loader(**where, **STAGED, max_steps=40, rank=1, world_size=2, micro_batch_size=2)
        steps = list(itertools.islice(loader.steps(), 21))
        first = loader.amend(seq_len=8, global_batch_size=4, skip=range(22, 23))
        steps += loader.steps()
        shapes = [
            (step.loss_tokens, [batch["input_ids"].shape for batch in step]) for step in steps
        ]
        return (
            first,
            shapes,
            [plainly(step) for step in steps],
            loader.state_dict(),
            loader.explain(9),
        )

    embedded = everything(dataset=mix)
    assert everything(dataset="mix", server=server) == embedded
    assert embedded[1][7:9] == [(64, [(2, 8), (2, 8)]), (64, [(1, 32)])]


def test_it_seeks_in_closed_form(mix):
    schedule = [{"tokens": "9T", "seq_len": 32, "global_batch_size": 2}]
    loader = Loader(mix, **STAGED | {"schedule": schedule}, epoch_end="carry")
    [_, change] = loader.history()
    assert (change.step, change.tokens) == (9 * 10**12 // 64, 9 * 10**12)
    loader.seek(step=change.step - 1)
    shapes = [batch["input_ids"].shape for batch in itertools.islice(loader.forever(), 2)]
    assert shapes == [(8, 8), (2, 32)]


def test_query_counts_what_was_read_within_a_group(mix):
    loader = Loader(mix, **STAGED, sources=["prose"])
    ends = np.cumsum([len(tokens) for tokens in tokenreel.open_dataset(mix).documents("prose")])
    read, firsts = Counter(), {}
    for batch in itertools.islice(loader, 19):
        length = batch["input_ids"].shape[1]
        places = (batch.row_ids[:, None] * length + np.arange(length)).ravel()
        for document in ends.searchsorted(places, "right").tolist():
            read[document] += 1
            firsts.setdefault(document, batch.step)
    sql = "SELECT number, tokens_read, first_step FROM documents WHERE tokens_read > 0"
    found = tokenreel.query(mix, sql, loader.state_dict()).to_pylist()
    assert {r["number"]: (r["tokens_read"], r["first_step"]) for r in found} == {
        document: (read[document], firsts[document]) for document in read
    }


def test_a_resume_takes_the_first_length_or_one_that_the_run_has(mix):
    loader = Loader(mix, **STAGED, max_steps=12)
    loader.seek(step=9)
    state = loader.state_dict()
    expected = plainly(loader.forever())
    assert (loader.seq_len, loader.held_out().seq_len) == (32, 32)
    assert {one.seq_len for one in loader.by_source().values()} == {32}
    later = Loader(mix, **STAGED | {"seq_len": 32, "global_batch_size": 2}, max_steps=12)
    later.load_state_dict(state)
    assert plainly(later.forever()) == expected
    with pytest.raises(MismatchError, match=r"seq_len was 8 .* and then `amend`"):
        Loader(mix, **STAGED | {"seq_len": 4}, state=state)


def test_a_resume_at_the_new_length_does_not_move_entries_by_tokens(mix):
    schedule = [{"step": 40, "weights": {"code": 1}}, {"tokens": 4096, "seq_len": 32}]
    loader = Loader(mix, **STAGED | {"schedule": schedule}, max_steps=72)
    loader.seek(step=70)
    options = STAGED | {"schedule": schedule, "seq_len": 32, "state": loader.state_dict()}
    assert plainly(Loader(mix, **options, max_steps=72).forever()) == plainly(loader.forever())


NEW_STAGE = r'tokenreel select DATASET --state RUN --where "tokens_read < tokens / 2".*--init-from'


@pytest.mark.parametrize("layout", ["packed", "bestfit"])
def test_without_a_maximum_every_refusal_gives_the_way_that_works(layout, mix):
    options = {"seq_len": 16, "global_batch_size": 2, "layout": layout}
    loader = Loader(mix, **options)
    with pytest.raises(UsageError, match=NEW_STAGE):
        loader.amend(seq_len=64)
    with pytest.raises(MismatchError, match=NEW_STAGE):
        Loader(mix, **options | {"seq_len": 64}, state=loader.state_dict())
    if layout == "packed":
        with pytest.raises(MismatchError, match=NEW_STAGE):
            Loader(mix, **options, max_seq_len=64, state=loader.state_dict())
    with pytest.raises(UsageError, match=NEW_STAGE):
        Loader(mix, **options, schedule=[{"step": 3, "seq_len": 64}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 12}, "must divide max_seq_len=32"),
        ({"schedule": [{"step": 1, "seq_len": 64}]}, "is above max_seq_len=32"),
        ({"layout": "bestfit"}, "cannot be delivered in pieces"),
        ({"row_ids": [1], "sources": ["code"]}, "Leave out `max_seq_len`"),
        ({"max_seq_len": 2**20}, "at most 4,096 pieces"),
        ({"max_seq_len": 2**14, "schedule": []}, "Use a shorter max_seq_len"),
    ],
)
def test_lengths_that_cannot_work_are_refused(options, message, mix):
    with pytest.raises(UsageError, match=message):
        Loader(mix, **STAGED | options)


def test_a_skip_that_ends_inside_a_group_is_not_cut_anew(mix):
    loader = Loader(mix, **STAGED | {"schedule": []})
    loader.amend(skip=range(9, 10))
    with pytest.raises(UsageError, match="still to be skipped"):
        loader.amend(seq_len=16)


def test_a_followed_build_gives_the_same_run_however_far_it_has_got(tmp_path):
    texts = make_texts(600)
    inputs = write_jsonl(tmp_path / "a.jsonl", texts)
    inputs.write_bytes(inputs.read_bytes() + b"broken\n")
    with pytest.raises(tokenreel.InputError):
        build(inputs, tmp_path / "out", unit_bytes=1024)
    options = STAGED | {"follow": True, "epoch_end": "carry", "block_rows": 7}
    loader = Loader(tmp_path / "out", **options)
    early = []
    with pytest.raises(tokenreel.BuildError):
        early.extend(loader.forever())
    early, state = plainly(early), loader.state_dict()
    assert len(early) > 100
    build(inputs, tmp_path / "out", unit_bytes=1024, on_error="skip")
    whole = plainly(Loader(tmp_path / "out", **options, max_steps=len(early) + 9).forever())
    assert whole[: len(early)] == early
    resumed = Loader(tmp_path / "out", **options, state=state, max_steps=len(early) + 9)
    assert plainly(resumed.forever()) == whole[len(early) :]


def test_the_commands_take_a_schedule(mix, tmp_path):
    flags = "--seq-len=8", "--max-seq-len=32", "--global-batch-size=8"
    (tmp_path / "later.yaml").write_text("- {step: 4, seq_len: 32}\n")
    for schedule in ("[{step: 4, seq_len: 32}]", "{step: 4, seq_len: 32}", tmp_path / "later.yaml"):
        said = run("plan", mix, *flags, "--schedule", schedule, "--max-steps=6", "--json").stdout
        assert json.loads(said)["tokens"] == 8 * (4 * 8 + 2 * 32)
    assert "cannot read" in run("plan", mix, *flags, "--schedule", "no.yaml", ok=False).stderr
