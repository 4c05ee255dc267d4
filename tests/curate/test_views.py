"""A view is a dataset like any other, for as long as its parent is there."""

import shutil

import numpy as np
import pytest

import tokenreel
from tests.curate.support import build_web, contents, delivered, ids_in
from tests.support import SMALL, Service, editing_manifest, marks, plainly, run
from tokenreel import Loader, select
from tokenreel.store.remote.places import open_place
from tokenreel.store.remote.transfer import copy_dataset
from tokenreel.store.verify import verify


@pytest.fixture
def root(web, tmp_path, small_shards):
    """Has `web`, the view `good`, and `copy` with the same documents."""
    root = shutil.copytree(web.parent, tmp_path / "sets")
    for name in ("good", "copy"):
        select(root / "web", where="score > 1", shuffle=True, copy=name == "copy", out=root / name)
    return root


def first_batches(dataset, **options):
    with Loader(dataset, **SMALL | options) as loader:
        return marks(loader.forever(), 6)


@pytest.mark.parametrize("kept_in_memory", [True, False])
def test_it_mixes_with_ordinary_sources_and_other_views(root, monkeypatch, kept_in_memory):
    monkeypatch.setattr("tokenreel.store.columns._MOST_KEPT_SHARDS", 1024 * kept_in_memory)

    def batches(name, **settings):
        sources = {
            "a": f"{root / name}:prose",
            "b": "code",
            "c": f"{root / name}:code",
            "d": "prose",
        }
        with Loader(root / "web", **SMALL, max_steps=8, **settings) as loader:
            loader.amend(
                step=2,
                sources={"a": sources["a"], "c": sources["c"]},
                weights={"a": 2, "code": 1, "c": 1},
            )
            loader.amend(quarantine=ids_in(root / name)[:4])
            return plainly(loader.forever()), loader.explain(5).rows, loader.digest(range(8))

    for settings in ({"document_mask": True}, {"layout": "bestfit"}):
        assert batches("good", **settings) == batches("copy", **settings)


def test_it_is_explained_located_and_exported_as_its_copy_is(root, tmp_path):
    name = ids_in(root / "good")[5]
    answers = []
    for dataset in ("good", "copy"):
        with Loader(root / dataset, **SMALL, max_steps=4) as loader:
            answers.append(
                (loader.locate(id=name), loader.locate(input="code.jsonl"), delivered(loader))
            )
        run("export", root / dataset, "--format=megatron", "--out", tmp_path / dataset)
    assert answers[0] == answers[1]
    assert answers[0][0][0].document.line == int(name.partition("-")[2]) + 1
    for path in (tmp_path / "good").iterdir():
        assert path.read_bytes() == (tmp_path / "copy" / path.name).read_bytes()


def test_a_view_of_a_view_needs_only_the_first_parent(root):
    select(root / "good", where="language = 'de'", out=root / "deep" / "german")
    select(root / "copy", where="language = 'de'", out=root / "expected")
    shutil.rmtree(root / "good")
    assert contents(root / "deep/german") == contents(root / "expected")


def test_it_takes_16_bytes_a_document(web, tmp_path):
    select(web, out=tmp_path / "all")
    files = [path for path in (tmp_path / "all/shards").rglob("*.*") if path.suffix != ".checksums"]
    assert sum(path.stat().st_size for path in files) == 16 * 140


def test_the_parent_may_move_with_it_and_grow_but_not_change(records, tmp_path):
    web = build_web(tmp_path / "a", records)
    select(web, where="score > 3", out=web.with_name("good"))
    expected = first_batches(web.with_name("good"))
    (tmp_path / "a/more.jsonl").write_text('"more"\n')
    sources = {
        name: {"inputs": [tmp_path / f"a/{name}.jsonl", tmp_path / "a/more.jsonl"]}
        for name in records
    }
    tokenreel.build(
        recipe={"tokenizer": "bytes", "sources": sources, "validation": 0.2, "unit_bytes": 2048},
        out=web,
        workers=1,
    )
    moved = web.parent.rename(tmp_path / "moved")
    assert first_batches(moved / "good") == expected
    shutil.rmtree(moved / "web")
    with pytest.raises(tokenreel.NotFoundError, match=f"parent is not at {moved / 'web'}"):
        first_batches(moved / "good")
    build_web(tmp_path / "b", {name: own[1:] for name, own in records.items()}).rename(
        moved / "web"
    )
    with pytest.raises(tokenreel.MismatchError, match=r"parent of the view 'good', at \.\./web"):
        first_batches(moved / "good")


def test_a_view_that_names_itself_is_refused(root):
    with editing_manifest(root / "good") as manifest:
        manifest["parent"]["path"] = "."
    with pytest.raises(tokenreel.MismatchError, match="parent of the view"):
        tokenreel.open_dataset(root / "good")


@pytest.mark.parametrize(
    "pattern", ["good/**/train-*.picks", "good/**/train-*.ends", "web/**/train-*.tokens"]
)
def test_damage_to_it_or_to_its_parent_is_found(root, pattern):
    path = min(root.glob(pattern))
    (np.fromfile(path, np.uint8) ^ 1).tofile(path)
    for read in (verify, first_batches):
        with pytest.raises(tokenreel.DataError, match=path.name):
            read(root / "good")


def test_a_server_needs_the_parent_under_its_root_or_allowed(root, web, tmp_path):
    select(web, fraction=0.5, out=root / "allowed")
    select(shutil.copytree(web, tmp_path / "secret"), out=root / "outside")
    with Service("serve", root, "--allow", web) as server:
        for name in ("good", "allowed"):
            assert first_batches(name, server=server.address) == first_batches(root / name)
        with pytest.raises(tokenreel.AccessError, match="--allow"):
            first_batches("outside", server=server.address)
        some = ids_in(root / "good")[:3]
        remote, local = (
            Loader("good", server=server.address, **SMALL),
            Loader(root / "good", **SMALL),
        )
        with remote, local:
            assert remote.locate(id=[*some, "none"]) == local.locate(id=some)


def test_a_pushed_view_brings_its_parent_unless_that_is_there(root, s3, tmp_path):
    def push(original, target):
        return copy_dataset(open_place(original), open_place(target)).files

    alone = push(root / "good", f"{s3.top}/alone/good")
    parent = push(root / "web", f"{s3.top}/both/web")
    assert push(root / "good", f"{s3.top}/both/good") == alone - parent
    assert push(root / "good", f"{s3.top}/alone/good") == 0
    push(f"{s3.top}/both/good", tmp_path / "pulled")
    expected = first_batches(root / "good"), verify(root / "good").info.fingerprint
    for place in (f"{s3.top}/alone/good", f"{s3.top}/both/good", tmp_path / "pulled"):
        assert (first_batches(place), tokenreel.open_dataset(place).info.fingerprint) == expected
    with (
        Service("serve", f"{s3.top}/both/good", "--cache", tmp_path / "cache") as server,
        pytest.raises(tokenreel.AccessError, match="outside"),
    ):
        first_batches("good", server=server.address)
