import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import tokenreel
from tests.support import (
    PROJECT,
    build,
    make_texts,
    run,
    unchecked_record,
    write_jsonl,
)
from tokenreel import MismatchError, NotFoundError, UsageError
from tokenreel.builder.slow_library import slow_library

TEXTS = [*make_texts(80), "before <|endoftext|> after", "emoji 😀\r\nand\ttabs  "]


def plain_encoder(definition):
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):
        compiled = tokenizer.compile()
        return lambda text: (
            compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids
        )
    tokenizer.encode_special_tokens = True
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def word_tokenizer(folder, last_id=5, configs=None, **fields):
    """Knows the words a, b and c, and would add <s> by itself."""
    vocabulary = {"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4, "c": last_id}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[t], "content": t, "special": True, **flags} for t in ("<s>", "</s>")
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": "~"}, "content": ""},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    folder.mkdir()
    for name, value in ({"tokenizer.json": definition | fields} | (configs or {})).items():
        (folder / name).write_text(json.dumps(value))
    return folder


def ids_of(tmp_path, tokenizer, texts=("a b c",), **options):
    build(
        write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", tokenizer=tokenizer, **options
    )
    return [document.tolist() for document in tokenreel.open_dataset(tmp_path / "out").documents()]


def test_every_document_equals_a_plain_encode(tmp_path, gpt2):
    documents = ids_of(tmp_path, gpt2, TEXTS, unit_bytes=512, workers=2)
    encode = plain_encoder(tokenreel.open_dataset(tmp_path / "out").tokenizer_json())
    assert documents == [[*encode(text), 50256] for text in TEXTS]
    assert all(document.count(50256) == 1 for document in documents)


def test_the_bytes_tokenizer_is_also_a_real_tokenizer_json(tmp_path):
    documents = ids_of(tmp_path, "bytes", TEXTS, eos="none")
    encode = plain_encoder(tokenreel.open_dataset(tmp_path / "out").tokenizer_json())
    assert documents == [list(text.encode()) for text in TEXTS] == list(map(encode, TEXTS))


def test_nanogpt_published_token_counts(tmp_path, gpt2):
    folder = Path(os.environ.get("TOKENREEL_TEST_DATA", PROJECT.parent / "shared" / "data"))
    if not (folder / "tinyshakespeare.txt").exists():
        pytest.skip("set TOKENREEL_TEST_DATA to a folder with char-rnn's tinyshakespeare.txt")
    text = (folder / "tinyshakespeare.txt").read_text()
    cut = int(len(text) * 0.9)
    for name, part in {"a": text[:cut], "b": text[cut:], "c": text}.items():
        (tmp_path / f"{name}.txt").write_text(part)
    build(tmp_path / "*.txt", tmp_path / "out", tokenizer=gpt2, eos="none")
    lengths = list(map(len, tokenreel.open_dataset(tmp_path / "out").documents()))
    assert lengths == [301_966, 36_059, 338_025]


@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config.json": {"eos_token": "</s>"}, "config.json": {"eos_token_id": 0}},
        {"tokenizer_config.json": {"eos_token": {"content": "</s>"}}},
        {"tokenizer_config.json": {}, "config.json": {"eos_token_id": [2]}},
    ],
)
def test_eos_comes_from_the_config(tmp_path, configs):
    folder = word_tokenizer(tmp_path / "words", configs=configs)
    assert ids_of(tmp_path, folder / "tokenizer.json") == [[3, 4, 5, 2]]


@pytest.mark.parametrize("configs", [{}, {"config.json": {"eos_token_id": [1, 2]}}])
def test_eos_is_never_guessed(tmp_path, configs):
    with pytest.raises(UsageError, match="--eos TOKEN"):
        ids_of(tmp_path, word_tokenizer(tmp_path / "words", configs=configs))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eos": "none"}, [3, 4, 5]),
        ({"eos": "</s>", "bos": "<s>"}, [1, 3, 4, 5, 2]),
        ({"eos": None, "bos": "auto"}, [1, 3, 4, 5]),
    ],
)
def test_bos_and_eos_each_appear_exactly_as_asked(tmp_path, options, expected):
    folder = word_tokenizer(tmp_path / "words", configs={"config.json": {"bos_token_id": 1}})
    assert ids_of(tmp_path, folder, **options) == [expected]


