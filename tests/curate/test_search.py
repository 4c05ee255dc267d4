"""`search`, against a plain search of the decoded documents."""

import json
import math
import random
from pathlib import Path

import pytest

import tokenreel
from tests.curate.support import delivered, ids_in, write_records
from tests.support import build, run
from tokenreel import Loader
from tokenreel.curate.search.search import Search, Workers

WORDS = """the The then other strange stranger sentence sentences don't it's 12345 2024 (x) a.b ...
Straße größer naïve привет приветствие мир مرحبا بالعالم नमस्ते दुनिया 你好世界 我们的世界很大
こんにちは世界 สวัสดีชาวโลก 🙂""".split()  # noqa: SIM905


def find(dataset, texts, limit=math.inf, state=None):
    return list(Search(str(dataset), texts, state).find(limit, Workers(), lambda tokens: None))


def hub_tokenizer(name):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip(f"{name} cannot be fetched from the Hugging Face Hub")


@pytest.mark.parametrize(
    ("name", "eos", "gaps"),
    [
        ("bytes", "auto", [" ", " ", "", "\n", "  "]),
        ("openai-community/gpt2", "<|endoftext|>", [" ", " ", " ", "", "\n", "  ", ", "]),
        ("FacebookAI/xlm-roberta-base", "</s>", [" ", " ", "", ", "]),
    ],
    ids=["bytes", "bpe", "unigram"],
)
def test_it_finds_what_a_plain_search_does(tmp_path, monkeypatch, name, eos, gaps):
    monkeypatch.setattr("tokenreel.curate.search.scan._CHUNK", 700)
    rng = random.Random(0)
    texts = [
        "".join(w + rng.choice(gaps) for w in rng.choices(WORDS, k=30)) + "." for _ in range(60)
    ]
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    tokenizer = name if name == "bytes" else hub_tokenizer(name)
    build(path, tmp_path / "out", tokenizer=tokenizer, eos=eos, unit_bytes=8192)
    dataset = tokenreel.open_dataset(tmp_path / "out")
    documents = [tokens[:-1] for tokens in dataset.documents()]
    decoded = list(map(dataset.decode, documents))
    cuts = ((text, rng.randrange(len(text))) for text in rng.choices(decoded, k=150))
    passages = [text[start : start + rng.choice([2, 7, 15, 25, 60])] for text, start in cuts]
    passages = [
        *filter(str.strip, passages),
        " " + decoded[0][:20],
        decoded[0][-9:] + decoded[1][:9],
        "endoftext",
    ]
    with_inner_words = [passage for passage in passages if len(passage.split()) > 5]
    monkeypatch.setattr("tokenreel.curate.search.search._MOST_SHOWN", 10_000)
    for some in (passages, with_inner_words, with_inner_words[:3], passages[-3:]):
        found = find(tmp_path / "out", some)
        assert {(one.number, match.passage) for one in found for match in one.matches} == {
            (number, index)
            for number, text in enumerate(decoded)
            for index, passage in enumerate(some)
            if passage in text
        }
        for one in found[:5]:
            for match in one.matches:
                held = documents[one.number][match.start : match.start + match.tokens]
                assert some[match.passage].strip() in dataset.decode(held)
                assert some[match.passage].strip() in match.text


def test_the_steps_are_those_whose_rows_have_the_passage(tmp_path):
    long = "".join(f"filler {i}. " for i in range(80))
    texts = [long[:500] + "the strange sentence" + long[500:], long]
    build(write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tmp_path / "out")
    with Loader(
        tmp_path / "out", seq_len=16, global_batch_size=4, max_steps=70, device="numpy"
    ) as loader:
        expected = {
            step
            for step, _, piece in delivered(loader)
            if piece.document.number == 0 and piece.start < 520 and piece.start + piece.tokens > 500
        }
        (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    ask = "search", tmp_path / "out", "the strange sentence", "--state", tmp_path / "state.json"
    [found] = json.loads(run(*ask, "--json").stdout)
    assert found["steps"] == sorted(expected)
    assert min(found["later_steps"]) >= 70
    assert (found["source"], found["split"], found["number"], found["line"]) == (
        "default",
        "train",
        0,
        1,
    )


def test_a_file_of_passages_gives_a_list_that_select_and_amend_take(tmp_path):
    names = ["a", "twin", "twin", None, "\x1b[2J", "clean"]
    texts = ["what is two plus two", "so what is two", "no", "who wrote it", "who wrote it?", "no"]
    records = [{"id": name, "text": text} for name, text in zip(names, texts, strict=True)]
    build(write_records(tmp_path / "a.jsonl", records), tmp_path / "all")
    write_records(tmp_path / "q.jsonl", [{"question": "what is two"}, "who wrote"])
    said = run("search", tmp_path / "all", "--file", tmp_path / "q.jsonl", "--text-key=question")
    assert said.stdout.startswith("a\n{")
    assert "\x1b" not in said.stdout
    (tmp_path / "bad.txt").write_text(said.stdout)
    tokenreel.select(tmp_path / "all", exclude_ids=tmp_path / "bad.txt", out=tmp_path / "clean")
    assert ids_in(tmp_path / "clean", "default") == ["twin", "clean"]
    assert find(tmp_path / "clean", ["what is two", "who wrote"]) == []
    loader = Loader(tmp_path / "all", seq_len=4, global_batch_size=1)
    loader.amend(quarantine=tmp_path / "bad.txt")
    [phase] = json.loads(loader.state_dict()["plan"])["phases"]
    assert [document["number"] for document in phase["quarantine"]] == [0, 1, 3, 4]


def test_the_limit_is_said_and_workers_find_the_same(web, monkeypatch):
    everything = find(web, ["the"])
    assert {one.split for one in everything} == {"train", "validation"}
    said = run("search", web, "the", "--limit=3")
    assert said.stdout.count(" from ") == 3
    assert "there are more" in said.stderr
    monkeypatch.setattr("tokenreel.curate.search.search._TASK_TOKENS", 500)
    scanned = []
    assert (
        list(Search(str(web), ["the"]).find(math.inf, Workers(None, 2), scanned.append))
        == everything
    )
    assert sum(scanned) == tokenreel.open_dataset(web).info.tokens


def test_normalized_text_is_found_and_unknown_characters_match_nothing(tmp_path):
    texts = ["the capital is Москва", "Menu:\nwe met at the cafe\u0301 today\nThe end"]
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    definition = json.loads(Path(hub_tokenizer("openai-community/gpt2")).read_text())
    (tmp_path / "nfc.json").write_text(json.dumps(definition | {"normalizer": {"type": "NFC"}}))
    build(path, tmp_path / "nfc", tokenizer=tmp_path / "nfc.json", eos="none")
    assert [one.number for one in find(tmp_path / "nfc", ["met at the cafe\u0301 today\n"])] == [1]
    build(path, tmp_path / "t5", tokenizer=hub_tokenizer("google-t5/t5-small"), eos="none")
    with pytest.raises(tokenreel.UsageError, match="no tokens for some of this"):
        find(tmp_path / "t5", ["the capital is 東京"])
