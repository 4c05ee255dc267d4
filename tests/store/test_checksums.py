"""Every block that a batch is made from is checked as it is read, and so is the manifest."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import tokenreel
from tests.support import build, drop_checksums, make_texts, marks, run, write_jsonl
from tokenreel import DataError, Loader
from tokenreel.store.ranges import tracked

RUN = {"seq_len": 100, "global_batch_size": 50, "document_mask": True, "device": "numpy"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Two shards, whose tokens and ends each take several blocks."""
    top = tmp_path_factory.mktemp("built")
    build(write_jsonl(top / "a.jsonl", make_texts(3000)), top / "out", unit_bytes=90_000)
    return top / "out"


@pytest.fixture(params=["mmap", "pread"])
def copy(built, tmp_path, monkeypatch, request):
    monkeypatch.setenv("TOKENREEL_READ_WITH", request.param)
    return shutil.copytree(built, tmp_path / "copy")


def epoch(dataset):
    with Loader(dataset, **RUN) as loader:
        return marks(loader, 10**6)


def documented_checksums(data, sha256):
    blocks = (data[at : at + 4096].ljust(4096, b"\0") for at in range(0, len(data), 4096))
    return b"".join(
        struct.pack("<Q", xxh3_64_intdigest(block) ^ ((int(sha256[:16], 16) + number) % 2**64))
        for number, block in enumerate(blocks)
    )


def test_builds_and_imports_write_what_the_format_document_says(built, tmp_path):
    (np.arange(70_000, dtype="<u4") % 1000).tofile(tmp_path / "a.bin")
    flags = "--format=nanogpt", "--dtype=uint32", "--eos=999", "--out", tmp_path / "imported"
    run("import", tmp_path / "a.bin", *flags)
    for dataset in (built, tmp_path / "imported"):
        [record] = dataset.glob("manifest/*.json")
        check = record.with_suffix(".xxh3").read_text()
        assert check == f"{xxh3_64_hexdigest(record.read_bytes())}\n"
        for shard in json.loads(record.read_text())["sources"]["default"]["splits"]["train"]:
            files = shard["files"]
            expected = b""
            for file in (files["tokens"], files["ends"]):
                path = dataset / file.get("outside", file)["path"]
                expected += documented_checksums(path.read_bytes(), file["sha256"])
            assert (dataset / files["checksums"]["path"]).read_bytes() == expected


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


@pytest.mark.parametrize("kind", ["tokens", "ends", "checksums"])
def test_a_bit_flipped_before_opening_is_refused_until_a_good_copy_is_back(built, copy, kind):
    path = min(copy.glob(f"shards/*/*.{kind}"))
    original = path.read_bytes()
    path.write_bytes(flipped(original))
    with pytest.raises(DataError, match=path.name):
        epoch(copy)
    path.unlink()
    path.write_bytes(original)
    assert epoch(copy) == epoch(built)


def test_blocks_that_have_changed_places_with_their_checksums_are_refused(copy):
    for kind, size in (("tokens", 4096), ("checksums", 8)):
        path = min(copy.glob(f"shards/*/*.{kind}"))
        data = path.read_bytes()
        path.write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    with pytest.raises(DataError, match="does not match its checksum"):
        epoch(copy)


def test_a_changed_digit_in_the_manifest_is_refused(built, tmp_path):
    [record] = shutil.copytree(built, tmp_path / "copy").glob("manifest/*.json")
    record.write_text(record.read_text().replace('"eos_id": 256', '"eos_id": 255'))
    with pytest.raises(DataError, match=f"{record.name} is damaged: it does not match"):
        tokenreel.open_dataset(tmp_path / "copy")


def test_checksums_change_no_fingerprint_state_or_batch(built, copy):
    drop_checksums(copy)
    assert tokenreel.open_dataset(copy).info == tokenreel.open_dataset(built).info
    assert Loader(copy, **RUN).state_dict() == Loader(built, **RUN).state_dict()
    assert epoch(copy) == epoch(built)


def test_reading_makes_no_stat_call_and_hashes_no_whole_file_even_after_chmod(copy, monkeypatch):
    loader = Loader(copy, **RUN)
    expected = marks(loader, 10**6)
    for path in copy.glob("shards/*/*"):
        path.chmod(0o400)
    looked_at, stat = [], os.stat
    monkeypatch.setattr(tracked, "sha256_of", None)
    monkeypatch.setattr(os, "stat", lambda path, **k: looked_at.append(path) or stat(path, **k))
    loader.seek(step=0)
    assert marks(loader, 10**6) == expected
    assert [path for path in looked_at if "/shards/" in str(path)] == []
