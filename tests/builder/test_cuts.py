"""Files that cannot be entered in the middle are read by the workers, if there are enough."""

import gzip
import json
import signal
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.support import content, faulty, make_texts, texts_of
from tokenreel import MismatchError
from tokenreel.builder.schedule import units
from tokenreel.store.records import read_head

PARTS = [make_texts(700 if number == 2 else 60, f"{number}") for number in range(10)]
TEXTS = [text for part in PARTS for text in part]


@pytest.fixture(scope="module", params=["jsonl.gz", "parquet"])
def recipe(request, tmp_path_factory):
    """One file is large enough for several shards. Padding makes them all about one size."""
    top = tmp_path_factory.mktemp("cuts")
    for number, texts in enumerate(PARTS):
        path = top / f"{number}.{request.param}"
        if request.param == "parquet":
            table = pa.table({"text": texts, "n": range(len(texts))})
            pq.write_table(table.replace_schema_metadata({"pad": "x" * 200_000}), path)
        else:
            records = "".join(json.dumps({"text": t, "n": n}) + "\n" for n, t in enumerate(texts))
            path.write_bytes(gzip.compress(records.encode()) + gzip.compress(b"\n" * 40_000, 0))
    sources = {"default": {"inputs": f"*.{request.param}"}}
    fields = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 256}
    (top / "recipe.yaml").write_text(json.dumps(fields))
    tokenreel.build(recipe=top / "recipe.yaml", out=top / "clean", workers=1)
    return top / "recipe.yaml"


def test_the_driver_reads_none_and_the_bytes_do_not_depend_on_the_workers(
    recipe, tmp_path, monkeypatch
):
    monkeypatch.delattr(units.Cutter, "_lines")
    monkeypatch.delattr(units.Cutter, "_parsed")
    report = tokenreel.build(recipe=recipe, out=tmp_path, workers=3)
    assert texts_of(tmp_path) == TEXTS
    assert content(tmp_path) == content(recipe.with_name("clean"))
    assert 12 <= report.info.sources["default"]["train"].shards <= 14


@pytest.mark.parametrize("commits", [3, 4, 5])
def test_a_kill_between_the_shards_of_one_file(recipe, tmp_path, commits):
    command = "build", "--recipe", recipe, "--out", tmp_path, "--workers", 1
    with faulty(tmp_path, "kill", f"link:{commits + 2}", *command, stderr=subprocess.PIPE) as first:
        assert first.wait() == -signal.SIGKILL
    tokenreel.build(recipe=recipe, out=tmp_path, workers=1)
    assert content(tmp_path) == content(recipe.with_name("clean"))


def test_a_budget_inside_such_a_file_is_raised_and_fields_are_added(recipe, tmp_path):
    tokenreel.build(recipe=recipe, out=tmp_path, tokens=20_000)
    assert 200 < len(texts_of(tmp_path)) < 800
    tokenreel.build(recipe=recipe, out=tmp_path)
    tokenreel.build(recipe=recipe, out=tmp_path, fields="n")
    assert texts_of(tmp_path) == TEXTS
    found = tokenreel.query(tmp_path, "SELECT n, line FROM documents ORDER BY number").to_pylist()
    assert found == [{"n": n, "line": n + 1} for part in PARTS for n in range(len(part))]


def test_the_older_cuts_have_another_id(recipe, tmp_path):
    clean = recipe.with_name("clean")
    tokenreel.build(recipe=recipe, out=tmp_path, cuts=1, workers=1)
    assert texts_of(tmp_path) == TEXTS
    assert read_head(tmp_path).manifest.builds[0].id != read_head(clean).manifest.builds[0].id
    assert tokenreel.build(recipe=recipe, out=tmp_path).cached
    with pytest.raises(MismatchError, match="cuts was 2 and is 1"):
        tokenreel.build(recipe=recipe, out=clean, cuts=1)
