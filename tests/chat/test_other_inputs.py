"""Prompts, given ids, text that was rendered elsewhere, and other tools' masks."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenreel
from tests.chat.support import BOS, stored, trained_texts, write_records
from tests.support import EOS, build, run, write_jsonl
from tokenreel import InputError, Loader

PAIR = {"prompt_key": "prompt", "completion_key": "completion"}


def test_a_completion_and_its_eos_are_trained(tmp_path):
    pairs = [("2+2=", "4"), ("", "é"), ("Say", " "), ("Say", None)]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    report = build(
        write_records(tmp_path / "p.jsonl", records), tmp_path / "out", **PAIR, bos="auto"
    )
    assert stored(tmp_path / "out") == [
        ([BOS, *b"2+2=4", EOS], [False] * 5 + [True] * 2),
        ([BOS, *"é".encode(), EOS], [False] + [True] * 3),
    ]
    assert "2 written + 1 null + 1 with nothing to train on" in str(report)


def test_a_completion_that_looks_like_messages_is_text(tmp_path):
    texts = ['[{"from": "Paris"}]', '[{"role": "user", "content": "a"}]']
    records = [{"prompt": "As JSON: ", "completion": text, "system": "x"} for text in texts]
    report = build(write_records(tmp_path / "p.jsonl", records), tmp_path / "out", **PAIR)
    assert trained_texts(tmp_path / "out") == [[f"{text}<|endoftext|>"] for text in texts]
    assert report.counts["default"]["system_dropped"] == 2


def test_a_token_that_straddles_the_start_is_trained(gpt2, tmp_path):
    pairs = [("The capital is ", "Paris"), ("The capital is", " Paris"), ("日本", "語")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    build(write_records(tmp_path / "p.jsonl", records), tmp_path / "out", **PAIR, tokenizer=gpt2)
    assert trained_texts(tmp_path / "out") == [
        [f"{text}<|endoftext|>"] for text in (" Paris", " Paris", "語")
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_ids_are_taken_as_they_are(suffix, tmp_path):
    rng = np.random.default_rng(0)
    rows = [rng.integers(261, size=size).tolist() for size in rng.integers(2, 30, 600)]
    masks = [[*(rng.random(len(row) - 1) < 0.5).tolist(), True] for row in rows]
    labels = [np.where(mask, row, -100).tolist() for row, mask in zip(rows, masks, strict=True)]
    columns = {"id": range(600), "ids": rows, "labels": labels, "bools": masks}
    table = pa.table(columns | {"bits": [list(map(int, mask)) for mask in masks]})
    path = tmp_path / f"given.{suffix}"
    if suffix == "jsonl":
        write_records(path, table.to_pylist())
    elif suffix == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write(table)
    for key, value in ("labels_key", "labels"), ("mask_key", "bools"), ("mask_key", "bits"):
        build(path, tmp_path / value, tokens_key="ids", **{key: value})
        assert stored(tmp_path / value) == list(zip(rows, masks, strict=True))
    report = build(path, tmp_path / "bare", tokens_key="ids")
    assert stored(tmp_path / "bare") == [(row, [True] * len(row)) for row in rows]
    assert not report.info.masked
    assert "600 with `labels` that are not used" in str(report)
    assert [origin.id for origin in tokenreel.open_dataset(tmp_path / "bare").origins()] == list(
        map(str, range(600))
    )
    assert "is intact" in run("verify", tmp_path / "bare").stdout


@pytest.mark.parametrize(
    ("ids", "given", "reason"),
    [
        ([1, 261], {"labels": [1, 261]}, "it has the id 261, and those of bytes are 0 to 260"),
        ([1, -1], {"mask": [1, 1]}, "it has the id -1"),
        ([1, 2], {"labels": [1]}, "'labels' has 1 items, and 'ids' has 2"),
        ([1, 2], {"labels": [2, -100]}, "item 0 of 'labels' is 2, and must be -100 or its id, 1"),
        ([1, 2], {"mask": [0, 2]}, "item 1 of 'mask' is 2, and must be 0 or 1"),
        ([1, 2.5], {"mask": [0, 1]}, "'ids' is not a list of whole numbers"),
        ([1, None], {"mask": [0, 1]}, "'ids' is not a list of whole numbers"),
        ([[1, 2]], {"mask": [1]}, "'ids' is not a list of whole numbers"),
    ],
)
def test_wrong_ids_are_a_broken_record(ids, given, reason, tmp_path):
    [key] = given
    pq.write_table(pa.Table.from_pylist([{"ids": ids} | given]), tmp_path / "g.parquet")
    with pytest.raises(InputError, match=f"g.parquet, row 1: {reason}"):
        build(tmp_path / "g.parquet", tmp_path / "out", tokens_key="ids", **{f"{key}_key": key})


def test_names_in_plain_text_are_counted_or_parsed_and_explain_tells_them_apart(tmp_path):
    inputs = write_jsonl(tmp_path / "t.jsonl", ["a<|fim_prefix|>⟦", "b<|other|>"])
    command = "build", inputs, "--tokenizer", "bytes", "--out"
    said = run(*command, tmp_path / "text").stdout
    assert "1 with the name of a special token" in said
    assert "--parse-special-tokens" in said
    assert "the name of" not in run(*command, tmp_path / "ids", "--parse-special-tokens").stdout
    assert stored(tmp_path / "ids")[0][0] == [ord("a"), 258, *"⟦".encode(), EOS]
    flags = "--step", 0, "--seq-len", 64, "--global-batch-size", 2, "--layout", "documents"
    assert "| a<|fim_prefix|>\\⟦⟦<|endoftext|>⟧" in run("explain", tmp_path / "text", *flags).stdout
    assert "| a⟦<|fim_prefix|>⟧\\⟦⟦<|end" in run("explain", tmp_path / "ids", *flags).stdout


def write_part(folder, number, documents):
    """As open-instruct does for OLMo-core: bare arrays, and each document's start and end."""
    folder.mkdir(exist_ok=True)
    ids, mask = (np.concatenate(column) for column in zip(*documents, strict=True))
    ids.astype("<u4").tofile(folder / f"token_ids_part_{number:04}.npy")
    mask.astype(bool).tofile(folder / f"labels_mask_part_{number:04}.npy")
    ends = np.cumsum([len(ids) for ids, _ in documents]).tolist()
    lines = (f"{start},{end}\n" for start, end in zip([0, *ends], ends, strict=False))
    (folder / f"token_ids_part_{number:04}.csv.gz").write_bytes(
        gzip.compress("".join(lines).encode())
    )


