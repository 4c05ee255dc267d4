"""`tokenreel upgrade` gives a dataset from release 0.1 the checksums that a build would."""

import shutil

import numpy as np
import pytest

import tokenreel
from tests.support import (
    BIG,
    Service,
    content,
    drop_checksums,
    editing_manifest,
    faulty,
    marks,
    run,
)
from tokenreel import DataError, Loader
from tokenreel.store.upgrade import upgrade

ADVICE = "Add them with `tokenreel upgrade`."


@pytest.fixture
def old(mix, tmp_path):
    return drop_checksums(shutil.copytree(mix, tmp_path / "root/mix"))


def test_it_gives_what_a_build_writes_beside_running_jobs(old, mix, caplog):
    assert ADVICE in run("info", old).stdout
    with Service("serve", old.parent) as server:
        loaders = [Loader(old, **BIG), Loader("mix", server=server.address, **BIG)]
        seen = [marks(loader.forever(), 2) for loader in loaders]
        assert caplog.text.count(ADVICE) == 2
        assert "shards were given checksums" in run("upgrade", old).stdout
        for loader, own in zip(loaders, seen, strict=True):
            assert own + marks(loader.forever(), 20) == marks(Loader(mix, **BIG).forever(), 22)
            loader.close()
        marks(Loader("mix", server=server.address, **BIG), 1)
    assert caplog.text.count(ADVICE) == 2
    assert content(old) == content(mix)
    assert upgrade(old, workers=1) == 0


@pytest.mark.parametrize("at", ["link:1", "rename:1", "remove:1"])
def test_it_is_safe_to_kill_and_does_not_start_again(old, mix, at):
    with faulty(old, "kill", at, "upgrade", old, "--workers=1") as process:
        assert process.wait() < 0
    assert tokenreel.open_dataset(old).info == tokenreel.open_dataset(mix).info
    made = {path: path.stat().st_ino for path in old.glob("shards/*/*.checksums")}
    spoilt = made.popitem()[0]
    if at == "link:1":
        spoilt.write_bytes(spoilt.read_bytes()[:-1] + b"?")
    upgrade(old, workers=1)
    assert {path: path.stat().st_ino for path in made} == made
    assert content(old) == content(mix)


@pytest.mark.parametrize("kind", ["tokens", "ends", "origins"])
def test_damage_is_not_given_checksums(old, kind):
    path = min(old.glob(f"shards/*/*.{kind}"))
    path.write_bytes(b"?" + path.read_bytes()[1:])
    before = content(old / "manifest")
    with pytest.raises(DataError, match=f"{path.name} is damaged"):
        upgrade(old, workers=1)
    assert content(old / "manifest") == before


def test_a_wrong_manifest_or_a_build_under_way_is_refused(old):
    with editing_manifest(old) as manifest:
        manifest["tokenizer"]["eos_id"] = 255
    with pytest.raises(DataError, match="its eos_id is wrong"):
        upgrade(old, workers=1)
    with editing_manifest(old) as manifest:
        manifest["status"] = "building"
    assert "Finish that, and then upgrade it" in run("upgrade", old, ok=False).stderr


def test_an_import_is_upgraded_and_a_copy_is_brought_up_to_date(tmp_path):
    (np.arange(70_000, dtype="<u2") % 1000).tofile(tmp_path / "a.bin")
    data, copy = tmp_path / "data", tmp_path / "copy"
    run("import", tmp_path / "a.bin", "--dtype=uint16", "--eos=999", "--out", data)
    imported = content(data)
    run("push", drop_checksums(data), copy)
    assert upgrade(data, workers=1) == 1
    assert content(data) == imported
    assert "1 files copied" in run("push", data, copy).stdout
    assert ADVICE not in run("verify", copy).stdout
    [checksums] = copy.glob("shards/*/*.checksums")
    checksums.write_bytes(checksums.read_bytes()[::-1])
    assert f"{checksums.name} is damaged" in run("verify", copy, ok=False).stderr
    assert f"{checksums.name} is damaged" in run("pull", copy, tmp_path / "bad", ok=False).stderr
