"""Files that are easily taken for something else are read rightly, warned of, or named."""

import io
import json
import lzma
import resource
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.support import build, jsonl, run, texts_of, write_jsonl
from tokenreel import InputError
from tokenreel.builder.importing import Import, run_import
from tokenreel.builder.inputs import text as text_format
from tokenreel.builder.source_recipe import SourceRecipe

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 12\n" % (b"ab" * 32)
QUOTED = b'id\ttext\n1\t"Wait.\n2\tGo.\n3\tLate."\n4\tEnd.\n'
STORIES = b"A cat.\r\n<|endoftext|>\r\n  A dog.\r\n\r\nFast.\r\n<|endoftext|>\r\n"
RECORDS = [{"id": 0, "text": "one"}, {"id": 1, "text": "two"}]
BOTH = ["one", "two"]


def built(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return build(tmp_path / name, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("name", "data", "options", "texts"),
    [
        ("a.csv", b'id,text,"size, bytes"\n1,    return x,12\n', {}, ["    return x"]),
        ("a.csv", b"id,text, size\n1,  x,12\n", {}, ["  x"]),
        ("a.csv", b'id, text\n1, "one, two"\n', {}, ["one, two"]),
        ("a.csv", b"ID;Text\n1;one\n", {}, ["one"]),
        ("a.csv", b"Text,text\nno,yes\n", {}, ["yes"]),
        ("a.csv", b'id,text\n1,"a\nb, c"\n', {}, ["a\nb, c"]),
        ("a.tsv", QUOTED, {"quotes": False}, ['"Wait.', "Go.", 'Late."', "End."]),
        ("a.txt", STORIES, {"separator": "<|endoftext|>"}, ["A cat.", "  A dog.\n\nFast."]),
        ("a.txt", b"one\r\n--\r\ntwo -- three", {"separator": "\n--\n"}, ["one", "two -- three"]),
    ],
)
def test_is_read_as_it_was_meant(tmp_path, name, data, options, texts):
    assert built(tmp_path, name, data, **options).warnings == []
    assert texts_of(tmp_path / "out") == texts


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.tsv", QUOTED, ["a.tsv, line 2: a quote joins lines", "--no-quotes"]),
        ("a.csv", QUOTED.replace(b"\t", b","), ["a.csv, line 2: a quote joins lines"]),
        ("a.csv", b"id, text\n1,     return x\n", ["line 2", "put the texts in quotes"]),
        ("a.txt", STORIES, ["--separator '<|endoftext|>'"]),
        ("a.txt", b"one\n</s>\ntwo\n", ["--separator '</s>'"]),
    ],
)
def test_a_doubtful_reading_is_warned_of(tmp_path, name, data, said):
    [warning] = built(tmp_path, name, data).warnings
    assert all(part in warning for part in said)


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ({"version": 1, "data": RECORDS, "more": [[], {"a": [1]}]}, "data"),
        ({"result": {"rows": RECORDS}}, "result.rows"),
        ({"id": {"0": 0, "1": 1}, "text": {"0": "one", "1": "two"}}, "'text'"),  # pandas' default
        ({"text": BOTH}, "'text'"),
        ({"0": RECORDS[0], "1": RECORDS[1]}, "."),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_the_advice_for_wrapped_records_works(tmp_path, value, key, indent):
    data = json.dumps(value, indent=indent).encode()
    with pytest.raises(InputError, match=f"--records-key {key}"):
        built(tmp_path, "a.json", data)
    built(tmp_path, "a.json", data, records_key=key.strip("'"))
    assert texts_of(tmp_path / "out") == BOTH


@pytest.mark.parametrize(
    ("name", "data", "options", "said"),
    [
        ("a.txt", b"a\n\nb", {"separator": r"\n\n"}, "does not have the separator"),
        ("a.jsonl", jsonl(BOTH), {"separator": "x"}, "`separator` is for text files"),
        ("a.txt", b"a\rb\rc\n", {"document": "line"}, "a CR alone does not end a line"),
        ("a.txt", b"a\r\rb\n\n", {"document": "paragraph"}, "a CR alone does not end a line"),
    ],
)
def test_an_option_that_cuts_nothing_is_warned_of(tmp_path, name, data, options, said):
    [warning] = built(tmp_path, name, data, **options).warnings
    assert said in warning


def test_a_wrong_records_key_lists_the_keys(tmp_path):
    with pytest.raises(InputError, match=r"no key 'rows' \(found: 'version', 'data'\)"):
        built(tmp_path, "a.json", {"version": 1, "data": RECORDS}, records_key="rows")
    with pytest.raises(InputError, match="so it is one record"):
        built(tmp_path, "a.json", {"data": {"lang": "en", "text": "one"}}, records_key="data")


def test_separators_are_found_across_blocks_and_after_overlong_documents(monkeypatch):
    monkeypatch.setattr(text_format, "MAX_DOCUMENT_BYTES", 20)
    parts = [b"a\nb", b"x\n" * 40, b"c" * 20, b"d" * 21, b"e"]
    for block in range(1, 40):
        monkeypatch.setattr(text_format, "_BLOCK", block)
        stream = io.BufferedReader(io.BytesIO(b"<sep>".join(parts)))
        records = text_format.parse_separated(stream, SourceRecipe("a", separator="<sep>"))
        found = [(line, isinstance(text, str) and text) for line, text, _, _ in records]
        assert found == [(1, "a\nb"), (2, False), (42, "c" * 20), (42, False), (42, "e")]


