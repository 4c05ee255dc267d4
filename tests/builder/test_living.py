"""Appending, rolling back, and seeing what state a dataset is in."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import tokenreel
from tests.support import (
    Service,
    build,
    content,
    faulty,
    jsonl,
    make_texts,
    run,
    shell,
    texts_of,
    write_jsonl,
)
from tokenreel import InputError, MismatchError, NotFoundError, UsageError
from tokenreel.builder.importing import Import, run_import
from tokenreel.builder.resume.rollback import rollback
from tokenreel.store.foreign import scan
from tokenreel.store.remote.places import head_of, open_place
from tokenreel.store.verify import verify

OLD, NEW = make_texts(30, "old"), make_texts(70, "new")
QUIET = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def append(inputs, out, **options):
    return tokenreel.build(inputs, out=out, append=True, workers=1, **options)


def failed_append(tmp_path, out, **options):
    """Gives the report of the build before."""
    old = write_jsonl(tmp_path / "old.jsonl", OLD)
    report = build(old, out, unit_bytes=512, **options)
    if "://" not in str(out):
        shutil.copytree(out, tmp_path / "before")
    (tmp_path / "new.jsonl").write_bytes(jsonl(NEW) + b"junk\n")
    with pytest.raises(InputError, match="line 71"):
        append(tmp_path / "new.jsonl", out, **options)
    return report


def test_append_needs_only_the_new_inputs_and_adds_no_file_twice(tmp_path, gpt2):
    old, new = write_jsonl(tmp_path / "old.jsonl", OLD), write_jsonl(tmp_path / "new.jsonl", NEW)
    options = {"tokenizer": gpt2, "validation": 0.2, "fields": "text"}
    for out in ("out", "listed"):
        build(old, tmp_path / out, **options)
    expected = build([old, new], tmp_path / "listed", **options)
    with pytest.raises(MismatchError, match=r"with --append\. For a new dataset, use another"):
        build(new, tmp_path / "out", **options)
    moved = old.rename(tmp_path / "moved.jsonl")

    report = append(new, tmp_path / "out")
    assert (report.info, report.counts) == (expected.info, expected.counts)
    again = append([new, moved], tmp_path / "out")
    assert again.cached
    assert again.warnings == [f"{moved} is left out: it was read as {old}."]
    write_jsonl(new, ["Other text under the same name."])
    with pytest.raises(MismatchError, match="has changed since it was read"):
        append(new, tmp_path / "out")


def test_append_to_one_of_several_sources_and_what_it_refuses(mix, tmp_path):
    out = shutil.copytree(mix, tmp_path / "out")
    new = write_jsonl(tmp_path / "new.jsonl", NEW)
    with pytest.raises(UsageError, match=r"several sources \(code, prose, tiny\)"):
        append(new, out)
    append((), out, recipe={"sources": {"tiny": {"inputs": new}, "more": {"inputs": new}}})
    assert texts_of(out, "tiny") == texts_of(mix, "tiny") + texts_of(out, "more")
    assert texts_of(out, "code") == texts_of(mix, "code")

    with pytest.raises(NotFoundError, match="no finished build"):
        append(new, tmp_path / "absent")
    with pytest.raises(UsageError, match="Give one"):
        append(new, out, force=True)
    old = write_jsonl(tmp_path / "old.jsonl", OLD)
    build(old, tmp_path / "capped", tokens=100)
    assert "has met its budget" in append(new, tmp_path / "capped").warnings[0]
    with pytest.raises(MismatchError, match=r"stopped inside .*old\.jsonl"):
        append(new, tmp_path / "capped", tokens="1M")
    assert "not reached" in append(old, tmp_path / "capped", tokens=200).warnings[0]
    with pytest.raises(MismatchError, match="eos was"):
        append(new, tmp_path / "capped", eos="none")


def test_copies_are_found_among_files_of_one_size_whether_or_not_the_append_is_interrupted(
    tmp_path,
):
    olds = [write_jsonl(tmp_path / f"old/{n}.jsonl", [f"text {n}"]) for n in range(9)]
    for out in ("whole", "interrupted"):
        build(tmp_path / "old", tmp_path / out, unit_bytes=256)
    for name in "ac":
        write_jsonl(tmp_path / f"new/{name}.jsonl", NEW)
    (tmp_path / "new/b.jsonl").write_bytes(b"junk\n")
    shutil.copy(olds[-1], tmp_path / "new/d.jsonl")
    with pytest.raises(InputError):
        append(tmp_path / "new", tmp_path / "interrupted")
    for out in ("whole", "interrupted"):
        append(tmp_path / "new", tmp_path / out, on_error="skip")
        assert texts_of(tmp_path / out)[8:] == ["text 8", *NEW, *NEW]


def test_an_append_is_not_finished_without_the_file_that_it_stopped_in(tmp_path):
    build(write_jsonl(tmp_path / "old.jsonl", OLD), tmp_path / "out", unit_bytes=256)
    write_jsonl(tmp_path / "new/a.jsonl", ["good"])
    (tmp_path / "new/b.jsonl").write_bytes(jsonl(NEW) + b"junk\n")
    with pytest.raises(InputError):
        append(tmp_path / "new", tmp_path / "out")
    (tmp_path / "new/b.jsonl").unlink()
    with pytest.raises(MismatchError, match=r"stopped inside .*b\.jsonl.*tokenreel rollback"):
        append(tmp_path / "new", tmp_path / "out")
    with pytest.raises(NotFoundError, match="holds no dataset"):
        list(rollback(str(tmp_path / "out"), str(tmp_path / "typo")))


def test_a_failed_append_is_shown_apart_and_can_be_finished(tmp_path):
    out = tmp_path / "out"
    before = failed_append(tmp_path, out).info.fingerprint
    dataset = tokenreel.open_dataset(out)
    extra = dataset.info.unfinished["default"]["train"].documents
    assert texts_of(out) == OLD
    assert len(list(dataset.origins(allow_unfinished=True))) == 30 + extra > 80
    said = run("info", out).stdout
    assert f"{before} of what new runs read" in said
    read, unfinished = said.split("What new runs read")[1].split("Unfinished")
    counts = [part.partition("train")[2].split()[0] for part in (read, unfinished)]
    assert counts == ["30", str(extra)]
    with pytest.raises(MismatchError, match="another append that is unfinished"):
        append(write_jsonl(tmp_path / "other.jsonl", ["x"]), out)
    append(tmp_path / "new.jsonl", out, on_error="skip")
    assert texts_of(out) == OLD + NEW


def test_rollback_is_exact_in_the_store_too_and_safe_to_kill(tmp_path):
    out, store = tmp_path / "root/out", tmp_path / "root/store"
    failed_append(tmp_path, out, store=store)
    settings = {"seq_len": 8, "global_batch_size": 2, "device": "numpy", "allow_unfinished": True}
    state = tokenreel.Loader(out, **settings).state_dict()
    shutil.copytree(out.parent, tmp_path / "failed")
    for at in ("link:1", "rename:3", "link:2", "rename:40"):
        shutil.rmtree(out.parent)
        shutil.copytree(tmp_path / "failed", out.parent)
        with faulty(out.parent, "kill", at, "rollback", out, **QUIET) as process:
            assert process.wait() == -signal.SIGKILL
        assert texts_of(verify(out).root) == texts_of(verify(store).root) == OLD
        said = "\n".join(rollback(str(out), None))
        assert content(out) == content(store) == content(tmp_path / "before")
        assert ("will not resume" in said) == (at != "rename:40")
    with pytest.raises(MismatchError, match="has changed"):
        tokenreel.Loader(out, state=state, device="numpy")
    assert build(tmp_path / "old.jsonl", out, unit_bytes=512, store=store).cached


def test_rollback_in_a_bucket(tmp_path, s3):
    out = f"{s3.top}/out"
    before = failed_append(tmp_path, out)
    assert run("ls", s3.top).stdout.splitlines()[1].split()[:3] == ["out", "failed", "30"]
    list(rollback(out, None))
    place = open_place(out)
    assert tokenreel.open_dataset(out).info == before.info
    files = {file.path for file in head_of(place).manifest.files()}
    assert {path for path in place.list() if not path.startswith("manifest/0")} == files


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_a_build_that_is_ended_says_so_and_how_to_carry_on(tmp_path, number):
    out = tmp_path / "root/out"
    build(write_jsonl(tmp_path / "old.jsonl", OLD), out, unit_bytes=512)
    write_jsonl(tmp_path / "new one.jsonl", NEW)
    command = "build", "new one.jsonl", "--append", "--out", out, "--workers", 1
    with faulty(out, "freeze", "rename:20", *command, cwd=tmp_path, **QUIET) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        assert tokenreel.open_dataset(out).info.status == "building"
        with pytest.raises(MismatchError, match="a builder is writing"):
            list(rollback(str(out), None))
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
    info = tokenreel.open_dataset(out).info
    assert info.status == ("stopped" if number == signal.SIGKILL else "cancelled")
    if number == signal.SIGKILL:
        assert f"It had got to {info.tokens:,} tokens" in info.error
        with Service("serve", out.parent, stderr=subprocess.DEVNULL) as server:
            listed = json.loads(run("ls", "--server", server.address, "--json").stdout)["out"]
        assert (listed["status"], listed["error"]) == (info.status, info.error)
        shell(info.error.partition("To carry on: ")[2], "/")
        assert texts_of(out) == OLD + NEW


def test_ls_info_and_plan_are_the_same_through_a_server(root, server, tmp_path):
    def both(*command, local, remote=()):
        served = run(*command, *remote, "--server", server, "--json").stdout
        return json.loads(run(*command, local, "--json").stdout), json.loads(served)

    here, there = both("ls", local=root)
    assert here == there
    assert json.loads(run("info", "mix", "--server", server, "--json").stdout) == here["mix"]
    flags = "--seq-len", 16, "--global-batch-size", 4, "--layout", "bestfit", "--world-size", 2
    here, there = both("plan", *flags, local=root / "mix", remote=["mix"])
    assert here == there

    shutil.copytree(root / "mix", tmp_path / "bad")
    next(tmp_path.glob("bad/manifest/*.json")).write_text("{")
    (tmp_path / "other").mkdir()
    _, row, _, reason = run("ls", tmp_path).stdout.splitlines()
    assert row.split()[:2] == ["bad", "unreadable"]
    assert "is damaged" in reason


def test_an_import_resumes_and_moves_with_its_files(mix, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    tokens = np.arange(1, 1001, dtype=np.uint16)
    np.save(tmp_path / "here/a.npy", tokens)
    job = Import([str(tmp_path / "here/a.npy")], tmp_path / "here/out")
    monkeypatch.setattr(scan, "SHARD_TOKENS", 100)
    run_import(job._replace(out=tmp_path / "clean"))
    read, failing = scan._shard, [True]

    def shard(*arguments):
        if failing and arguments[-1][0] >= 600:
            raise KeyboardInterrupt
        assert failing or arguments[-1][0] >= 600
        return read(*arguments)

    monkeypatch.setattr(scan, "_shard", shard)
    with pytest.raises(KeyboardInterrupt):
        run_import(job)
    failing.clear()
    assert run_import(job) == ["6 shards had been read by an import that was stopped"]
    assert content(job.out / "shards") == content(tmp_path / "clean/shards")
    assert not (job.out / "staging").exists()

    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert np.array_equal(
        np.concatenate([*tokenreel.open_dataset(moved / "out").documents()]), tokens
    )
    assert run_import(Import([str(moved / "a.npy")], moved / "out")) == [
        "1 files were imported before"
    ]
    verify(moved.rename(tmp_path / "again") / "out")
    with pytest.raises(MismatchError, match="Import into another --out"):
        run_import(Import([str(tmp_path / "again/a.npy")], mix))
