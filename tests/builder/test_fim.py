import itertools

import pytest

import tokenreel
from tests.support import EOS, build, make_texts, write_jsonl
from tokenreel import UsageError

PREFIX, MIDDLE, SUFFIX = 258, 259, 260
TEXTS = make_texts(600, words=(10, 30, 90))


def undo(frame):
    """The original tokens, and the frame's kind."""
    assert frame[-1] == EOS
    if frame[0] != PREFIX:
        return frame[:-1], "plain"
    suffix, middle = frame.index(SUFFIX), frame.index(MIDDLE)
    original = frame[1:suffix] + frame[middle + 1 : -1] + frame[suffix + 1 : middle]
    return original, "spm" if suffix == 1 else "psm"


def frames(tmp_path, fim, texts=TEXTS, **options):
    build(
        write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", fim=fim, force=True, **options
    )
    return [document.tolist() for document in tokenreel.open_dataset(tmp_path / "out").documents()]


@pytest.mark.parametrize("cut", ["characters", "tokens"])
def test_rates_are_honoured_and_undoing_gives_the_original(tmp_path, cut):
    made = frames(tmp_path, {"rate": 0.8, "spm_rate": 0.25, "cut": cut})
    originals, kinds = zip(*map(undo, made), strict=True)
    assert [bytes(tokens).decode() for tokens in originals] == TEXTS
    for kind, share in {"plain": 0.2, "spm": 0.2, "psm": 0.6}.items():
        assert kinds.count(kind) / len(kinds) == pytest.approx(share, abs=0.06)
    suffixes = [bytes(f[f.index(SUFFIX) + 1 : f.index(MIDDLE)]) for f in made if f[0] == PREFIX]
    cuts_a_character = any("\ufffd" in part.decode(errors="replace") for part in suffixes)
    assert cuts_a_character == (cut == "tokens")


@pytest.mark.parametrize("cut", ["characters", "tokens"])
def test_chunks_fit_a_row_and_bestfit_keeps_them_whole(tmp_path, cut):
    made = frames(tmp_path, {"rate": 1, "cut": cut, "chunk_tokens": 64})
    dataset = tokenreel.open_dataset(tmp_path / "out")
    assert max(map(len, made)) <= 64
    chunks = itertools.groupby(zip(dataset.origins(), made, strict=True), lambda pair: pair[0].line)
    assert [b"".join(bytes(undo(f)[0]) for _, f in run).decode() for _, run in chunks] == TEXTS

    packed = []
    for row in dataset.rows(seq_len=64, layout="bestfit"):
        tokens = [token for token in row["labels"].tolist() if token != -100]
        ends = [0, *(i + 1 for i, token in enumerate(tokens) if token == EOS)]
        packed += [tokens[a:b] for a, b in itertools.pairwise(ends)]
    assert sorted(packed) == sorted(made)


def test_randomness_is_keyed_by_seed_and_document(tmp_path):
    made = frames(tmp_path, {})
    assert frames(tmp_path, {}, TEXTS[::-1], unit_bytes=4096) == made[::-1]
    assert frames(tmp_path, {}, seed=1) != made


def test_tiny_documents_are_left_alone_and_sentinels_are_checked(tmp_path):
    assert frames(tmp_path, {"rate": 1}, ["x = 1"]) == [[*b"x = 1", EOS]]
    with pytest.raises(UsageError, match=r"no token '<fim_prefix>'.*'<\|fim_prefix\|>'"):
        frames(tmp_path, {"prefix": "<fim_prefix>"})
