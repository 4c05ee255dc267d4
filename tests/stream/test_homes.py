"""A state names another dataset by a path that means nothing from where it is used."""

import json
import shutil

import pytest

from tests.support import Service, build, make_texts, plainly, run, write_jsonl
from tokenreel import Loader, MismatchError, NotFoundError, Settings

SOURCES = {"own": "default", "p": "data/mix:prose"}


@pytest.fixture
def saved(mix, tmp_path, monkeypatch):
    """A state and the batches that follow it. The working folder is then another."""
    shutil.copytree(mix, tmp_path / "data/mix")
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(20)), tmp_path / "data/main")
    monkeypatch.chdir(tmp_path)
    loader = Loader("data/main", seq_len=16, global_batch_size=4, sources=SOURCES)
    state = loader.state_dict()
    (tmp_path / "state.json").write_text(json.dumps(state))
    batches = plainly(loader)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return state, batches


def test_it_is_found_beside_the_main_dataset(saved, tmp_path):
    state, batches = saved
    with Service("serve", tmp_path / "data") as server:
        for dataset, address in (("../data/main/", None), ("main", server.address)):
            loader = Loader(dataset, server=address, state=state, pad_id=0)
            assert plainly(loader) == batches
            own = Settings(seq_len=16, global_batch_size=4, sources=SOURCES)
            assert plainly(Loader(dataset, server=address, state=state, settings=own)) == batches
            assert {s for batch in loader.by_source()["p"] for s in batch.sources} == {"p"}
            loader.amend(weights={"p": 1}, quarantine=[("p", 0)])
            flags = "--state", "../state.json", "--step=0", *["--server", address] * bool(address)
            assert "source p" in run("explain", dataset, *flags).stdout
    assert json.loads(run("plan", "../data/main", "--state=../state.json", "--json").stdout)["rows"]


def test_the_digests_decide_between_two_of_one_name(saved, tmp_path):
    state, batches = saved
    recipe = {"tokenizer": "bytes", "sources": {"prose": {"inputs": tmp_path / "a.jsonl"}}}
    build([], "data/mix", recipe=recipe)
    assert plainly(Loader("../data/main", state=state)) == batches
    shutil.rmtree(tmp_path / "data/mix")
    with pytest.raises(MismatchError, match="has changed"):
        Loader("../data/main", state=state)


def test_otherwise_the_error_names_sources_and_that_works(saved, tmp_path):
    state, batches = saved
    (tmp_path / "data/mix").rename(tmp_path / "data/moved")
    with Service("serve", tmp_path / "data") as server:
        for main, other, address in (
            ("../data/main", "../data/moved", None),
            ("main", "moved", server.address),
        ):
            with pytest.raises(NotFoundError, match="`sources` again, as own=default, p=DATASET:"):
                Loader(main, server=address, state=state)
            moved = SOURCES | {"p": f"{other}:prose"}
            assert plainly(Loader(main, server=address, state=state, sources=moved)) == batches