def test_stored_truncation_and_padding_are_off_and_the_dtype_follows_the_largest_id(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "?",
    }
    folder = word_tokenizer(tmp_path / "words", 70_000, truncation=truncation, padding=padding)
    assert ids_of(tmp_path, folder, ["a b c", "~~"], eos="</s>") == [[3, 4, 70_000, 2]]
    report = build(tmp_path / "a.jsonl", tmp_path / "out", tokenizer=folder, eos="</s>")
    assert (report.info.dtype, report.info.vocab_size) == ("uint32", 70_001)
    assert report.counts["default"]["no_tokens"] == 1
    [batch] = tokenreel.Loader(tmp_path / "out", seq_len=4, global_batch_size=1, device="numpy")
    assert np.array_equal(batch["input_ids"], [[3, 4, 70_000, 2]])


def test_unusable_tokenizers_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"no token '<s' to use as EOS.*'<s>'"):
        ids_of(tmp_path, word_tokenizer(tmp_path / "words"), eos="<s")
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.1}
    with pytest.raises(UsageError, match="dropout"):
        ids_of(tmp_path, word_tokenizer(tmp_path / "random", model=model), eos="none")
    with pytest.raises(UsageError, match="cannot load this tokenizer"):
        ids_of(tmp_path, tmp_path / "a.jsonl", eos="none")
    with pytest.raises(NotFoundError, match="no tokenizer at"):
        ids_of(tmp_path, tmp_path / "absent")
    assert not (tmp_path / "out").exists()


def test_a_build_is_never_continued_with_another_library_version(tmp_path):
    options = {"eos": "</s>", "tokenizer": word_tokenizer(tmp_path / "words")}
    path = write_jsonl(tmp_path / "a.jsonl", ["a b", "c"])
    build(path, tmp_path / "out", tokens=1, **options)
    record = unchecked_record(tmp_path / "out")
    record.write_text(record.read_text().replace(tokenizers.__version__ + '"', '0.1"'))
    assert build(path, tmp_path / "out", tokens=1, **options).cached
    with pytest.raises(MismatchError, match=r"tokenized by tokenizers 0\.1 and this is"):
        build(path, tmp_path / "out", **options)


