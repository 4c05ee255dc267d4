"""Training while the dataset is built."""

import itertools
import json
import os
import signal
import subprocess

import pytest

import tokenreel
from tests.support import (
    Service,
    build,
    faulty,
    jsonl,
    make_texts,
    plainly,
    rows_of,
    run,
    tokens_in,
    wait_until,
    write_jsonl,
)
from tokenreel import BuildError, InputError, Loader, MismatchError, UnavailableError, UsageError

SETTINGS = {
    "seq_len": 16,
    "global_batch_size": 4,
    "block_rows": 10,
    "follow": True,
    "device": "numpy",
}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture
def command(tmp_path):
    sources = {
        name: {
            "inputs": str(write_jsonl(tmp_path / f"{name}.jsonl", make_texts(count, name))),
            "weight": weight,
        }
        for name, count, weight in (("a", 200, 2), ("b", 150, 3), ("small", 4, 1))
    }
    (tmp_path / "recipe.json").write_text(
        json.dumps({"tokenizer": "bytes", "unit_bytes": 512, "sources": sources})
    )
    (tmp_path / "root").mkdir()
    one = "--workers", "1"  # so that sources take turns in the same way each time
    return "build", "--recipe", tmp_path / "recipe.json", *one, "--out", tmp_path / "root" / "out"


def stalled(command, commits):
    process = faulty(command[-1], "freeze", f"link:{commits}", *command, **QUIET)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    return process


def until_it_waits(loader):
    batches = []
    while True:  # on a busy machine, the short timeout can also pass while it is reading
        with pytest.raises(UnavailableError) as error:
            batches.extend(loader.forever())
        if "the build has made" in str(error.value):
            break
    return plainly(batches)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epoch_end": "drop", "shift": True, "weights": {"a": 1}, "shuffle": "none"},
        {"epoch_end": "carry", "layout": "bestfit", "schedule": [{"step": 9, "weights": {"b": 1}}]},
        {"layout": "documents", "bucket_steps": 3, "crop": 4, "on_exhausted": "renormalize"},
        {"on_exhausted": "stop", "weights": {"a": 1, "b": 1}},
    ],
    ids=range(5),
)
def test_a_stalling_builder_and_resumes_give_the_stream_of_the_finished_dataset(command, options):
    out, options = command[-1], SETTINGS | options | {"max_steps": 600}
    seen, state, stages = [], None, []
    for commits in (2, 7, 7, 9):
        with stalled(command, commits), Loader(out, **options, timeout=0.5) as loader:
            if state:
                loader.load_state_dict(state)
            seen += until_it_waits(loader)
            state = loader.state_dict()
            stages.append(len(seen))
    assert len(set(stages) - {0}) > 1
    run(*command)
    with Loader(out, **options) as loader:
        loader.load_state_dict(state)
        seen += plainly(loader.forever())
    assert seen == plainly(Loader(out, **options).forever())
    pinned = options | {"follow": False, "shuffle": loader.settings.shuffle}
    assert seen == plainly(Loader(out, **pinned).forever())


@pytest.mark.parametrize("pace", ["count", "slow"], ids=["fast", "slow"])
def test_a_running_server_serves_a_dataset_from_before_it_exists(command, pace):
    out = command[-1]
    with (
        Service("serve", out.parent) as server,
        faulty(out, pace, "link:1", *command, **QUIET) as builder,
    ):
        with Loader("out", server=server.address, **SETTINGS) as loader:
            live, state = plainly(loader), loader.state_dict()
            assert len(loader) == len(live)
        assert builder.wait() == 0
    replay = Loader(out, **SETTINGS)
    assert (live, state) == (plainly(replay), replay.state_dict())

    write_jsonl(out.parent.parent / "more.jsonl", make_texts(50))
    recipe = json.loads(command[2].read_text())
    recipe["sources"]["a"]["inputs"] = [
        recipe["sources"]["a"]["inputs"],
        out.parent.parent / "more.jsonl",
    ]
    following = plainly(replay)
    tokenreel.build(recipe=recipe, out=out)
    resumed = Loader(out, **SETTINGS)
    resumed.load_state_dict(state)
    assert plainly(resumed) == following