def archive(kind):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as packed:
            packed.writestr("a.jsonl", jsonl(BOTH))
        return out.getvalue()
    with tarfile.open(fileobj=out, mode="w") as packed:
        packed.addfile(tarfile.TarInfo("urlsf_subset00.txt"))
    return lzma.compress(out.getvalue())


@pytest.mark.parametrize(
    ("name", "data", "options", "said"),
    [
        *[
            (f"a.{suffix}", POINTER, {"on_error": "skip"}, "a Git LFS pointer.*git lfs pull")
            for suffix in ("txt", "jsonl", "jsonl.zst", "csv", "parquet", "arrow")
        ],
        ("a.zip", archive("zip"), {}, "a zip archive. Unpack it"),
        ("a.zip", archive("zip"), {"format": "json"}, "a zip archive"),
        ("web.xz", archive("tar"), {}, "a tar archive"),
        ("web.xz", archive("tar"), {"format": "text"}, "a tar archive"),
        ("a.txt", b"one\r\rtwo\r\rthree\r", {"document": "paragraph"}, "end in CR alone"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_is_refused_as_what_it_is(tmp_path, name, data, options, said):
    with pytest.raises(InputError, match=said):
        built(tmp_path, name, data, **options)


def test_import_takes_rows_and_names_what_it_cannot(tmp_path):
    rows = np.arange(1, 65, dtype=np.uint16).reshape(4, 16)
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "columns.npy", np.asfortranarray(rows))
    (tmp_path / "pointer.bin").write_bytes(POINTER)
    run_import(Import([str(tmp_path / "rows.npy")], tmp_path / "out"))
    [tokens] = tokenreel.open_dataset(tmp_path / "out").documents()
    assert tokens.tolist() == list(range(1, 65))
    for name, said in {"columns.npy": "ascontiguousarray", "pointer.bin": "Git LFS"}.items():
        with pytest.raises(InputError, match=said):
            run_import(Import([str(tmp_path / name)], tmp_path / "other", dtype="uint16"))


@pytest.mark.parametrize("pattern", ["spark", "spark/**/*.json", "spark/*"])
def test_what_spark_did_not_commit_is_passed_over(tmp_path, pattern):
    write_jsonl(tmp_path / "spark/part-0.json", ["done"])
    write_jsonl(tmp_path / "spark/_temporary/0/part-1.json", ["uncommitted"])
    build(tmp_path / pattern, tmp_path / "out")
    assert texts_of(tmp_path / "out") == ["done"]


def test_held_out_files_among_the_training_files_are_named(tmp_path):
    for name in ("data/train-0", "data/test-0", "validation/a", "data/contest"):
        write_jsonl(tmp_path / "test" / f"{name}.jsonl", [name])
    [warning] = build(tmp_path / "test", tmp_path / "out").warnings
    assert warning.count(".jsonl") == 2
    assert all(part in warning for part in ("test-0", "validation/a", "validation_inputs"))
    assert build(tmp_path / "test/data/[tc][ro]*", tmp_path / "narrow").warnings == []


def test_an_id_key_that_no_record_has_is_reported_and_a_header_s_case_does_not_matter(tmp_path):
    [warning] = built(tmp_path, "a.json", RECORDS, id_key="uid").warnings
    assert "has the id key 'uid'" in warning
    assert built(tmp_path, "a.csv", b"UID,TEXT\n7,one\n", id_key="uid", force=True).warnings == []
    assert [origin.id for origin in tokenreel.open_dataset(tmp_path / "out").origins()] == ["7"]


def test_parquet_is_read_by_bytes_and_not_by_rows(tmp_path):
    """Its footer says 1 MB, since a repeated text is stored once."""
    column = pa.DictionaryArray.from_arrays([0] * 1500, ["a" * 10**6])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 * 2**20,) * 2)

    flags = "--tokenizer", "bytes", "--tokens", "3M", "--workers", 1, "--out", tmp_path / "out"
    assert "3 documents" in run("build", tmp_path / "a.parquet", *flags, preexec_fn=cap).stdout


def test_blank_and_broken_lines_are_counted_and_not_listed(tmp_path, capsys):
    data = b"\n" * 200_000 + jsonl(["one"]) + b"junk\n \n" * 5000 + jsonl(["two"])
    options = {"on_error": "skip", "unit_bytes": 2**14}
    assert built(tmp_path, "a.jsonl", data, **options).counts["default"]["broken"] == 5000
    origins = tokenreel.open_dataset(tmp_path / "out").origins()
    assert [origin.line for origin in origins] == [200_001, 210_002]
    receipts = "".join(path.read_text() for path in tmp_path.glob("out/shards/*/*.receipt"))
    assert receipts.count("not valid JSON") == capsys.readouterr().err.count("not valid JSON") == 10
    assert built(tmp_path, "a.jsonl", data, **options).cached  # read again, in other runs of blanks
