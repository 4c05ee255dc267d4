"""This release with the real 0.1: clients, servers, datasets and states. See `make test-mixed`."""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenreel
from tests.chat.support import build_chats, make_chats
from tests.compat import drive
from tests.compat.installed import RELEASE_0_1, environment_of, in_history
from tests.support import Process, Service, content, faulty, make_texts, run, write_jsonl

pytestmark = pytest.mark.mixed

SIDES = "old", "new"
BASE = {"seq_len": 24, "global_batch_size": 6, "seed": 3, "max_steps": 400}
AMENDMENT = {
    "weights": {"prose": 1, "code": 2},
    "global_batch_size": 12,
    "skip": [5, 7],
    "quarantine": [["prose", number] for number in range(0, 40, 3)],
}
RUNS = {
    "plain": {},
    "masked": {"layout": "bestfit", "shift": True, "document_mask": True, "flatten": True},
    "bucketed": {"layout": "documents", "bucket_steps": 3, "crop": 4, "rank": 1, "world_size": 3},
    "scheduled": {
        "weights": {"prose": 3, "code": 1},
        "schedule": [{"tokens": 500, "weights": {"code": 1}, "global_batch_size": 12}],
        "micro_batch_size": 2,
    },
    "listed": {"row_ids": [["code", 3], ["prose", 1], ["code", 0]], "epoch_end": "carry"},
    "followed": {"follow": True, "weights": {"prose": 1, "code": 1}, "block_rows": 5},
    "amended": {"amend": AMENDMENT, "shuffle": "block", "block_rows": 7},
}


@pytest.fixture(scope="module")
def old():
    if not in_history(RELEASE_0_1):
        pytest.skip("needs a clone with the history of release 0.1")
    return environment_of(RELEASE_0_1)


@pytest.fixture(scope="module")
def do(old):
    """Runs a job of drive.py under one release or the other."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Process(sys.executable, "-P", drive.__file__, env=old, **pipes) as process:

        def do(side, job, **arguments):
            line = json.dumps({"job": job, **arguments}, default=str)
            if side == "new":
                return drive.answer(**json.loads(line))
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert do("old", "where").startswith(old["PYTHONPATH"])
        yield do


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    top = tmp_path_factory.mktemp("inputs")
    sources = {
        name: {"inputs": str(write_jsonl(top / f"{name}.jsonl", make_texts(80, name)))}
        for name in ("prose", "code")
    }
    path = top / "recipe.json"
    fields = {"tokenizer": "bytes", "unit_bytes": 512, "validation": 0.2, "sources": sources}
    path.write_text(json.dumps(fields))
    return path


@pytest.fixture(scope="module")
def datasets(do, recipe, tmp_path_factory):
    """A folder with one dataset that each release built."""
    root = tmp_path_factory.mktemp("datasets")
    for side in SIDES:
        do(side, "build", recipe=recipe, out=root / side)
    return root


@pytest.fixture(scope="module")
def servers(old, datasets):
    with Service("serve", datasets, env=old) as theirs, Service("serve", datasets) as ours:
        yield {"old": theirs.address, "new": ours.address}


@pytest.fixture(scope="module")
def read(do, datasets, servers):
    def read(client, server, dataset, **arguments):
        name = dataset if server else datasets / dataset
        return do(client, "read", dataset=name, server=servers.get(server), **BASE | arguments)

    return read


@pytest.mark.parametrize("run", RUNS)
def test_every_client_server_and_dataset_gives_the_same_run_and_state(read, run):
    expected = read("old", None, "old", **RUNS[run])
    assert len(expected["batches"]) == 12
    for combination in itertools.product(SIDES, (None, *SIDES), SIDES):
        assert read(*combination, **RUNS[run]) == expected, combination


@pytest.mark.parametrize("run", RUNS)
def test_each_resumes_from_the_others_state(read, run):
    whole = read("old", None, "old", **RUNS[run], steps=24)["batches"]
    for saver, client, server in itertools.product(SIDES, SIDES, (None, *SIDES)):
        state = read(saver, None, saver, **RUNS[run])["state"]
        rest = read(client, server, client, **RUNS[run] | {"amend": None}, state=state)["batches"]
        done = [batch["cursor"] for batch in whole].index(rest[0]["cursor"])
        assert done > 6
        assert rest == whole[done : done + 12], (saver, client, server)


def test_a_run_goes_on_from_an_old_replica_to_a_new_one(old, datasets, servers):
    options = {"seq_len": 128, "global_batch_size": 4096, "epoch_end": "carry", "max_steps": 60}
    with Service("serve", datasets, env=old) as first:
        replicas = [first.address, servers["new"]]
        total = 0
        for batch in tokenreel.Loader("old", server=replicas, **options).forever():
            first.kill()
            total += batch.digest
    assert total % 2**64 == tokenreel.Loader(datasets / "old", **options).digest(range(60))


def test_each_finds_the_others_dataset_already_built(do, recipe, datasets):
    for side, other in (SIDES, SIDES[::-1]):
        before = content(datasets / other)
        assert "is up to date" in do(side, "build", recipe=recipe, out=datasets / other)
        assert content(datasets / other) == before


@pytest.mark.parametrize("beginner", SIDES)
def test_each_finishes_a_build_that_the_other_began(old, recipe, datasets, tmp_path, beginner):
    """A follower of the first carries on, so the build's id is the same too."""
    command = "build", "--recipe", recipe, "--out", tmp_path / "out"
    first, second = (old, os.environ) if beginner == "old" else (os.environ, old)
    with faulty(tmp_path / "out", "kill", "link:6", *command, env=first) as process:
        assert process.wait() < 0
    following = BASE | RUNS["followed"]
    state = tokenreel.Loader(tmp_path / "out", **following).state_dict()
    run(*command, env=second)
    expected = drive.read(datasets / "old", **following)
    assert drive.read(tmp_path / "out", **following, state=state) == expected