def test_an_unfinished_dataset_is_refused_with_both_ways_forward(command):
    out, plain = command[-1], {"seq_len": 16, "global_batch_size": 4}
    with stalled(command, 9) as builder:
        assert all(splits for splits in tokenreel.open_dataset(out).info.sources.values())
        with pytest.raises(MismatchError, match=r"unfinished.*follow=True.*allow_unfinished=True"):
            Loader(out, **plain)
        follower = Loader(out, **SETTINGS)
        with pytest.raises(UnavailableError, match="unknown until the build is finished"):
            len(follower)
        with pytest.raises(UnavailableError, match="not built yet"):
            follower.seek(epoch=1)
        with pytest.raises(UsageError, match="each rank may pin a different part"):
            next(iter(Loader(out, **plain, allow_unfinished=True, rank=0, world_size=2)))
        part = Loader(out, **plain, allow_unfinished=True)
        state, first = part.state_dict(), plainly(part)
        builder.send_signal(signal.SIGCONT)
        assert builder.wait() == 0
    whole = Loader(out, **plain)
    assert len(whole) == len(follower) > len(first)
    whole.load_state_dict(state)
    assert plainly(whole) == first


def test_a_failed_build_ends_the_wait_with_its_error_and_mending_it_carries_on(tmp_path):
    texts, path, out = make_texts(200), tmp_path / "a.jsonl", tmp_path / "out"
    path.write_bytes(jsonl(texts[:100]) + b"oops\n" + jsonl(texts[100:]))
    with pytest.raises(InputError):
        build(path, out, unit_bytes=512)
    loader, batches = Loader(out, **SETTINGS), []
    with pytest.raises(BuildError, match=r"a\.jsonl, line 101"):
        batches.extend(loader)
    assert batches
    build(write_jsonl(path, texts), out, unit_bytes=512)
    assert plainly([*batches, *loader]) == plainly(Loader(out, **SETTINGS))


def test_a_follower_is_refused_by_a_build_of_other_inputs(command):
    out = command[-1]
    with stalled(command, 9):
        state = Loader(out, **SETTINGS).state_dict()
    path = out.parent.parent / "a.jsonl"
    path.write_bytes(path.read_bytes().replace(b"reel", b"real"))
    run(*command, "--force")
    with pytest.raises(MismatchError, match="was replaced"):
        Loader(out, **SETTINGS).load_state_dict(state)


def test_raising_the_budget_of_an_unfinished_build_keeps_its_followers(command):
    out = command[-1]
    with (
        stalled((*command[:3], "--tokens", "9K", *command[3:]), 9),
        Loader(out, **SETTINGS, timeout=0.5) as loader,
    ):
        seen, state = until_it_waits(loader), loader.state_dict()
    run(*command, "--tokens", "12K")
    resumed = Loader(out, **SETTINGS)
    resumed.load_state_dict(state)
    assert seen
    assert seen + plainly(resumed) == plainly(Loader(out, **SETTINGS))


def test_several_sources_need_weights(mix):
    with pytest.raises(UsageError, match="needs `weights`"):
        Loader(mix, **SETTINGS)


def test_a_background_build_from_python(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(3000))
    job = build(path, tmp_path / "out", unit_bytes=512, background=True)
    loader = Loader(tmp_path / "out", **SETTINGS)
    rows = rows_of(itertools.islice(loader, 5)) + rows_of(loader)
    tokens = job.wait().info.sources["default"]["train"].tokens
    assert sorted(row_id for _, row_id in rows) == list(range(tokens // 16))

    job = build(path, tmp_path / "other", unit_bytes=256, background=True)
    wait_until(lambda: tokens_in(tmp_path / "other"))
    job.cancel()
    with pytest.raises(BuildError, match="cancelled"):
        job.wait()
