"""Real kills, freezes and full disks. Each must end with the bytes of a clean build."""

import gzip
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import tokenreel
from tests.support import (
    TOKENREEL,
    Process,
    children,
    content,
    faulty,
    jsonl,
    make_texts,
    run,
    texts_of,
    tokens_in,
    wait_until,
    write_jsonl,
)
from tokenreel.store.records import read_head
from tokenreel.store.verify import verify

QUIET = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


class Clean(NamedTuple):
    recipe: Path
    out: Path
    changes: int

    def command(self, out):
        return "build", "--recipe", self.recipe, "--out", out, "--workers", "2"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    top = tmp_path_factory.mktemp("faults")
    write_jsonl(top / "a.jsonl", make_texts(150, "a"))
    (top / "b.jsonl.gz").write_bytes(gzip.compress(jsonl(make_texts(300, "b"))))
    sources = {"a": {"inputs": "a.jsonl", "weight": 2}, "b": {"inputs": "b.jsonl.gz", "weight": 1}}
    recipe = {"tokenizer": "bytes", "sources": sources, "validation": 0.2, "tokens": 12_000}
    (top / "recipe.json").write_text(json.dumps(recipe | {"unit_bytes": 1024}))
    made = Clean(top / "recipe.json", top / "clean", 0)
    with faulty(made.out, "count", 0, *made.command(made.out), **QUIET) as process:
        return made._replace(changes=int(process.communicate()[0].split()[-1]))


def check_and_finish(clean, out):
    """What was committed is a readable prefix, and it is not made again."""
    committed = {}
    if tokens_in(out):
        committed = {
            out / f.path: (out / f.path).stat().st_ino
            for f in read_head(verify(out).root).manifest.files()
        }
        for source in "ab":
            texts = texts_of(out, source)
            assert texts == texts_of(clean.out, source)[: len(texts)]
    tokenreel.build(recipe=clean.recipe, out=out, workers=1)
    assert content(out) == content(clean.out)
    assert sorted(path.name[:6] for path in out.iterdir()) == ["manife", "shards", "tokeni"]
    assert all(p.stat().st_ino == inode for p, inode in committed.items() if "shards" in p.parts)


@pytest.mark.parametrize("point", range(40))
def test_kill_9_at_any_point(clean, tmp_path, point):
    """The first ten changes, the last few, each step of the commits between, and seeded others."""
    if point < 22:
        at = point + 1 if point < 10 else clean.changes // 2 + point
    elif point < 26:
        at = f"link:{[2, 3, 7, 12][point - 22]}"
    else:
        at = random.Random(point).randrange(
            *((10, clean.changes - 30) if point < 36 else (clean.changes - 30, clean.changes - 10))
        )
    with faulty(tmp_path / "out", "kill", at, *clean.command(tmp_path / "out"), **QUIET) as process:
        assert process.wait() == -signal.SIGKILL
    check_and_finish(clean, tmp_path / "out")


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.6])
def test_a_full_disk(clean, tmp_path, share):
    out = tmp_path / "out"
    with faulty(
        out, "fill", int(clean.changes * share) + 1, *clean.command(out), **QUIET
    ) as process:
        said = process.communicate()[1]
    assert "No space left on device. Make room" in said.splitlines()[-1]
    assert "Traceback" not in said
    check_and_finish(clean, out)


