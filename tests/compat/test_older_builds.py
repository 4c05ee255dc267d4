"""Builds that release 0.1 made or began, from inputs that are now read or cut otherwise."""

import gzip
import json

import pytest

import tokenreel
from tests.builder.test_tokenizers import added, letter_tokenizer
from tests.compat.installed import RELEASE_0_1, environment_of, in_history
from tests.support import faulty, jsonl, make_texts, run, write_jsonl
from tokenreel import MismatchError
from tokenreel.builder.resume.rollback import rollback
from tokenreel.store.records import read_head

pytestmark = pytest.mark.mixed

TEXTS = make_texts(60)


@pytest.fixture
def old(tmp_path):
    """Has 0.1 build a recipe, or be killed after two commits. Gives the same for this release."""
    if not in_history(RELEASE_0_1):
        pytest.skip("release 0.1 is not in this clone's history")

    def build(inputs, killed=False, out="out", **keys):
        fields = {"tokenizer": "bytes", "sources": {"default": {"inputs": inputs}}}
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(json.dumps(fields | {"unit_bytes": 256} | keys))
        command = "build", "--recipe", recipe, "--out", tmp_path / out, "--workers", 1
        options = {"env": environment_of(RELEASE_0_1)}
        if killed:
            with faulty(tmp_path / out, "kill", "link:4", *command, **options) as process:
                assert process.wait() < 0
        else:
            run(*command, **options)
        return lambda out=out, **more: tokenreel.build(recipe=recipe, out=tmp_path / out, **more)

    return build


def test_its_cuts_are_kept_to_finish_a_build_and_come_back_with_a_key(old, tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS)))
    old("*.gz", out="whole")
    build = old("*.gz", killed=True)

    def identity(out):
        [only] = read_head(tmp_path / out).manifest.builds
        return tokenreel.open_dataset(tmp_path / out).info.fingerprint, only.id

    assert build("whole").cached
    build()
    build("again", cuts=1)
    build("new")
    assert identity("out") == identity("again") == identity("whole")
    assert not set(identity("new")) & set(identity("whole"))


def misread_inputs(top):
    rows = "".join(f"{number},  text {number},1\n" for number in range(99))
    (top / "indent.csv").write_text(f'id,text,"size, bytes"\n{rows}')
    write_jsonl(top / "spark/_temporary/0.jsonl", TEXTS)
    write_jsonl(top / "spark/part.jsonl", TEXTS)
    write_jsonl(top / "typed.jsonl", ["a</s>b"] * 99)
    letter_tokenizer(top / "unigram", "Unigram")
    config = {"eos_token": "</s>", "added_tokens_decoder": {"10": added(10, "<tool>")}}
    letter_tokenizer(top / "tool", "BPE", configs={"tokenizer_config.json": config})


@pytest.mark.parametrize(
    ("inputs", "keys", "reason"),
    [
        ("indent.csv", {}, "it took other documents from indent.csv"),
        ("spark", {}, "it read spark/_temporary/0.jsonl"),
        ("typed.jsonl", {"eos": "0"}, "for a token's text"),
        ("typed.jsonl", {"tokenizer": "tool"}, "only tokenizer_config.json adds"),
        ("typed.jsonl", {"tokenizer": "unigram", "eos": "</s>"}, "a special id of '</s>'"),
    ],
)
def test_what_it_misread_is_still_a_cache_hit_but_is_not_finished(
    old, tmp_path, inputs, keys, reason
):
    misread_inputs(tmp_path)
    assert old(inputs, out="whole", **keys)().cached
    with pytest.raises(MismatchError, match=f"release 0.1 made it.*{reason}"):
        old(inputs, killed=True, **keys)()


def test_what_it_read_rightly_is_finished_and_its_append_is_not_rolled_back(old, tmp_path):
    rows = "".join(f"{number},ab\n" for number in range(99))
    (tmp_path / "a.csv").write_text(f"ID,text\n{rows}")
    letter_tokenizer(tmp_path / "unigram", "Unigram")
    keys = {"tokenizer": "unigram", "eos": "</s>"}
    assert old("*.csv", killed=True, **keys)().counts["default"]["written"] == 99
    (tmp_path / "b.csv").write_text(f"id,text\n{rows}")
    old("*.csv", killed=True, **keys)
    with pytest.raises(MismatchError, match=r"release 0\.1 began the append"):
        list(rollback(str(tmp_path / "out"), None))


def test_a_misread_is_not_carried_on_by_a_higher_budget_or_by_append(old, tmp_path):
    misread_inputs(tmp_path)
    with pytest.raises(MismatchError, match="it took other documents from"):
        old("indent.csv", tokens=30)(tokens=300)
    old("typed.jsonl", out="digit", eos="0")
    with pytest.raises(MismatchError, match="for a token's text"):
        tokenreel.build(tmp_path / "spark", out=tmp_path / "digit", append=True)
