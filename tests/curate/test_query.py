"""The table `documents`, against the records that were built and the batches of a real run."""

import collections
import csv
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.curate.support import build_web, contents, delivered, ids_in, rows, write_records
from tests.support import PROJECT, build, run
from tokenreel import Loader


def test_each_column_says_what_was_built(web, records):
    by_id = {record["id"]: record for own in records.values() for record in own}
    expected = [
        (*key, number, o.id, o.input, o.line, len(tokens), r["meta"]["language"], r["score"])
        for key, documents in contents(web).items()
        for number, (o, tokens) in enumerate(documents)
        for r in [by_id[o.id]]
    ]
    assert len(expected) == len(by_id)
    assert sorted(rows(web, "SELECT * FROM documents")) == sorted(expected)
    twice = "SELECT count(*) FROM documents a JOIN documents b USING (id, line)"
    assert rows(web, twice) == [(len(by_id),)]


def test_datasets_from_release_0_1_and_imported_ones(mix, tmp_path):
    old = PROJECT / "tests/compat/release-0.1/dataset"
    assert rows(old, "SELECT sum(tokens) FROM documents") == [
        (tokenreel.open_dataset(old).info.tokens,)
    ]
    run("export", mix, "--format=megatron", "--source=prose", "--out", tmp_path)
    run("import", tmp_path / "prose-train.bin", "--out", tmp_path / "imported")
    lengths = (
        "SELECT tokens FROM documents WHERE split = 'train' AND source IN ('prose', 'default')"
    )
    assert rows(tmp_path / "imported", lengths) == rows(mix, lengths)


def test_a_users_own_files_join_by_id(tmp_path):
    build(
        write_records(tmp_path / "a.jsonl", [{"id": i, "text": "a" * i} for i in (1, 2, 3)]),
        tmp_path / "out",
    )
    pq.write_table(pa.table({"id": [3, 1], "edu": [5, 0]}), tmp_path / "s.parquet")
    (tmp_path / "s.csv").write_text("id,edu\n3,5\n1,0\n")
    write_records(tmp_path / "s.jsonl", [{"id": "3", "edu": 5}])
    for name in ("s.parquet", "s.csv", "s.jsonl"):
        sql = f"SELECT tokens FROM documents JOIN '{tmp_path / name}' USING (id) WHERE edu > 1"
        assert rows(tmp_path / "out", sql) == [(4,)]


def test_text_stays_text_in_every_output(tmp_path):
    name = "=cmd()\x1b[2J\nnext"
    build(write_records(tmp_path / "a.jsonl", [{"id": name, "text": "a"}]), tmp_path / "out")
    ask = (
        "query",
        tmp_path / "out",
        "SELECT id, sum(tokens) AS n, -1.5 AS x FROM documents GROUP BY 1",
    )
    assert run(*ask).stdout.splitlines()[1].split() == [r"=cmd()\x1b[2J\nnext", "2", "-1.5"]
    assert json.loads(run(*ask, "--json").stdout) == [{"id": name, "n": 2, "x": -1.5}]
    run(*ask, "--out", tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["id", "n", "x"], [f"'{name}", "2", "-1.5"]]
    run(*ask, "--out", tmp_path / "r.parquet")
    assert pq.read_table(tmp_path / "r.parquet")["id"].to_pylist() == [name]


@pytest.mark.parametrize(
    "sql", ["SELECT scroe FROM documents", "SELEC 1", "SELECT id::INT FROM documents"]
)
def test_a_mistake_gets_duckdbs_message_and_the_columns(web, sql):
    with pytest.raises(tokenreel.UsageError, match=r"(?s)Error.*columns source, .*language, score"):
        tokenreel.query(web, sql)