def test_open_instruct_s_masks_are_imported_and_not_dropped_silently(tmp_path):
    documents = [
        ([70_000, i, 5, 6, 7][: 3 + i % 3], [False, False, True, True, False][: 3 + i % 3])
        for i in range(9)
    ]
    write_part(tmp_path / "sft", 0, documents[:5])
    write_part(tmp_path / "sft", 1, documents[5:])
    assert (
        "loss masks   default" in run("import", tmp_path / "sft", "--out", tmp_path / "out").stdout
    )
    assert stored(tmp_path / "out") == documents
    assert "is intact" in run("verify", tmp_path / "out").stdout
    [step] = Loader(
        tmp_path / "out", seq_len=8, global_batch_size=9, layout="documents", max_steps=1
    ).steps()
    assert step.loss_tokens == sum(sum(mask) for _, mask in documents)

    export = "export", tmp_path / "out", "--format", "megatron", "--out", tmp_path / "bin"
    assert "--drop-masks" in run(*export, ok=False).stderr
    assert not (tmp_path / "bin").exists()
    assert "default-train.idx" in run(*export, "--drop-masks").stdout

    mask = tmp_path / "sft/labels_mask_part_0001.npy"
    mask.write_bytes(mask.read_bytes()[:-1])
    again = "import", tmp_path / "sft", "--out", tmp_path / "again"
    assert "a byte for each of" in run(*again, ok=False).stderr
    mask.unlink()
    assert "has no labels_mask file beside it" in run(*again, ok=False).stderr