@pytest.mark.parametrize("client", SIDES)
def test_each_hands_a_build_to_the_others_builder(old, recipe, datasets, tmp_path, client):
    ours, theirs = (old, os.environ) if client == "old" else (os.environ, old)
    with Service("builder", tmp_path, "--allow", recipe.parent, env=theirs) as builder:
        run("build", "--recipe", recipe, "--out", "made", "--builder", builder.address, env=ours)
    made, expected = (tokenreel.open_dataset(p).info for p in (tmp_path / "made", datasets / "old"))
    assert made == expected


def test_values_that_0_1_pickled_into_a_checkpoint_still_load(old, datasets):
    script = """import pickle, sys, tokenreel
loader = tokenreel.Loader(sys.argv[1], seq_len=8, global_batch_size=2, schedule=eval(sys.argv[2]))
sys.stdout.buffer.write(pickle.dumps([loader.settings, loader.cursor, loader.info]))"""
    schedule = [{"step": 3, "global_batch_size": 4}]
    command = sys.executable, "-c", script, datasets / "old", repr(schedule)
    loaded = pickle.loads(subprocess.check_output(command, env=old, cwd=Path(__file__).parent))
    loader = tokenreel.Loader(datasets / "old", seq_len=8, global_batch_size=2, schedule=schedule)
    assert loaded == [loader.settings, loader.cursor, loader.info]


def test_a_plan_that_is_large_enough_to_be_named_by_its_hash_is_sent_to_an_old_server(read):
    listed = {"row_ids": [["prose", number % 20] for number in range(3000)]}
    assert read("new", "old", "new", **listed) == read("old", None, "old", **listed)


def test_0_1_verifies_and_copies_a_dataset_with_checksums(old, datasets, tmp_path):
    assert "is intact" in run("verify", datasets / "new", env=old).stdout
    run("push", datasets / "new", tmp_path / "copy", env=old)
    assert "is intact" in run("verify", tmp_path / "copy").stdout


def test_0_1_goes_on_through_an_upgrade_of_its_dataset(old, do, recipe, datasets, tmp_path):
    copy = shutil.copytree(datasets / "old", tmp_path / "out")
    expected = do("old", "read", dataset=copy, **BASE)
    with Service("serve", tmp_path, env=old) as server:
        assert do("old", "read", dataset="out", server=server.address, **BASE) == expected
        run("upgrade", copy)
        assert do("old", "read", dataset="out", server=server.address, **BASE) == expected
    assert content(copy / "shards") == content(datasets / "new/shards")
    assert "is intact" in run("verify", copy, env=old).stdout
    for side in SIDES:
        assert do(side, "read", dataset=copy, **BASE) == expected
        assert "is up to date" in do(side, "build", recipe=recipe, out=copy)


