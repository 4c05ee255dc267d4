"""Inputs, copies and builds, on a real S3 server."""

import gzip
import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.buckets import keys, put, unreliable
from tests.support import (
    TOKENREEL,
    Process,
    Service,
    build,
    content,
    jsonl,
    make_texts,
    run,
    texts_of,
    wait_until,
    write_jsonl,
)
from tokenreel import InputError


def test_inputs_give_what_the_same_files_on_disk_do(s3, tmp_path):
    texts, table = make_texts(900), io.BytesIO()
    pq.write_table(pa.table({"text": texts[600:]}), table, row_group_size=50)
    files = {
        "a b/ü%20.jsonl": jsonl(texts[:300]),
        "a b.jsonl.gz": gzip.compress(jsonl(texts[300:600])),
        "c.parquet": table.getvalue(),
        ".hidden/d.jsonl": b"junk",
        "_SUCCESS": b"",
    }
    for name, data in files.items():
        put(s3, f"in/{name}", data)
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    put(s3, "in2/other.jsonl", b"junk")
    s3.fault = unreliable()
    remote = build(f"{s3.top}/in", tmp_path / "remote", unit_bytes=4096)
    assert texts_of(tmp_path / "remote") == texts
    assert remote.info == build(tmp_path / "in", tmp_path / "local", unit_bytes=4096).info
    assert build(f"{s3.top}/in", tmp_path / "remote", unit_bytes=4096).cached

    build(f"{s3.top}/in/*.parquet", tmp_path / "glob")
    assert texts_of(tmp_path / "glob") == texts[600:]
    put(s3, "in/a b.jsonl.gz", gzip.compress(jsonl(texts[:5])))
    with pytest.raises(tokenreel.MismatchError, match="has changed"):
        build(f"{s3.top}/in", tmp_path / "remote", unit_bytes=4096)
    for url, problem in ((f"{s3.top}/none", "no input at"), ("ftp://a/b.txt", "Give a path")):
        assert (
            problem
            in run("build", url, "--tokenizer=bytes", "--out", tmp_path / "x", ok=False).stderr
        )


def test_an_input_that_is_replaced_in_mid_build_is_refused(s3, tmp_path):
    put(s3, "a.jsonl", jsonl(make_texts(300)))
    s3.fault = lambda method, path: (
        method == "GET" and put(s3, "a.jsonl", jsonl(make_texts(400, "x")))
    )
    with pytest.raises(InputError, match="replaced while being read"):
        build(f"{s3.top}/a.jsonl", tmp_path / "data")


def test_a_listing_of_several_pages_is_whole(s3):
    from tokenreel.builder.inputs.remote import list_objects

    names = [f"{number:04}.txt" for number in range(1003)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: put(s3, name, b"x"), names))
    assert [url for url, _ in list_objects(s3.top)] == [f"{s3.top}/{name}" for name in names]
    assert any("continuation-token" in path for _, path in s3.seen)


def test_a_killed_push_shows_nothing_and_carries_on(s3, mix, tmp_path):
    stall = threading.Event()
    s3.fault = lambda method, path: method == "PUT" and len(s3.seen) > 25 and stall.wait(30)
    with Process(*TOKENREEL, "push", mix, f"{s3.top}/mix"):
        wait_until(lambda: len(s3.seen) > 26)
    stall.set()
    assert "no manifest" in run("pull", f"{s3.top}/mix", tmp_path / "copy", ok=False).stderr

    files = len(content(mix)) - 2  # all but the record and its check
    s3.fault, s3.seen = unreliable(), []
    copied = int(run("push", mix, f"{s3.top}/mix").stdout.split(": ")[1].split()[0])
    assert 0 < copied <= files - 15
    assert "/manifest/" in [path for method, path in s3.seen if method == "PUT"][-1]
    run("pull", f"{s3.top}/mix", tmp_path / "copy")
    assert content(tmp_path / "copy") == content(mix)
    assert "0 files copied" in run("pull", f"{s3.top}/mix", tmp_path / "copy").stdout


