"""What a release wrote, and what programs rely on. Add to these files, and never change them."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import tokenreel
from tests.compat.surface import RECORDED, surface
from tests.support import Service, plainly, run, write_jsonl

RELEASES = sorted(Path(__file__).parent.glob("release-*"))
RUNS = [path for release in RELEASES for path in sorted(release.glob("runs/*.json"))]


def test_no_promise_is_broken():
    assert sorted(set(RECORDED.read_text().splitlines()) - surface()) == []


def test_every_public_name_is_recorded():
    """If these are meant to be kept for good, run `python -m tests.compat.surface`."""
    assert sorted(surface() - set(RECORDED.read_text().splitlines())) == []


@pytest.mark.parametrize("path", RUNS, ids=lambda path: f"{path.parts[-3]}/{path.stem}")
def test_a_saved_run_resumes_onto_the_same_rows(path):
    saved, release = json.loads(path.read_text()), path.parents[1]
    with Service("serve", release) as server:
        name = saved.get("dataset", "dataset")
        for where in ({"dataset": release / name}, {"dataset": name, "server": server.address}):
            with tokenreel.Loader(**where, **saved["arguments"], device="numpy") as loader:
                loader.load_state_dict(saved["state"])
                batches = plainly(itertools.islice(loader.forever(), len(saved["batches"])))
                assert json.loads(json.dumps(batches)) == saved["batches"]
                assert f"{loader.digest(range(1000)):016x}" == saved["digest_of_1000_steps"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_dataset_opens_whole_is_rebuilt_the_same_and_can_grow(release, tmp_path):
    top = shutil.copytree(release, tmp_path / "copy")
    run("verify", top / "dataset", "--recipe", top / "recipe.yaml")
    old = tokenreel.open_dataset(top / "dataset")
    assert old.info.fingerprint == (release / "fingerprint").read_text().strip()
    assert list(old.origins("code"))[2] == ("code.jsonl", 3, "code-2")
    assert (
        tokenreel.build(recipe=top / "recipe.yaml", out=tmp_path / "new").info.sources
        == old.info.sources
    )

    write_jsonl(top / "prose-9.jsonl", ["One more."])
    grown = tokenreel.build(recipe=top / "recipe.yaml", out=top / "dataset").info
    assert grown.tokens == old.info.tokens + 10


def test_a_view_s_fields_masks_and_checksums_open_whole():
    release = Path(__file__).with_name("release-0.2")
    assert "no checksums" not in run("verify", release / "view").stdout
    sql = (
        "SELECT id, score FROM documents WHERE source = 'code' AND split = 'train' ORDER BY number"
    )
    saved = json.loads((release / "view.json").read_text())
    assert tokenreel.query(release / "view", sql).to_pylist() == saved["code"]
    view = tokenreel.open_dataset(release / "view")
    assert view.loss_mask("chat", "train", 0).tolist() == saved["first_mask"]