def test_the_old_library_is_called_slow_once(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a b c"] * 200)
    word_tokenizer(tmp_path / "words")
    said = run(
        *["build", "a.jsonl", "--tokenizer", "words", "--eos", "none", "--out", "out"], cwd=tmp_path
    ).stderr
    figure = re.search(r"about \d+ times as long", (PROJECT / "docs/performance.md").read_text())[0]
    assert said.count(figure) == tokenizers.__version__.startswith("0.")
    assert "'tokenreel[build] @ file:///" in slow_library("")


def test_fim_refuses_character_cuts_that_the_tokenizer_would_alter(tmp_path):
    options = {"eos": "none", "tokenizer": word_tokenizer(tmp_path / "words")}
    fim = {"prefix": "<s>", "middle": "</s>", "suffix": "c", "rate": 1, "min_characters": 0}
    with pytest.raises(UsageError, match="cut: tokens"):
        ids_of(tmp_path, **options, fim=fim)
    [frame] = ids_of(tmp_path, **options, texts=["a b"], fim=fim | {"cut": "tokens"})
    assert sorted(frame) == [1, 2, 3, 4, 5]


def added(number, content, special=False, normalized=False):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    return {"id": number, "content": content, "special": special, "normalized": normalized, **flags}


def letter_tokenizer(folder, model, more=(), configs=None, **fields):
    """As SentencePiece's are: its control tokens are pieces of its vocabulary too."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "<", "/", "s", ">"]
    numbered = {piece: number for number, piece in enumerate(pieces)}
    models = {
        "Unigram": {"unk_id": 0, "vocab": [[p, -3.0 * (len(p) == 1)] for p in pieces]},
        "BPE": {"vocab": numbered, "merges": []},
        "merging": {"vocab": numbered | {"<s": 10}, "merges": [["<", "s"], ["<s", ">"]]},
    }
    return word_tokenizer(
        folder,
        configs=configs,
        added_tokens=[
            *(added(n, piece, special=True) for n, piece in enumerate(pieces[:3])),
            *more,
        ],
        normalizer={"type": "Prepend", "prepend": "▁"},
        pre_tokenizer=None,
        post_processor=None,
        model={"type": model.replace("merging", "BPE"), **models[model]},
        **fields,
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [("Unigram", [3, 6, 8, 9, 4, 6, 7, 8, 9]), ("merging", [3, 10, 9, 4, 6, 7, 8, 9])],
)
def test_no_model_makes_a_special_id_from_text(tmp_path, model, expected):
    folder = letter_tokenizer(tmp_path / "letters", model)
    assert ids_of(tmp_path, folder, ["<s>a</s>"], eos="</s>") == [[*expected, 2]]
    options = {"eos": "none", "parse_special_tokens": True, "force": True}
    assert ids_of(tmp_path, folder, ["<s>a</s>"], **options) == [[1, 3, 4, 2]]


def test_a_typed_special_is_an_unknown_word_and_t5_spells_it_out(tmp_path, t5):
    words = word_tokenizer(tmp_path / "words")
    assert ids_of(tmp_path, words, ["a </s> b"], eos="</s>") == [[3, 0, 4, 2]]
    [ids] = ids_of(tmp_path, t5, ["now</s> <pad> <extra_id_0>"], force=True)
    assert [number for number in ids if number < 2 or number >= 32_000] == [1]


def test_added_tokens_that_are_normalized_or_only_in_the_config(tmp_path):
    config = {"eos_token": "</s>", "added_tokens_decoder": {"11": added(11, "<tool>")}}
    folder = letter_tokenizer(
        tmp_path / "letters",
        "BPE",
        more=[added(10, "<sep>", normalized=True)],
        configs={"tokenizer_config.json": config},
    )
    assert ids_of(tmp_path, folder, ["a<tool>", "<sep>"]) == [[3, 4, 11, 2], [10, 2]]
    dataset = tokenreel.open_dataset(tmp_path / "out")
    assert (dataset.info.vocab_size, dataset.decode([11])) == (12, "<tool>")


def test_a_number_is_an_id_and_auto_takes_no_ordinary_token(tmp_path):
    folder = word_tokenizer(tmp_path / "words", configs={"config.json": {"eos_token_id": 3}})
    with pytest.raises(UsageError, match=r"gives 'a' \(id 3\) as EOS. That is an ordinary token"):
        ids_of(tmp_path, folder)
    assert ids_of(tmp_path, folder, eos="0", bos=1) == [[1, 3, 4, 5, 0]]
    report = build(tmp_path / "a.jsonl", tmp_path / "out", tokenizer=folder, eos=0, bos="1")
    assert report.cached
    assert "BOS '<s>' (id 1), EOS '?' (id 0)" in str(report)


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\nIw== 2\n", "a tiktoken vocabulary"),
        ("spiece.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\xff", "a SentencePiece model"),
        ("vocab.json", b'{"!": 0, "model": 1}', "a vocab.json"),
    ],
)
def test_other_files_of_a_tokenizer_are_named(tmp_path, name, data, kind):
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / name).write_bytes(data)
    for given in (tmp_path / "t", tmp_path / "t" / name):
        with pytest.raises(tokenreel.TokenreelError, match=f"is {kind}.*save_pretrained"):
            ids_of(tmp_path, given, eos="none")


def test_a_folder_that_is_named_after_a_model_does_not_hide_it(tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / gpt2).mkdir(parents=True)
    assert ids_of(tmp_path, gpt2, ["a"]) == [[64, 50256]]
