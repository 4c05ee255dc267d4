"""With many shards, nothing is done for each on opening, nor for a whole one on reading."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenreel
from tests.linked import link_indexes, linked_dataset, write_shard
from tests.support import Process, build, make_texts, plainly, write_jsonl
from tokenreel import DataError, Loader
from tokenreel.store import columns, snapshot
from tokenreel.store.array import TokenArray
from tokenreel.store.indexes.file import Derivation
from tokenreel.store.shard import ShardWriter
from tokenreel.store.snapshot import FEW_SHARDS, Snapshot
from tokenreel.values import plain

RUN = {"seq_len": 128, "global_batch_size": 16, "device": "numpy"}
CASES = {
    "masked": {"document_mask": True},
    "bestfit": {"layout": "bestfit", "document_mask": True},
    "documents": {"layout": "documents"},
}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return write_shard(tmp_path_factory.mktemp("shard") / "one", 1_000_000, 20_000)


@pytest.fixture(scope="module")
def many(shard, tmp_path_factory):
    return linked_dataset(tmp_path_factory.mktemp("many") / "out", shard, 3, FEW_SHARDS // 2)


def by_blocks(monkeypatch):
    monkeypatch.setattr(columns, "_MOST_KEPT_ITEMS", 0)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 700), st.sampled_from([1, 2, 900])), min_size=1, max_size=6)
)
def test_searching_by_blocks_finds_each_positions_document(tmp_path_factory, runs):
    """Runs of short and long documents defeat guessing by proportion."""
    top = tmp_path_factory.mktemp("uneven")
    lengths = np.repeat([length for _, length in runs], [count for count, _ in runs])
    count, tokens = len(lengths), np.zeros(lengths.sum(), np.uint32)
    writer = ShardWriter(top, "one", "uint32")
    writer.add(tokens, lengths, ["a"] * count, [1] * count, [None] * count)
    dataset = linked_dataset(top / "out", (top, plain(writer.finish())), 1, 2)
    edges = np.append(0, np.cumsum(np.tile(lengths, 2)))
    documents = np.random.default_rng(0).permutation(2 * count)
    with pytest.MonkeyPatch.context() as patch:
        by_blocks(patch)
        array = TokenArray.of(Snapshot.open(dataset).split("s0", "train"))
        starts, stops = array.document_spans(documents)
        assert (starts == edges[documents]).all()
        assert (stops == edges[documents + 1]).all()
        assert (array.document_at(starts) == documents).all()
        assert (array.document_at(stops - 1) == documents).all()


@pytest.mark.parametrize("case", CASES)
def test_looking_up_by_blocks_gives_the_batches_that_whole_tables_do(
    shard, tmp_path, monkeypatch, case
):
    def read():
        loader = Loader(dataset, **RUN | CASES[case], max_steps=40)
        loader.amend(quarantine=[("s1", number) for number in range(0, 40_000, 7)])
        return plainly(loader), loader.locate(("s0", 23_456), steps=range(10**5))

    dataset = linked_dataset(tmp_path / "out", shard, 2, 2)
    expected = read()
    by_blocks(monkeypatch)
    assert read() == expected


@pytest.mark.parametrize("case", CASES)
def test_a_row_reads_a_few_blocks_and_no_whole_table(many, monkeypatch, case):
    monkeypatch.setenv("TOKENREEL_READ_WITH", "pread")
    if "layout" in CASES[case]:
        link_indexes(many, tokenreel.Settings(seq_len=128, global_batch_size=16, **CASES[case]))
    loader = Loader(many, **RUN | CASES[case], max_steps=20)
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(preadv(*given)) or sizes[-1])
    monkeypatch.setattr(Derivation, "derive", None)
    rows = sum(len(batch.row_ids) for batch in loader)
    assert 4096 < sum(sizes) / rows < 40_000  # a shard's ends alone have 160,000 bytes


def test_a_node_parses_a_large_manifest_once_and_looks_at_no_shard(many, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENREEL_CACHE", str(tmp_path))
    parsed, looked_at, read_records, stat = [], [], snapshot.read_records, os.stat

    def watched(*arguments):
        records = read_records(*arguments)
        parsed.extend(filter(None, [records.manifest]))
        return records

    monkeypatch.setattr(snapshot, "read_records", watched)
    monkeypatch.setattr(os, "stat", lambda path, **k: looked_at.append(path) or stat(path, **k))
    expected = plainly(Loader(many, **RUN, max_steps=2))
    assert (plainly(Loader(many, **RUN, max_steps=2)), len(parsed)) == (expected, 1)
    assert [path for path in looked_at if "/train-" in str(path)] == []

    [summary] = tmp_path.glob("*/*.summary")
    summary.write_bytes(summary.read_bytes().replace(b"train-000001", b"train-000002"))
    assert (plainly(Loader(many, **RUN, max_steps=2)), len(parsed)) == (expected, 2)


def test_a_summary_is_not_used_for_another_dataset_in_the_same_place(shard, tmp_path):
    for shards in (FEW_SHARDS + 1, FEW_SHARDS + 2):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        info = tokenreel.open_dataset(linked_dataset(tmp_path / "out", shard, 1, shards)).info
        assert info.sources["s0"]["train"].shards == shards


def test_a_missing_shard_of_many_is_named_when_it_is_read(shard, tmp_path):
    linked_dataset(tmp_path / "out", shard, 1, FEW_SHARDS + 1)
    [missing] = tmp_path.glob("out/shards/s0/train-000001-*.tokens")
    missing.unlink()
    loader = Loader(tmp_path / "out", **RUN, row_ids=[1_500_000 // 128])
    with pytest.raises(DataError, match=f"cannot read .*{missing.name}"):
        next(iter(loader))


def test_ranks_that_start_together_derive_each_index_once(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(9000)), tmp_path / "out", unit_bytes=2**15)
    (tmp_path / "sitecustomize.py").write_text(f"""import sys
def note(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".index"):
        with open({str(tmp_path / "written")!r}, "a") as file:
            print(arguments[1], file=file)
sys.addaudithook(note)""")
    script = f"""import sys, tokenreel
print(tokenreel.Loader(sys.argv[1], **{RUN}, layout="bestfit").digest(range(50)))"""
    variables = os.environ | {
        "TOKENREEL_CACHE": str(tmp_path / "cache"),
        "PYTHONPATH": str(tmp_path),
    }
    command = sys.executable, "-c", script, tmp_path / "out"
    ranks = [Process(*command, env=variables, stdout=subprocess.PIPE) for _ in range(4)]
    said = {int(rank.communicate()[0]) for rank in ranks}
    assert said == {Loader(tmp_path / "out", **RUN, layout="bestfit").digest(range(50))}
    written = (tmp_path / "written").read_text().splitlines()
    assert len(written) == len(set(written)) == len(list(tmp_path.glob("out/shards/*/*.ends"))) > 8