@pytest.mark.parametrize("kind", ["fields", "origins", "ends"])
def test_a_damaged_file_is_named(web, tmp_path, kind):
    path = min(shutil.copytree(web, tmp_path / "web").rglob(f"*.{kind}"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(tokenreel.DataError, match=path.name):
        tokenreel.query(tmp_path / "web", "FROM documents")


def read_so_far(dataset, state):
    found = rows(dataset, "SELECT id, tokens_read, first_step FROM documents", state=state)
    assert all((tokens == 0) == (step is None) for _, tokens, step in found)
    return {name: (tokens, step) for name, tokens, step in found if tokens}


def counted(loader):
    """The same, from the run's own rows. A token that two rows share is the second's."""
    settings = loader.settings
    tokens, first = collections.Counter(), {}
    for step, row, piece in delivered(loader):
        shared = settings.layout == "packed" and settings.shift and piece is row.pieces[-1]
        shared |= (
            settings.layout == "documents" and piece.start + piece.tokens < piece.document.tokens
        )
        if piece.tokens - shared:
            tokens[piece.document.id] += piece.tokens - shared
            first.setdefault(piece.document.id, step)
    return {name: (count, first[name]) for name, count in tokens.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shift": True, "epoch_end": "drop", "shuffle": "block", "block_rows": 5},
        {"layout": "bestfit", "epoch_end": "carry", "max_rows": 50},
        {"layout": "documents", "crop": 3, "bucket_steps": 4, "shift": True},
        {"schedule": [{"step": 5, "weights": {"code": 1}}, {"step": 9, "global_batch_size": 7}]},
    ],
    ids=str,
)
def test_what_was_read_is_what_a_real_run_had(web, settings):
    with Loader(
        web, seq_len=16, global_batch_size=12, max_steps=30, device="numpy", **settings
    ) as loader:
        assert read_so_far(web, loader.state_dict()) == {}
        loader.amend(quarantine=[ids_in(web)[3], ("code", 2)], step=6)
        loader.amend(weights={"prose": 1, "code": 5}, global_batch_size=9, step=12)
        loader.amend(skip=range(2, 4))
        expected = counted(loader)
        assert read_so_far(web, loader.state_dict()) == expected
        held = rows(
            web, "SELECT source, id FROM documents WHERE quarantined", state=loader.state_dict()
        )
    assert len(expected) > 20
    assert sorted(source for source, _ in held) == ["code", "prose"]


def test_a_run_reads_a_document_through_any_view_of_it(web, tmp_path, small_shards):
    tokenreel.select(web, where="score > 3", shuffle=True, out=tmp_path / "good")
    tokenreel.select(web, group_by="language", out=tmp_path / "languages")
    with Loader(web, seq_len=16, global_batch_size=8, max_steps=14, device="numpy") as loader:
        loader.amend(
            step=6, sources={"good": f"{tmp_path}/good:prose"}, weights={"good": 3, "code": 1}
        )
        expected = counted(loader)
        state = loader.state_dict()
    assert read_so_far(web, state) == read_so_far(tmp_path / "languages", state) == expected


def test_a_state_of_other_data_is_refused(web, mix):
    state = Loader(mix, seq_len=8, global_batch_size=2).state_dict()
    with pytest.raises(tokenreel.MismatchError, match="Give the dataset that the run read"):
        tokenreel.query(web, "SELECT 1", state=state)


def test_one_document_and_its_text(web, records):
    dataset = tokenreel.open_dataset(web)
    [(split, number)] = rows(web, "SELECT split, number FROM documents WHERE id = 'code-7'")
    text = dataset.decode(dataset.document("code", split, number))
    assert text == records["code"][7]["text"] + "<|endoftext|>"
    with pytest.raises(tokenreel.NotFoundError, match="no document 500"):
        dataset.document("code", "train", 500)
    with pytest.raises(tokenreel.UsageError, match="-100"):
        dataset.decode([1, -100])


def test_a_run_on_a_view_is_found_from_its_parent_and_from_other_views(tmp_path, records):
    web = build_web(tmp_path, records)
    tokenreel.select(web, where="score > 3", out=web.with_name("good"))
    tokenreel.select(web.with_name("good"), shuffle=True, out=web.with_name("again"))
    with Loader(web.with_name("good"), seq_len=16, global_batch_size=4, max_steps=5) as loader:
        expected = counted(loader)
        state = loader.state_dict()
    assert read_so_far(web, state) == read_so_far(web.with_name("again"), state) == expected


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT interrupted FROM documents", "has the columns"),
        ("FROM documents WHERE id IN (SELECT 7)", "id::VARCHAR"),
        ("SELECT 'infinity'::TIMESTAMP", "Cast it to VARCHAR"),
    ],
)
def test_other_mistakes_in_a_query(web, sql, said):
    assert said in run("query", web, sql, ok=False).stderr
