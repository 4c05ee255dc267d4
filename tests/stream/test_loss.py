"""What carries loss: `mask_repeats`, the forecast's count, and the bytes of each token."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenreel
from tests.support import Service, build, make_texts, rows_of, run, write_jsonl
from tokenreel import Loader, MismatchError
from tokenreel.store.token_bytes import token_bytes
from tokenreel.stream.inspect import forecast
from tokenreel.stream.read.repeats import repetitive_rows


def is_repetitive(row):
    windows = (
        (row[start : start + 32 * period], period)
        for period in range(1, 14)
        for start in range(len(row) - 32 * period + 1)
    )
    return any(window == window[:period] * 32 for window, period in windows)


@given(seed=st.integers(0, 10**6))
def test_the_rule_equals_a_slow_one_at_every_edge(seed):
    rng, ids = random.Random(seed), []
    for _ in range(4):
        period = rng.choice([1, 2, 3, 7, 13, 14])
        ids += (rng.sample(range(50), period) * 34)[: 32 * period + rng.choice([-1, 0, 1])]
        ids += rng.choices(range(50, 60), k=rng.choice([0, 1, 9]))
    cuts = sorted({0, len(ids), *rng.sample(range(len(ids)), 2)})
    rows = [row.tolist() for row in np.split(np.array(ids), cuts[1:-1])]
    found = repetitive_rows(np.array(ids, np.uint16), np.diff(cuts))
    assert found.tolist() == list(map(is_repetitive, rows))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    top = tmp_path_factory.mktemp("noisy")
    texts = make_texts(40)
    texts[3::8] = [f"{n} {'ab' * 70} {'-' * 31}" for n in range(5)]
    build(write_jsonl(top / "a.jsonl", texts), top / "root/noisy")
    with Service("serve", top / "root") as server:
        yield top / "root/noisy", server.address


@pytest.mark.parametrize("layout", ["packed", "documents", "bestfit"])
@pytest.mark.parametrize("remote", [False, True])
def test_repetitive_rows_lose_their_loss_and_nothing_else(noisy, layout, remote):
    """Padding and quarantine are long runs of one id, and do not count. What they hide does."""
    path, address = noisy
    options = {"seq_len": 128, "global_batch_size": 1, "layout": layout, "shift": True}
    where = {"dataset": path.name, "server": address} if remote else {"dataset": path}
    masked, plain = Loader(**where, **options, mask_repeats=True), Loader(path, **options)
    for loader in (masked, plain):
        loader.amend(quarantine=[("default", number) for number in range(12)])
    kinds = set()
    for batch, usual, clean in zip(masked, plain, Loader(path, **options), strict=True):
        row = [
            clean["input_ids"][0, 0].item(),
            *clean["targets"][0, : clean.lengths[0] - 1].tolist(),
        ]
        repetitive = is_repetitive(row)
        assert (rows_of([batch]), batch.digest) == (rows_of([usual]), usual.digest)
        assert batch["input_ids"].equal(usual["input_ids"])
        assert batch["targets"].equal(usual["targets"].clamp(max=-100 if repetitive else 999))
        assert batch.loss_tokens == (batch["targets"] != -100).sum()
        [told] = masked.explain(batch.step).rows
        assert (told.repetitive, told.loss_tokens) == (repetitive, batch.loss_tokens)
        kinds.add((repetitive, any(piece.quarantined for piece in told.pieces)))
    assert len(kinds) == 4


def test_the_setting_is_saved_and_shown(noisy):
    flags = "--seq-len=128", "--global-batch-size=20", "--mask-repeats"
    assert "repetitive: no loss" in run("explain", noisy[0], *flags, "--step=0").stdout
    assert "only reading the tokens can tell" in run("plan", noisy[0], *flags).stdout
    options = {"seq_len": 128, "global_batch_size": 2}
    state = Loader(noisy[0], **options, mask_repeats=True).state_dict()
    assert (state["format"], Loader(noisy[0], **options).state_dict()["format"]) == (2, 1)
    assert Loader(noisy[0], state=state).settings.mask_repeats
    with pytest.raises(MismatchError, match="mask_repeats was True"):
        Loader(noisy[0], **options).load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"document_mask": True}, {"layout": "bestfit"}])
def test_plan_counts_the_targets_that_a_quarantine_leaves(mix, tmp_path, options):
    loader = Loader(mix, seq_len=16, global_batch_size=1, **options)
    loader.amend(quarantine=[("prose", number) for number in range(40)], step=9)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    told = json.loads(run("plan", mix, "--state", tmp_path / "state.json", "--json").stdout)
    counts = dict.fromkeys(loader.sources, 0)
    for batch in loader:
        counts[batch.sources[0]] += int((batch["labels"][:, 1:] != -100).sum())
    assert {name: source["loss_tokens"] for name, source in told["sources"].items()} == counts
    assert (told["loss_tokens"], told["loss_notes"]) == (sum(counts.values()), [])
    assert counts["prose"] < told["sources"]["prose"]["tokens"] / 2


def test_a_run_too_long_to_count_is_estimated_and_says_so(mix, monkeypatch):
    loader = Loader(mix, seq_len=16, global_batch_size=4, document_mask=True)
    loader.amend(quarantine=[("prose", number) for number in range(40)], step=2000)
    bound = loader._backend._binder.bind(str(mix), loader._position.plan)
    exact = forecast.forecast(bound, 8000)
    monkeypatch.setattr(forecast, "_MOST_ROWS_COUNTED", 20_000)
    estimate = forecast.forecast(bound, 8000)
    assert (exact.loss_notes, len(estimate.loss_notes)) == ((), 1)
    assert estimate.loss_tokens != exact.loss_tokens
    assert estimate.loss_tokens == pytest.approx(exact.loss_tokens, rel=0.03)


@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
def test_the_bytes_of_a_documents_tokens_add_up_to_its_text(tmp_path, tokenizer, request):
    texts = [*make_texts(20), "naïve 語 🙂\x00"]
    name = request.getfixturevalue("gpt2") if tokenizer == "gpt2" else tokenizer
    dataset = tokenreel.open_dataset(
        build(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", tokenizer=name).path
    )
    sizes = dataset.token_bytes()
    assert sizes.shape == (dataset.info.vocab_size,)
    assert [sizes[ids].sum() for ids in dataset.documents()] == [len(t.encode()) for t in texts]
    assert (
        Loader(dataset.path, seq_len=8, global_batch_size=1).token_bytes().tolist()
        == sizes.tolist()
    )


@pytest.mark.parametrize(
    ("model", "around"),
    [
        ({"type": "Unigram", "vocab": [["▁語", 0], ["▁a", 0], ["b", 0], ["<0x21>", 0]]}, "▁"),
        ({"type": "BPE", "vocab": {"▁語": 0, "▁a": 1, "b": 2, "<0x21>": 3}}, "▁"),
        ({"type": "WordPiece", "vocab": {"語": 0, "a": 1, "##b": 2, "##!": 3}}, "##"),
        ({"type": "BPE", "vocab": {"語</w>": 0, "ab": 1, "!": 2, "</w>": 3}}, "</w>"),
    ],
)
def test_marks_for_spaces_and_bytes_count_as_what_they_stand_for(model, around):
    key = {"▁": "byte_fallback", "##": "continuing_subword_prefix", "</w>": "end_of_word_suffix"}
    added = [{"id": 4, "content": "<s>", "special": True}, {"id": 6, "content": "é"}]
    definition = json.dumps({"model": model | {key[around]: around}, "added_tokens": added})
    assert token_bytes(definition, 7).tolist() == [4, 2, 1, 1, 0, 0, 2]