UPGRADE = "needs {}, which the {side}'s release of tokenreel does not have, so upgrade the {side}"


NEW_SETTINGS = {
    "mask_repeats": {"mask_repeats": True},
    "mix_blocks": {"mix_blocks": 3},
    "cut_conversations": {"cut_conversations": True},
    "max_seq_len": {"max_seq_len": 48},
    "ramps": {"schedule": [{"global_batch_size": 18, "ramp_steps": 4}]},
}


@pytest.mark.parametrize("feature", NEW_SETTINGS)
def test_a_new_setting_is_refused_by_an_old_server_and_an_old_client(read, feature):
    settings = NEW_SETTINGS[feature] | {"shuffle": "block", "block_rows": 4}
    state = read("new", "new", "old", **settings)["state"]
    refusal = read("new", "old", "old", **settings)["error"]
    assert UPGRADE.format(feature, side="server") in refusal
    for server in (None, *SIDES):
        refusal = read("old", server, "old", state=state)["error"]
        assert "the state has format version 2" in refusal


def test_steps_need_a_new_server_only_where_it_must_count(datasets, servers):
    def counts(server, **options):
        options = BASE | {"rank": 1, "world_size": 2, "max_steps": 5} | options
        loader = tokenreel.Loader("old", server=servers[server], **options)
        return [step.loss_tokens for step in loader.steps()]

    assert counts("old") == counts("new") == [6 * 23] * 5
    whole = counts("old", layout="bestfit", rank=0, world_size=1)
    assert counts("new", layout="bestfit") == whole
    with pytest.raises(
        tokenreel.TokenreelError, match=UPGRADE.format("count_targets", side="server")
    ):
        counts("old", layout="bestfit")


def test_0_1_refuses_a_view_but_reads_one_from_a_new_server(read, datasets):
    tokenreel.select(datasets / "old", where="number % 2 = 0", out=datasets / "view")
    expected = read("new", None, "view")
    assert read("old", "new", "view") == expected != read("new", None, "old")
    for server in (None, "old"):
        assert "format version 2" in read("old", server, "view")["error"]


def test_0_1_reads_and_keeps_a_dataset_that_was_given_fields(old, do, recipe, datasets, tmp_path):
    copy = shutil.copytree(datasets / "old", tmp_path / "out")
    expected = do("old", "read", dataset=copy, **BASE)
    run("build", "--recipe", recipe, "--fields", "again=text", "--out", copy)
    assert do("old", "read", dataset=copy, **BASE) == expected
    assert "is up to date" in do("old", "build", recipe=recipe, out=copy)
    assert "is intact" in run("verify", copy, env=old).stdout
    assert tokenreel.query(copy, "SELECT count(again) AS n FROM documents")["n"][0].as_py() == 160


def test_an_old_server_is_not_asked_for_many_ids(servers):
    loader = tokenreel.Loader("old", server=servers["old"], **BASE)
    assert loader.locate(input="code.jsonl")
    with pytest.raises(tokenreel.MismatchError, match=UPGRADE.format("locate_many", side="server")):
        loader.locate(id=["a", "b"])


def test_0_1_refuses_masks_as_a_reader_and_as_a_client(read, datasets, tmp_path):
    build_chats(tmp_path, make_chats(40))
    shutil.copytree(tmp_path / "chat", datasets / "chat")
    options = {"layout": "bestfit", "seq_len": 128}
    assert "batches" in read("new", "new", "chat", **options)
    for server in (None, "old"):
        assert "format version 2" in read("old", server, "chat", **options)["error"]
    assert "upgrade the client" in read("old", "new", "chat", **options)["error"]


def test_a_ramp_by_amendment_needs_a_new_server_and_then_resumes_anywhere(read):
    ramp = {"global_batch_size": 18, "ramp_steps": 30}
    assert UPGRADE.format("ramps", side="server") in read("new", "old", "old", amend=ramp)["error"]
    state = read("new", "new", "old", amend=ramp)["state"]
    assert read("old", "old", "old", state=state) == read("new", None, "old", state=state)
