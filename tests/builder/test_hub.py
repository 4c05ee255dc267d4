import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.builder.hub_stand_in import CONVERTED, REPO, TOKEN, UNAPPROVED, Hub
from tests.support import jsonl, make_texts, run, texts_of, write_jsonl

URL = f"hf://datasets/{REPO}"
CARD = b"""---
configs:
- config_name: web
  data_files:
  - {split: train, path: web/part-*}
  - {split: validation, path: web/held-out.parquet}
- config_name: c4
  data_files:
  - {split: train, path: c4/*.json.gz}
---
"""
WEB, C4 = make_texts(90, "web"), make_texts(40, "c4")


def parquet(texts):
    out = io.BytesIO()
    pq.write_table(pa.table({"body": texts}), out, row_group_size=20)
    return out.getvalue()


FILES = {
    "README.md": CARD,
    "web/part-0.parquet": parquet(WEB[:40]),
    "web/part-1.parquet": parquet(WEB[40:80]),
    "web/held-out.parquet": parquet(WEB[80:]),
    "c4/a.json.gz": gzip.compress(jsonl(C4)),
}


@pytest.fixture
def hub(tmp_path):
    with Hub() as hub:
        hub.commit(FILES)

        def build(*arguments, out="out", ok=True, **environment):
            command = "build", *arguments, "--tokenizer", "bytes", "--out", out
            return run(
                *command, ok=ok, cwd=tmp_path, env=hub.environment(tmp_path / "hf") | environment
            )

        hub.build = build
        yield hub
        hub.shutdown()


def test_by_config_split_and_column_through_failures(hub, tmp_path):
    hub.faults = [503, "cut", 429]
    source = {
        "inputs": f"{URL}?config=web",
        "validation_inputs": f"{URL}?config=web",
        "text_key": "body",
    }
    sources = {"web": source, "c4": {"inputs": f"{URL}?config=c4&split=train"}}
    (tmp_path / "recipe.json").write_text(json.dumps({"sources": sources, "unit_bytes": 512}))
    write_jsonl(tmp_path / REPO / "train.jsonl", ["A local folder of the same name."])
    hub.build("--recipe", "recipe.json")
    assert not hub.faults
    assert texts_of(tmp_path / "out", "web") == WEB[:80]
    assert texts_of(tmp_path / "out", "web", "validation") == WEB[80:]
    assert texts_of(tmp_path / "out", "c4") == C4
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        path.suffix in (".parquet", ".gz") or TOKEN.encode() in path.read_bytes() for path in stored
    )


def test_a_dataset_stays_pinned_to_its_first_commit(hub, tmp_path):
    first = hub.main
    hub.build(f"{URL}/c4/*.gz", "--tokens", 500)
    hub.commit(FILES | {"c4/a.json.gz": gzip.compress(jsonl(["rewritten"]))})
    hub.build(f"{URL}/c4/*.gz")
    hub.build(f"{URL}@{CONVERTED}/c4", out="latest")
    hub.build(f"{URL}@{first}/c4/a.json.gz", out="named")
    assert texts_of(tmp_path / "out") == texts_of(tmp_path / "named") == C4
    assert texts_of(tmp_path / "latest") == ["rewritten"]


@pytest.mark.parametrize("name", ["big.parquet", "big.jsonl.gz", "big.jsonl"])
def test_a_budget_downloads_little_more_than_it_needs(hub, tmp_path, name):
    rng = random.Random(0)
    texts = [rng.randbytes(1500).hex() for _ in range(20_000)]
    data = (
        parquet(texts) if name.endswith("parquet") else jsonl(texts).replace(b'"text"', b'"body"')
    )
    data = gzip.compress(data, 1) if name.endswith("gz") else data
    hub.commit({name: data})
    hub.build(f"{URL}/{name}", "--text-key", "body", "--tokens", "300K", "--workers", 4)
    assert texts_of(tmp_path / "out") == texts[:100]
    assert hub.bytes_sent < len(data) / 3


def test_mistakes_are_explained(hub):
    assert "set HF_TOKEN" in hub.build(URL, ok=False, HF_TOKEN="").stderr
    gated = hub.build(URL, ok=False, HF_TOKEN=UNAPPROVED).stderr
    assert "Accept its terms" in gated
    assert "set HF_TOKEN" not in gated
    assert "['web', 'c4']" in hub.build(URL, ok=False).stderr
    assert (
        "Did you mean 'validation'" in hub.build(f"{URL}?config=web&split=valid", ok=False).stderr
    )
    assert "?config=CONFIG" in hub.build(f"{URL}?name=web", ok=False).stderr
    assert "holds no file" in hub.build(f"{URL}/nothing/*", ok=False).stderr


def test_a_card_is_followed_as_datasets_follows_it_or_refused(hub, tmp_path):
    cards = {  # the file, what the card says of it, the advice, and the options that follow it
        "a.txt": (b"one\ntwo\n", "", "--document line", {"document": "line"}),
        "a.json": (
            b'{"text": "about", "rows": [{"text": "one"}, {"text": "two"}]}',
            "field: rows",
            "--records-key rows",
            {"records_key": "rows"},
        ),
        "a.csv": (b"text|n,m\none|1,2\ntwo|3,4\n", 'sep: "|"', "is '|'", {"delimiter": "|"}),
        "a.parquet": (parquet(["one"]), 'filters: [[body, "==", one]]', "sets `filters`", None),
    }
    asked = {}
    for name, (data, said, _, options) in cards.items():
        card = f"---\nconfigs:\n- {{config_name: default, data_files: {name}, {said}}}\n---\n"
        asked[name] = hub.commit({name: data, "README.md": card.encode()}), options
    script = """
import json, sys, datasets, tokenreel
for name, (commit, options) in json.loads(sys.argv[1]).items():
    url, common = f"hf://datasets/org/corpus@{commit}", dict(tokenizer="bytes", out=name, workers=1)
    try:
        tokenreel.build(url, **common)
    except tokenreel.UsageError as error:
        print(json.dumps(str(error)))
    if options:
        tokenreel.build(url, **common, **options)
        theirs = datasets.load_dataset("org/corpus", revision=commit, streaming=True)["train"]
        print(json.dumps([row["text"] for row in theirs]))
"""
    command = sys.executable, "-c", script, json.dumps(asked)
    said = subprocess.check_output(command, cwd=tmp_path, env=hub.environment(tmp_path / "hf"))
    replies = map(json.loads, said.splitlines())
    for name, (_, _, advice, options) in cards.items():
        assert advice in next(replies)
        if options:
            assert texts_of(tmp_path / name) == next(replies) == ["one", "two"]


@pytest.mark.parametrize("files", [1, 8])
def test_parquet_with_large_row_groups_is_fetched_about_once(hub, tmp_path, files):
    rng = random.Random(0)
    rows = 12_000 // files
    columns = {"id": 200, "unwanted": 300, "text": 1000}
    table = pa.table({k: [rng.randbytes(n).hex() for _ in range(rows)] for k, n in columns.items()})
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=6000)
    hub.commit({f"data/{number}.parquet": out.getvalue() for number in range(files)})
    recipe = {"sources": {"default": {"inputs": f"{URL}/data"}}, "unit_bytes": 2**19}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    hub.build("--recipe", "recipe.json")
    assert texts_of(tmp_path / "out") == table["text"].to_pylist() * files
    assert hub.bytes_sent < 0.9 * files * len(out.getvalue())
