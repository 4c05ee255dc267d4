"""Ramps, replacing a schedule, and what a run says of itself."""

import itertools
import json
import logging
from collections import Counter

import pytest

import tokenreel
from tests.support import plainly, run
from tokenreel import Loader, MismatchError, UsageError

RUN = {"seq_len": 8, "global_batch_size": 32, "epoch_end": "carry", "device": "numpy"}
PROSE = {"weights": {"prose": 1}}


def sizes(loader, steps):
    return [len(batch.row_ids) for batch in itertools.islice(loader.forever(), steps)]


@pytest.mark.parametrize("length", [{"ramp_steps": 64}, {"ramp_tokens": 64 * 32 * 8}])
@pytest.mark.parametrize("amended", [False, True])
def test_weights_move_in_even_stairs(length, amended, mix):
    change = {"weights": {"code": 1}, **length}
    loader = Loader(mix, **RUN, **PROSE, schedule=[] if amended else [change | {"step": 10}])
    if amended:
        assert loader.amend(**change, step=10) == 10  # where the new source is taken in
    code = [Counter(batch.sources)["code"] for batch in itertools.islice(loader.forever(), 80)]
    assert code == [min(max((step - 10) // 2, 0), 32) for step in range(80)]


def test_a_batch_size_moves_by_what_divides_both_ends(mix, server):
    ramp = {"global_batch_size": 32, "ramp_steps": 6}
    options = RUN | {"global_batch_size": 8}
    expected = [8, 8, 16, 16, 24, 24, 32, 32]
    assert sizes(Loader(mix, **options, schedule=[ramp]), 8) == expected
    assert (
        sizes(Loader("mix", server=server, **options, schedule=[ramp | {"step": 0}]), 8) == expected
    )
    loader = Loader("mix", server=server, **options)
    assert loader.amend(**ramp) == 2
    assert loader.state_dict()["format"] == 1  # its phases are ordinary ones
    assert sizes(loader, 8) == expected
    assert loader.amend(global_batch_size=16, ramp_tokens=3 * 32 * 8) == 11
    assert sizes(loader, 5) == [32, 32, 32, 16, 16]


def test_a_ramp_is_the_run_that_its_history_spells_out(mix):
    options = RUN | PROSE | {"max_seq_len": 32, "global_batch_size": 4, "max_steps": 90}
    ramps = [
        {
            "tokens": 500,
            "weights": {"code": 3, "prose": 1},
            "global_batch_size": 16,
            "ramp_tokens": 3000,
        },
        {"tokens": 3500, "seq_len": 16, "weights": {"code": 1}, "ramp_steps": 9},
    ]
    loader = Loader(mix, **options, schedule=ramps)
    history = loader.history()
    assert history[-1].changes == {"weights": {"code": 1}}
    spelled = [{"step": milestone.step, **milestone.changes} for milestone in history[1:]]
    batches = plainly(loader.forever())
    assert plainly(Loader(mix, **options, schedule=spelled).forever()) == batches
    loader.seek(step=30)
    resumed = Loader(mix, **options, schedule=ramps, state=loader.state_dict())
    assert plainly(resumed.forever()) == batches[30:]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([{"step": 2, "ramp_steps": 9, **PROSE}, {"step": 10, **PROSE}], "Check entry 2"),
        ([{"step": 2, "ramp_steps": 9, "ramp_tokens": 9, **PROSE}], "not both"),
        ([{"step": 2, "ramp_steps": 9, "seq_len": 4}], "A length changes at once"),
        ([{"step": 0, **PROSE}], "Only a ramp can start at 0"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(schedule, message, mix):
    with pytest.raises(UsageError, match=message):
        Loader(mix, **RUN, max_seq_len=8, schedule=schedule)


SCHEDULED = RUN | {
    "weights": {"prose": 1, "code": 1},
    "schedule": [
        {"step": 4, "global_batch_size": 16},
        {"tokens": "2K", "weights": {"code": 3, "prose": 1, "tiny": 1}, "ramp_steps": 4},
    ],
}


@pytest.mark.parametrize("remote", [False, True])
def test_a_dropped_source_that_the_schedule_brings_back_is_named(remote, mix, server, caplog):
    where = {"dataset": "mix", "server": server} if remote else {"dataset": mix}
    loader = Loader(**where, **SCHEDULED)
    loader.amend(weights={"prose": 2, "code": 1})  # `tiny` was not being read
    assert not caplog.messages
    loader.amend(**PROSE, step=1)
    entry = '{"tokens": "2K", "weights": {"code": 3, "prose": 1, "tiny": 1}, "ramp_steps": 4}'
    [warning] = caplog.messages
    assert f"the ramp of entry 2 of the schedule, {entry}, brings it back at step 13" in warning
    assert "'code' is dropped" in warning
    assert "amend with `schedule`" in warning
    with pytest.raises(UsageError, match="run into the change at step 4"):
        loader.amend(global_batch_size=64, ramp_steps=9, step=1)

    loader.seek(step=1)
    assert loader.amend(schedule=[]) == 4
    assert [milestone.step for milestone in loader.history()] == [0, 1]
    later = [{"step": 3, "global_batch_size": 8}, {"tokens": 1024, "weights": {"more": 1}}]
    with pytest.raises(UsageError, match="a second name"):
        loader.amend(schedule=later, sources={"more": "code"})
    later[1]["weights"] = {"tiny": 1}
    assert loader.amend(schedule=later) == 3
    resumed = Loader(**where, **SCHEDULED, state=loader.state_dict())
    batches = [batch.sources for batch in itertools.islice(resumed.forever(), 7)]
    assert batches == [["prose"] * 32] * 2 + [["prose"] * 8] * 4 + [["tiny"] * 8]
    with pytest.raises(UsageError, match="before step 8"):
        resumed.amend(schedule=later)


def changes(loader):
    return {milestone.step: milestone.changes for milestone in loader.history()[1:]}


@pytest.mark.parametrize("step", [5, 8])
def test_an_entry_that_has_not_begun_is_replaced_too(step, mix):
    entry = {"step": 8, "weights": {"code": 1}, "seq_len": 32, "global_batch_size": 1}
    loader = Loader(mix, **RUN, **PROSE, max_seq_len=32, schedule=[entry])
    loader.seek(step=step)
    loader.amend(seq_len=16)
    assert loader.amend(schedule=[]) == 8
    assert changes(loader) == {8: {"seq_len": 16}}


def test_an_amendment_s_schedule_follows_its_ramp(mix):
    loader = Loader(mix, **RUN)
    loader.seek(step=2)
    ramp = {"global_batch_size": 64, "ramp_steps": 4, "ramp_rows": 16}
    with pytest.raises(UsageError, match="before step 6"):
        loader.amend(**ramp, schedule=[{"step": 5, "global_batch_size": 8}])
    assert loader.amend(**ramp) == loader.amend(**ramp) == 4
    loader.amend(**ramp, schedule=[{"global_batch_size": 32, "ramp_steps": 1, "ramp_rows": 32}])
    assert sizes(loader, 6) == [32, 32, 48, 48, 64, 32]


def test_a_ramp_under_way_and_one_of_a_single_stair_are_warned_of(mix, caplog):
    loader = Loader(mix, **RUN, schedule=[{"global_batch_size": 128, "ramp_steps": 30}])
    loader.seek(step=12)
    loader.amend(global_batch_size=32)
    assert "the ramp of entry 1" in caplog.messages[0]
    assert "sets `global_batch_size` again at step 28" in caplog.messages[0]
    loader.amend(global_batch_size=64, ramp_steps=9, schedule=[])
    sizes(Loader(mix, **RUN, schedule=[{"global_batch_size": 64, "ramp_steps": 9}]), 1)
    assert all("from 32 to 64 rows" in message for message in caplog.messages[1:3])


def test_history_has_only_what_happens(mix):
    schedule = [
        {"step": 2, "seq_len": 8},
        {"step": 3, "weights": {"code": 1}},
        {"step": 999, **PROSE},
    ]
    loader = Loader(mix, **RUN, **PROSE, max_seq_len=8, schedule=schedule, on_exhausted="stop")
    loader.amend(global_batch_size=20)
    first = next(batch.step for batch in loader.forever() if "code" in batch.sources)
    assert changes(loader) == {first: {"weights": {"code": 1}}}


def test_history_lists_each_phase_with_the_tokens_so_far(mix, tmp_path):
    loader = Loader(mix, **RUN, **PROSE, max_seq_len=16)
    loader.amend(skip=range(1, 2))
    loader.seek(step=3)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    state = "--state", tmp_path / "state.json"
    said = run(
        "amend", mix, *state, "--seq-len=16", "--weights=prose=3,code=1", "--quarantine=prose:7"
    )
    assert "from step 3 on" in said.stdout
    lines = [" ".join(line.split()) for line in run("history", mix, *state).stdout.splitlines()]
    assert lines == [
        "step tokens what changes",
        "0 0 seq_len 8; global_batch_size 32; weights prose 100.0%",
        "1 256 skip steps 1:2",
        "3 512 to come quarantine prose:7",
        "4 768 to come seq_len 16; weights code 25.0%, prose 75.0%; takes in code, now 66 rows",
    ]
    assert json.loads(run("history", mix, *state, "--json").stdout)[1] == {
        "step": 1,
        "tokens": 256,
        "changes": {"skip": [1, 2]},
    }


def test_a_refused_resume_shows_settings_as_they_were_written(mix):
    state = Loader(mix, **SCHEDULED).state_dict()
    with pytest.raises(MismatchError) as refusal:
        Loader(mix, **SCHEDULED | {"schedule": []}, state=state)
    assert (
        f"schedule was {json.dumps(SCHEDULED['schedule'])} in the checkpoint and is [] now"
        in str(refusal.value)
    )
    with pytest.raises(MismatchError, match=r'sources was None .* is \["prose", "code"\] now'):
        Loader(mix, **RUN, sources=["prose", "code"], state=Loader(mix, **RUN).state_dict())


def test_the_first_line_describes_the_run_when_its_length_is_known(mix, caplog):
    caplog.set_level(logging.INFO, "tokenreel")
    options = RUN | {"weights": {"prose": 1, "tiny": 1}, "global_batch_size": 2}
    for limit in ({}, {"max_steps": 3}):
        next(iter(Loader(mix, **options, **limit)))
    epoch, whole = caplog.records
    assert (epoch.levelname, whole.levelname) == ("WARNING", "INFO")
    assert "the run has 6 rows in 3 steps" in whole.message
    rows = len(tokenreel.open_dataset(mix).rows("tiny", seq_len=8))
    assert f"tiny: {rows} rows, {3 / rows:.3g} passes in the run" in whole.message
