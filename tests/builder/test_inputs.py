"""Inputs as people really have them give the same documents as a clean file, or a clear error."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.support import build, jsonl, make_texts, run, texts_of, write_jsonl
from tokenreel import InputError, NotFoundError, UsageError
from tokenreel.builder.inputs.records import MAX_DOCUMENT_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = [*make_texts(150), 'quotes "inside", a; b\tc | d', "  spaces kept ", "a\u2028b\x0cc 😀"]
CLEAN = jsonl(TEXTS)
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]


def table(delimiter=",", ending="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(TEXTS)]
    )
    return out.getvalue().replace("\n", ending).encode()


def columnar(write, **options):
    out = io.BytesIO()
    write(pa.Table.from_pylist(RECORDS), out, **options)
    return out.getvalue()


def arrow_stream(rows, out):
    with pa.ipc.new_stream(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=20)


def in_two(compress):
    return compress(CLEAN[:3001]) + compress(CLEAN[3001:])


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def lines(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values).encode()


FILES = {
    "clean.jsonl": CLEAN,
    "UPPER.NDJSON": CLEAN,
    "c4.json.gz": gzip.compress(CLEAN),
    "members.jsonl.gz": in_two(gzip.compress),
    "frames.jsonl.zst": in_two(zstd.compress),
    "long-window.jsonl.zst": long_window(CLEAN),
    "streams.jsonl.xz": in_two(lzma.compress),
    "padded.jsonl.xz": in_two(lambda data: lzma.compress(data) + bytes(4)),
    "streams.jsonl.bz2": in_two(bz2.compress),
    "really-gzip.jsonl": gzip.compress(CLEAN),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "utf16.jsonl": lines(RECORDS, ensure_ascii=False).decode().encode("utf-16"),
    "utf32.jsonl.gz": gzip.compress(CLEAN.decode().encode("utf-32")),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
    "no-last-newline.jsonl": CLEAN[:-1],
    "nan.jsonl": lines({"score": float("nan"), "text": text} for text in TEXTS),
    "bare-strings.jsonl": lines(TEXTS),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode(),
    "strings.json.gz": gzip.compress(json.dumps(TEXTS).encode()),
    "pretty-objects.json": lines(RECORDS, indent=1),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "excel.csv": b"\xef\xbb\xbfsep=|\r\n" + table("|", "\r\n"),
    "tabs.tsv.gz": gzip.compress(table("\t")),
    "utf16.tsv": table("\t", "\r\n").decode().encode("utf-16"),
    "groups.parquet": columnar(pq.write_table, row_group_size=7),
    "one-group.parquet": columnar(pq.write_table),
    "file.arrow": columnar(pyarrow.feather.write_feather, chunksize=20),
    "stream.arrow": columnar(arrow_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_reads_whole_and_in_pieces_and_across_a_raised_budget(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(FILES[name])
    build(path, tmp_path / "whole")
    assert texts_of(tmp_path / "whole") == TEXTS

    build(path, tmp_path / "cut", unit_bytes=512, tokens=2000)
    assert 10 < len(texts_of(tmp_path / "cut")) < 100
    report = build(path, tmp_path / "cut", unit_bytes=512)
    assert texts_of(tmp_path / "cut") == TEXTS
    assert report.info.sources["default"]["train"].shards > 3
    whole, cut = (
        list(tokenreel.open_dataset(tmp_path / out).origins()) for out in ("whole", "cut")
    )
    assert whole == cut


CUTTABLE = [name for name in FILES if not name.endswith((".csv", ".tsv"))]


@pytest.mark.parametrize("name", CUTTABLE)
def test_a_cut_file_is_never_taken_as_complete(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][:-7])
    with pytest.raises(InputError, match=f"{name}.* cut"):
        build(tmp_path / name, tmp_path / "out", on_error="skip", unit_bytes=2048)
    assert tokenreel.open_dataset(tmp_path / "out").info.status == "failed"

    (tmp_path / name).write_bytes(FILES[name])
    build(tmp_path / name, tmp_path / "out", unit_bytes=2048)
    assert texts_of(tmp_path / "out") == TEXTS


@pytest.mark.parametrize("unit_bytes", [256, 2**20])
@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("file", [(1, "one\ntwo\n \n\n  three é\n" * 30)]),
        (
            "line",
            [
                (5 * i + n, t)
                for i in range(30)
                for n, t in ((1, "one"), (2, "two"), (5, "  three é"))
            ],
        ),
        (
            "paragraph",
            [
                (1, "one\ntwo"),
                *((5 * i, "  three é\none\ntwo") for i in range(1, 30)),
                (150, "  three é"),
            ],
        ),
    ],
)
def test_text_files_by_file_line_and_paragraph(tmp_path, document, expected, unit_bytes):
    (tmp_path / "a.txt").write_bytes(
        ("one\r\ntwo\r\n \r\n\r\n  three é\r\n" * 30).encode("utf-8-sig")
    )
    build(tmp_path / "a.txt", tmp_path / "out", document=document, unit_bytes=unit_bytes)
    numbers = [origin.line for origin in tokenreel.open_dataset(tmp_path / "out").origins()]
    assert list(zip(numbers, texts_of(tmp_path / "out"), strict=True)) == expected


def test_nested_keys_and_ids(tmp_path):
    records = [{"meta": {"body": [text], "key": f"k{i}"}} for i, text in enumerate(TEXTS[:3])]
    (tmp_path / "a.jsonl").write_bytes(lines(records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "b.parquet")
    build(
        [tmp_path / "a.jsonl", tmp_path / "b.parquet"],
        tmp_path / "out",
        text_key="meta.body.0",
        id_key="meta.key",
    )
    assert texts_of(tmp_path / "out") == TEXTS[:3] * 2
    assert list(tokenreel.open_dataset(tmp_path / "out").origins()) == [
        (str(tmp_path / name), i + 1, f"k{i}")
        for name in ("a.jsonl", "b.parquet")
        for i in range(3)
    ]


def test_a_saved_hugging_face_dataset(tmp_path):
    import datasets

    splits = {"train": RECORDS[:100], "validation": RECORDS[100:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "validation": 1})
    build(tmp_path / "saved", tmp_path / "out", validation_inputs=[tmp_path / "saved"])
    assert texts_of(tmp_path / "out") == TEXTS[:100]
    assert texts_of(tmp_path / "out", split="validation") == TEXTS[100:]

    next((tmp_path / "saved" / "train").glob("data-00001*")).unlink()
    with pytest.raises(InputError, match="has no data-00001"):
        build(tmp_path / "saved", tmp_path / "other")


def test_folders_and_globs_have_a_fixed_order_and_report_what_they_pass_over(tmp_path):
    for name in ("b.jsonl", "a/z.jsonl", "a.b/y.jsonl", "B.jsonl", ".hidden/x.jsonl"):
        write_jsonl(tmp_path / "in" / name, [name])
    for name in ("c.txt", "README.md", "photo.png"):
        (tmp_path / "in" / name).write_text(name)
    (tmp_path / "in" / "a" / "loop").symlink_to(tmp_path / "in")
    for _ in range(2):  # the second time, the output is inside the input
        said = run(
            "build", "in", "in/b.jsonl", "--tokenizer", "bytes", "--out", "in/out", cwd=tmp_path
        )
    assert texts_of(tmp_path / "in/out") == [
        "B.jsonl",
        "a/z.jsonl",
        "a.b/y.jsonl",
        "b.jsonl",
        "c.txt",
    ]
    assert "is up to date" in said.stdout
    for name in ("README.md", "photo.png", ".hidden", "read once"):
        assert name in said.stderr

    build(tmp_path / "in/a*/*.jsonl", tmp_path / "globbed")
    assert texts_of(tmp_path / "globbed") == ["a/z.jsonl", "a.b/y.jsonl"]


def test_skips_are_counted_and_the_report_adds_up(tmp_path):
    values = ["good", None, "", " \n\t", float("nan"), "lone \ud800 half", 5, "fine"]
    (tmp_path / "a.jsonl").write_bytes(lines({"text": v} for v in values) + b"\n{oops\n")
    report = build(tmp_path / "a.jsonl", tmp_path / "out", on_error="skip")
    assert texts_of(tmp_path / "out") == ["good", "lone \ufffd half", "fine"]
    counts = {key: count for key, count in report.counts["default"].items() if count}
    assert counts == {
        "records": 9,
        "written": 3,
        "null": 2,
        "empty": 2,
        "broken": 2,
        "surrogates": 1,
    }
    assert "9 records read = 3 written + 2 null + 2 empty or only whitespace + 2 broken" in str(
        report
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_broken_record_names_its_line_and_skip_continues_the_same_build(tmp_path, name, capsys):
    data = jsonl(TEXTS[:100]) + b'{"text": "unclosed}\n' + jsonl(TEXTS[100:]) + b"\xff\n"
    path, out = tmp_path / name, tmp_path / "out"
    path.write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    with pytest.raises(
        InputError, match=f"{name}, line 101: it is not valid JSON.*--on-error skip"
    ):
        build(path, out, unit_bytes=512)
    committed = {file: file.stat().st_ino for file in out.glob("shards/*/*")}
    assert committed

    build(path, out, unit_bytes=512, on_error="skip")
    assert texts_of(out) == TEXTS
    assert committed == {file: file.stat().st_ino for file in committed}
    logged = [line for line in capsys.readouterr().err.splitlines() if line.startswith("skipped")]
    assert [line.split(", ")[1].split(":")[0] for line in logged] == ["line 101", "line 155"]


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        (
            "a.jsonl",
            b'{"content": "x", "meta": {"url": 1}}\n',
            InputError,
            "found: 'content', 'meta.url'.*--text-key",
        ),
        ("a.csv", b"body;n\nx;1\n", InputError, "found: 'body', 'n'"),
        (
            "a.parquet",
            columnar(lambda t, o: pq.write_table(t.rename_columns(["n", "body"]), o)),
            InputError,
            "found: 'n', 'body'",
        ),
        ("a.txt", "ok\ncafé".encode("cp1252"), InputError, "line 2: it is not UTF-8.*--encoding"),
        (
            "a.csv",
            "text\ncafé\n".encode("cp1252"),
            InputError,
            "line 2: it is not UTF-8.*--encoding",
        ),
        (
            "a.jsonl",
            CLEAN.decode().encode("utf-16-le"),
            InputError,
            "UTF-16 with no byte order mark.*--encoding",
        ),
        ("a.csv", b"text\none\ntwo, three\n", InputError, "line 3: it has 2 fields"),
        ("a.csv", b'text\n"one\ntwo\n', InputError, "line 2: the file is cut"),
        ("a.jsonl", b'["id1", "hello"]\n["id2", "you"]\n', InputError, "more follows the array"),
        ("a.jsonl", b'{"text": "a"}\r{"text": "b"}\r', InputError, "CR alone"),
        ("a.jsonl.gz", b"", InputError, "cut or empty"),
        ("a.jsonl", b"", InputError, "no documents"),
        ("a.dat", CLEAN, UsageError, "--format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_cause_and_the_fix(tmp_path, name, data, error, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=message):
        build(tmp_path / name, tmp_path / "out")


def test_the_options_that_errors_name_fix_them_without_force(tmp_path):
    (tmp_path / "a.dat").write_bytes('{"body": "café"}\n'.encode("cp1252"))
    options = {"format": "json"}
    for fix in ({"encoding": "cp1252"}, {"text_key": "body"}):
        with pytest.raises(InputError):
            build(tmp_path / "a.dat", tmp_path / "out", **options)
        options |= fix
    build(tmp_path / "a.dat", tmp_path / "out", **options)
    assert texts_of(tmp_path / "out") == ["café"]


def test_missing_and_unreadable_inputs_are_errors(tmp_path):
    with pytest.raises(NotFoundError, match="no input at"):
        build(tmp_path / "*.jsonl", tmp_path / "out")
    write_jsonl(tmp_path / "in" / "a.jsonl", TEXTS)
    (tmp_path / "in" / "b.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"cannot read .*b\.jsonl"):
        build(tmp_path / "in", tmp_path / "out")
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(InputError, match="not a regular file"):
        build(tmp_path / "pipe.jsonl", tmp_path / "out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_document_past_the_limit_is_refused_or_skipped(tmp_path, name):
    data = jsonl(["before", "x" * (MAX_DOCUMENT_BYTES + 2**21), "after"])
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    with pytest.raises(InputError, match="line 2: the record is larger than 32 MiB"):
        build(tmp_path / name, tmp_path / "out", unit_bytes=1024)
    build(tmp_path / name, tmp_path / "out", unit_bytes=1024, on_error="skip")
    assert texts_of(tmp_path / "out") == ["before", "after"]
    assert [origin.line for origin in tokenreel.open_dataset(tmp_path / "out").origins()] == [1, 3]


def test_a_huge_file_is_refused_without_reading_it_all(tmp_path):
    for name, document in (("a.txt", "file"), ("a.txt", "paragraph"), ("a.jsonl", "file")):
        with (tmp_path / name).open("wb") as file:
            file.write(b"text" * 2**14)
            file.truncate(2**40)
        with pytest.raises(InputError, match="larger than 32 MiB"):
            build(tmp_path / name, tmp_path / "out", document=document)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, lzma.compress, bz2.compress])
def test_a_damaged_later_stream_is_not_the_end_of_the_file(tmp_path, compress):
    whole = compress(CLEAN)
    (tmp_path / "a.jsonl").write_bytes(whole + b"?" + whole[1:] + whole)
    with pytest.raises(InputError, match="cut or damaged"):
        build(tmp_path / "a.jsonl", tmp_path / "out", on_error="skip")


def test_an_arrow_stream_cut_between_batches(tmp_path):
    with pa.OSFile(str(tmp_path / "a.arrow"), "wb") as file:
        rows = pa.table({"text": ["a", "b"]})
        pa.ipc.new_stream(file, rows.schema).write_table(rows)
    with pytest.raises(InputError, match="end-of-stream"):
        build(tmp_path / "a.arrow", tmp_path / "out")


def test_a_recursive_glob_survives_loops_and_reports_hidden_files(tmp_path, capsys):
    for name in ("a/x.py", "b/c/y.py", "b/.z.py"):
        write_jsonl(tmp_path / "in" / name, [name])
    for name in "ab":
        (tmp_path / "in" / name / "up").symlink_to("..")
    build(tmp_path / "in/**/*.py", tmp_path / "out", format="json")
    assert texts_of(tmp_path / "out") == ["a/x.py", "b/c/y.py"]
    assert ".z.py" in capsys.readouterr().err
