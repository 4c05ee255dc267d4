"""Fields are kept from every format, have one type, and can be added later."""

import csv
import datetime
import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.curate.support import build_web, rows, write_records
from tests.support import build, content, drop_checksums, run
from tokenreel.store.verify import verify

RECORDS = [
    {"text": "one", "score": 3, "meta": {"language": "de"}, "ok": True},
    {"text": "two", "score": 2.5, "meta": {"language": None}, "ok": False},
    {"text": "three", "score": None, "meta": None, "ok": None},
]


def write_csv(path, *lines):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return path


def test_every_format_gives_the_same_columns(tmp_path):
    lines = write_records(tmp_path / "in/a.jsonl", RECORDS)
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    (tmp_path / "in/c.json").write_text(json.dumps(RECORDS, indent=2))
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "in/d.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), tmp_path / "in/e.arrow")
    header = ["text", "score", "meta.language", "ok"]
    write_csv(
        tmp_path / "in/f.csv",
        header,
        ["one", " 3", "de", "TRUE"],
        ["two", "2.5", "", "false"],
        ["three", "NA", "", ""],
    )
    (tmp_path / "in/g.txt").write_text("four")
    expected = [(3.0, "de", True), (2.5, None, False), (None, None, None)] * 6 + [(None,) * 3]
    for unit_bytes in (256, 2**20):  # each file in a shard of its own, and all in one
        out = tmp_path / str(unit_bytes)
        build(tmp_path / "in", out, fields="score, meta.language,ok", unit_bytes=unit_bytes)
        assert rows(out, "SELECT score, language, ok FROM documents ORDER BY number") == expected


def test_values_keep_their_type_and_spelling(tmp_path):
    table = {
        "text": ["a", "b"],
        "hash": pa.array([2**64 - 1, 7], pa.uint64()),
        "day": [datetime.date(2020, 1, 2), None],
        "tags": [["x", "é"], []],
        "nan": [float("nan"), 1.0],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    build(tmp_path / "a.parquet", tmp_path / "a", fields="hash,day,tags,nan")
    assert rows(tmp_path / "a", "SELECT hash, day, tags, nan FROM documents") == [
        (2**64 - 1, "2020-01-02", '["x", "é"]', None),
        (7, None, "[]", 1.0),
    ]


def test_a_csv_column_is_text_unless_all_of_it_is_numbers(tmp_path, capsys):
    lines = ["a", "1984", "007", "NA", "+1"], ["b", "Emma", "12", "DE", "-2"]
    path = write_csv(tmp_path / "a.csv", ["text", "title", "zip", "country", "n"], *lines)
    build(path, tmp_path / "out", fields="title,zip,country,n")
    assert rows(tmp_path / "out", "SELECT title, zip, country, n FROM documents") == [
        ("1984", "007", "NA", 1),
        ("Emma", "12", "DE", -2),
    ]
    assert "a.csv, line 3: the field 'title' is text here" in capsys.readouterr().err


@pytest.mark.parametrize("later", [False, True])
def test_a_clash_names_both_lines(tmp_path, later):
    records = [{"text": f"text {i}", "score": "high" if i == 30 else i} for i in range(40)]
    path = write_records(tmp_path / "a.jsonl", records)
    if later:
        build(path, tmp_path / "out", unit_bytes=256)
    with pytest.raises(
        tokenreel.InputError, match=r"line 31: .*'score' is text.* number in .*line 1\."
    ):
        build(path, tmp_path / "out", unit_bytes=256, fields="score")
    report = build(path, tmp_path / "out", unit_bytes=256, fields="score=")
    assert report.counts["default"]["written"] == 40
    assert "score" not in tokenreel.query(tmp_path / "out", "FROM documents").column_names


def test_a_field_can_be_renamed_and_one_that_is_nowhere_is_reported(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "source": "cc"}])
    for clashing in ("source", "a.x,b.X", "meta.First_Step"):
        with pytest.raises(tokenreel.UsageError, match="--fields record_"):
            build(path, tmp_path / "out", fields=clashing)
    said = run(
        "build",
        path,
        "--tokenizer=bytes",
        "--fields=origin=source,scroe",
        "--out",
        tmp_path / "out",
    )
    assert "no record of source default has the field 'scroe'" in said.stdout
    assert rows(tmp_path / "out", "SELECT source, origin, scroe FROM documents") == [
        ("default", "cc", None)
    ]


def test_adding_them_later_gives_the_same_files_and_fingerprint(tmp_path, records, monkeypatch):
    late = build_web(tmp_path, records, fields=())
    monkeypatch.setattr("tests.curate.support.write_records", lambda path, _: path)
    plain = tokenreel.open_dataset(late).info.fingerprint
    times = {path: path.stat().st_mtime_ns for path in late.rglob("*.tokens")}
    build_web(tmp_path, records, fields="score")
    build_web(tmp_path, records, fields="meta.language")
    assert times == {path: path.stat().st_mtime_ns for path in late.rglob("*.tokens")}
    added = content(late)
    assert verify(late).info.fingerprint == plain
    assert content(build_web(tmp_path, records, force=True)) == added


def test_an_append_keeps_the_fields_and_a_changed_input_is_refused(tmp_path):
    first, second = (
        write_records(tmp_path / f"{name}.jsonl", [{"text": name, "n": n, "m": 0}])
        for n, name in enumerate("ab")
    )
    drop_checksums(tmp_path / build(first, tmp_path / "out").path)
    build(first, tmp_path / "out", fields="n")
    build([first, second], tmp_path / "out")
    assert rows(tmp_path / "out", "SELECT number, n FROM documents") == [(0, 0), (1, 1)]
    write_records(first, [{"text": "other", "m": 1}])
    with pytest.raises(tokenreel.MismatchError, match="has changed"):
        build([first, second], tmp_path / "out", fields="m")


def test_fields_are_added_in_a_bucket_and_read_from_it(s3, tmp_path):
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    build(path, f"{s3.top}/web", fields="ok")
    build(path, f"{s3.top}/web", fields="score")
    assert rows(f"{s3.top}/web", "SELECT ok, score FROM documents WHERE number = 1") == [
        (False, 2.5)
    ]


def test_a_float32_keeps_the_digits_that_it_was_written_with(tmp_path):
    narrow = pa.array([0.7, None], pa.float32())
    nested = pa.StructArray.from_arrays([narrow], ["b"])
    pq.write_table(
        pa.table({"text": ["x", "y"], "a": narrow, "meta": nested}), tmp_path / "a.parquet"
    )
    build(tmp_path / "a.parquet", tmp_path / "out", fields="a,meta.b")
    assert rows(tmp_path / "out", "SELECT a, b FROM documents") == [(0.7, 0.7), (None, None)]