def test_damage_is_never_copied(s3, tmp_path):
    np.arange(9_000_000).astype("<u2").tofile(tmp_path / "a.bin")  # more than one part
    run("import", tmp_path / "a.bin", "--dtype=uint16", "--out", tmp_path / "data")
    with (tmp_path / "a.bin").open("r+b") as file:
        file.write(b"\1")
    assert "a.bin is damaged" in run("push", tmp_path / "data", s3.top, ok=False).stderr
    assert not [key for key in keys(s3) if key.endswith((".tokens", ".json"))]

    with (tmp_path / "a.bin").open("r+b") as file:
        file.write(b"\0")
    run("push", tmp_path / "data", s3.top)
    run("pull", s3.top, tmp_path / "whole")
    (tmp_path / "a.bin").unlink()
    assert "intact" in run("verify", tmp_path / "whole").stdout
    [key] = (key for key in keys(s3) if key.endswith(".ends"))
    s3.client.put_object(Bucket="data", Key=key, Body=bytes(8))
    assert f"{key} is damaged" in run("pull", s3.top, tmp_path / "bad", ok=False).stderr
    assert not list((tmp_path / "bad").glob("manifest/*"))
    run("push", tmp_path / "whole", s3.top, "--force")
    run("pull", s3.top, tmp_path / "bad")


def test_a_copy_in_a_folder_is_updated_but_never_rolled_back_or_replaced(tmp_path):
    inputs = [write_jsonl(tmp_path / f"{name}.jsonl", make_texts(30, name)) for name in "ab"]
    old, new, other, drive = (tmp_path / name for name in ("old", "new", "other", "drive"))
    build(inputs[:1], old)
    shutil.copytree(old, new)
    build(inputs, new)
    build(inputs[1:], other)
    run("push", old, drive)
    assert "5 files copied" in run("push", new, drive).stdout
    assert "left as it is" in run("push", old, drive).stdout
    assert "holds another dataset" in run("push", other, drive, ok=False).stderr
    assert content(drive) == content(new)
    run("push", other, drive, "--force")
    assert content(drive) == content(other)
    next(drive.glob("manifest/*.xxh3")).unlink()  # as a kill at the last moment leaves it
    run("push", other, drive)
    assert content(drive) == content(other)


def test_a_build_is_restored_from_its_store_before_anything_is_tokenized(s3, tmp_path):
    texts, options = make_texts(300), {"unit_bytes": 2048, "store": f"{s3.top}/data"}
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    corpus.write_bytes(jsonl(texts[:200]) + b"{broken\n" + jsonl(texts[200:]))
    with pytest.raises(InputError):
        build(corpus, tmp_path / "first", **options)
    done = [path.name for path in (tmp_path / "first").glob("shards/*/*")]
    assert len(done) > 8

    s3.seen.clear()
    assert not build(corpus, tmp_path / "second", on_error="skip", **options).cached
    assert all(any(name in path for _, path in s3.seen) for name in done)
    assert not [p for method, p in s3.seen if method == "PUT" and p.rpartition("/")[2] in done]
    assert build(corpus, tmp_path / "third", on_error="skip", **options).cached
    assert texts_of(tmp_path / "third") == texts
    with pytest.raises(tokenreel.MismatchError, match=f"the store {s3.top}/data was built from"):
        build(write_jsonl(tmp_path / "b.jsonl", texts), tmp_path / "fourth", **options)
    assert not (tmp_path / "fourth").exists()


def test_an_output_under_its_inputs_is_not_read_and_any_name_will_do(s3):
    put(s3, "a[1].jsonl", jsonl(make_texts(9)))
    assert [build(s3.top, f"{s3.top}/out#1 %41").cached for _ in range(2)] == [False, True]
    assert f"{s3.prefix}/out#1 %41/shards/default" in {key.rpartition("/")[0] for key in keys(s3)}
    assert build(f"{s3.top}/a[1].jsonl", f"{s3.top}/out#2").counts["default"]["written"] == 9


def test_a_builder_service_writes_into_a_bucket(s3, tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", make_texts(300))
    with Service("builder", s3.top, "--allow", tmp_path) as builder:
        for verb in ("is built", "is up to date"):
            flags = "--tokenizer=bytes", "--out=data", "--builder", builder.address
            assert f"{s3.top}/data {verb}" in run("build", corpus, *flags).stdout
        refused = run("build", f"{s3.top}/a.jsonl", *flags, ok=False).stderr
        assert "outside what this builder may read" in refused
    run("pull", f"{s3.top}/data", tmp_path / "copy")
    assert texts_of(tmp_path / "copy") == make_texts(300)