def test_a_build_that_cannot_fit_on_a_real_small_disk_is_refused(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", make_texts(30_000))
    (tmp_path / "recipe.yaml").write_text(
        "{tokenizer: bytes, unit_bytes: 16384, sources: {a: {inputs: a.jsonl}}}"
    )
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none disk || exit 99; exec "$@"'
    command = [
        *TOKENREEL,
        "build",
        "--recipe",
        "recipe.yaml",
        "--out",
        "disk/out",
        "--workers",
        "1",
    ]
    try:
        result = subprocess.run(
            ["unshare", "-rm", "sh", "-c", script, "-", *command], cwd=tmp_path, text=True, **QUIET
        )
    except FileNotFoundError:
        pytest.skip("needs unshare, to mount a small disk")
    if result.returncode == 99 or result.stderr.startswith("unshare"):
        pytest.skip("this user may not mount a small disk")
    assert "the build cannot fit" in result.stderr
    assert "--tokens" in result.stderr


def test_dead_workers_are_replaced(clean, tmp_path):
    out = tmp_path / "out"
    with faulty(out, "slow", "link:1", *clean.command(out), **QUIET) as process:
        wait_until(lambda: tokens_in(out))
        workers = children(process)
        assert len(workers) == 2
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        assert process.wait() == 0
    assert content(out) == content(clean.out)


def frozen(out, at, command):
    process = faulty(out, "freeze", at, *command, **QUIET)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    return process


def test_ctrl_c_is_quiet_and_says_that_the_build_stopped(clean, tmp_path):
    out = tmp_path / "out"
    with frozen(out, "link:3", clean.command(out)) as process:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
    assert tokenreel.open_dataset(out).info.status in ("cancelled", "building")
    check_and_finish(clean, out)


def test_a_second_builder_shows_the_first_and_takes_over_when_it_dies(clean, tmp_path):
    out = tmp_path / "out"
    with frozen(out, "link:6", clean.command(out)) as first:
        held = content(out / "shards")
        with Process(*TOKENREEL, *clean.command(out), **QUIET) as second:
            assert f"process {first.pid} on" in second.stderr.readline()
            assert content(out / "shards") == held
            first.kill()
            assert "is built" in second.communicate()[0]
    assert content(out) == content(clean.out)


def test_builders_that_start_together_all_succeed(clean, tmp_path):
    builders = [Process(*TOKENREEL, *clean.command(tmp_path / "out"), **QUIET) for _ in range(3)]
    said = [builder.communicate()[1] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0, 0], said
    assert content(tmp_path / "out") == content(clean.out)


@pytest.mark.parametrize("at", ["link:1", "link:5", "rename:2", "rename:20", 4])
@pytest.mark.parametrize("successor", [(), ("--force", "--eos", "none")], ids=["same", "rebuild"])
def test_a_frozen_builder_that_wakes_after_a_takeover_damages_nothing(
    clean, tmp_path, at, successor
):
    out = tmp_path / "out"
    with frozen(out, at, clean.command(out)) as first:
        run(*clean.command(out), *successor, env=os.environ | {"TOKENREEL_LEASE_SECONDS": "0.3"})
        finished = content(out)
        first.send_signal(signal.SIGCONT)
        said = first.communicate()[1]
    assert content(out) == finished
    assert "Traceback" not in said
    if successor:
        assert "was built from something else" in said
    else:
        assert (first.returncode, finished) == (0, content(clean.out))


def test_a_forced_builder_that_waited_does_not_rebuild_what_the_first_just_made(clean, tmp_path):
    out = tmp_path / "out"
    command = *clean.command(out), "--force"
    with frozen(out, "link:6", command) as first, Process(*TOKENREEL, *command, **QUIET) as second:
        assert "takes over" in second.stderr.readline()
        first.send_signal(signal.SIGCONT)
        assert "is up to date" in second.communicate()[0]


@pytest.mark.chaos
@pytest.mark.timeout(3600)
def test_a_thousand_kills(tmp_path):
    """Each builder goes on from the last, through a build and an append, and dies at any change."""
    rng = random.Random(int(os.environ.get("SEED", 0)))
    write_jsonl(tmp_path / "plain.jsonl", make_texts(150, "a"))
    for number in range(10):
        data = gzip.compress(jsonl(make_texts(700, f"{number}")))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(data)
    first = {"tokenizer": "bytes", "validation": 0.2, "unit_bytes": 256}
    recipes = {
        "first.yaml": first | {"sources": {"a": {"inputs": "plain.jsonl"}}},
        "more.yaml": {"append": True, "sources": {"a": {"inputs": "*.gz"}}},
    }
    for name, recipe in recipes.items():
        (tmp_path / name).write_text(json.dumps(recipe))
        tokenreel.build(recipe=tmp_path / name, out=tmp_path / "clean")
    out, kills, datasets = tmp_path / "out", 0, 0
    while kills < 1000:
        for name in recipes:
            command = "build", "--recipe", tmp_path / name, "--out", out, "--workers", 1
            while True:
                with faulty(out, "kill", rng.randrange(1, 120), *command, **QUIET) as process:
                    if process.wait() != -signal.SIGKILL:
                        assert process.returncode == 0, process.stderr.read()
                        break
                kills += 1
                if tokens_in(out):
                    verify(out)
        assert content(out) == content(tmp_path / "clean")
        datasets += 1
        shutil.rmtree(out)
    print(
        f"\n{kills:,} builders were killed, and all {datasets} datasets have a clean build's bytes"
    )
