"""Loss masks, from a dataset to the labels and to every count."""

import hashlib
import itertools
import json
import shutil
import urllib.parse
import urllib.request

import numpy as np
import pytest

import tokenreel
from tests.chat.support import (
    build_chats,
    by_hand,
    make_chats,
    stored,
    write_records,
    write_template,
)
from tests.support import Service, build, make_texts, plainly, run, write_jsonl
from tokenreel import DataError, Loader, MismatchError, UsageError
from tokenreel.store.records import read_head

CHATS = make_chats(90)
LONGEST = max(len(by_hand(chat)[0]) for chat in CHATS)
RUN = {"seq_len": 128, "global_batch_size": 6, "device": "numpy", "max_steps": 12}
PACKED = RUN | {"seq_len": 37, "cut_conversations": True}
SHAPES = {
    "packed": PACKED,
    "packed, shifted": PACKED | {"shift": True, "document_mask": True, "mask_repeats": True},
    "bestfit": RUN | {"layout": "bestfit", "document_mask": True},
    "bestfit, cut": PACKED | {"layout": "bestfit", "shift": True},
    "documents": RUN | {"layout": "documents", "shift": True},
    "documents, cropped": PACKED | {"layout": "documents", "crop": 9},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`both` has a chat source and a plain one. `view` and `copy` have those in mixed groups."""
    top = tmp_path_factory.mktemp("chat")
    chats = write_records(top / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    sources = {
        "chat": {"inputs": chats, "chat": {"template": write_template(top)}},
        "web": {"inputs": write_jsonl(top / "web.jsonl", make_texts(90, words=(1, 5, 9)))},
    }
    recipe = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 1024, "validation": 0.1}
    tokenreel.build(recipe=recipe, out=top / "root/both")
    for name in ("view", "copy"):
        options = {"where": "number % 5 > 0", "group_by": "'g' || number % 2", "shuffle": True}
        tokenreel.select(top / "root/both", out=top / "root" / name, **options, copy=name == "copy")
    return top / "root"


@pytest.fixture(scope="module")
def service(root):
    with Service("serve", root, "--http", "127.0.0.1:0") as service:
        yield service


def expected_rows(loader, step):
    """Each row's ids, mask and targets: by hand, from where `explain` says its pieces are."""
    for row in loader.explain(step).rows:
        ids, trained, targets = [], [], []
        for piece in row.pieces:
            line = piece.document.line - 1
            if piece.document.input.endswith("chats.jsonl"):
                tokens, mask = by_hand(CHATS[line])
                assert sum(part.tokens for part in piece.parts if part.trained) == sum(
                    mask[piece.start :][: piece.tokens]
                )
            else:
                tokens = [*make_texts(90, words=(1, 5, 9))[line].encode(), 256]
                mask = [True] * len(tokens)
            own = slice(piece.start, piece.start + piece.tokens)
            apart = loader.settings.document_mask or not ids
            ids += tokens[own]
            trained += mask[own]
            targets += [mask[own][0] and not apart, *mask[own][1:]]
        assert row.loss_tokens == sum(targets)
        yield np.array(ids), np.array(trained), np.array(targets)


@pytest.mark.parametrize("name", ["both", "view", "copy"])
@pytest.mark.parametrize("shape", SHAPES)
def test_masks_reach_labels_counts_and_digests_embedded_and_remote(name, shape, root, service):
    options = SHAPES[shape]
    loader = Loader(root / name, **options)
    batches = list(loader.forever())
    digest = total = 0
    for batch in batches:
        rows = list(expected_rows(loader, batch.step))
        got = batch["targets"] if "shift" in options else batch["labels"][:, 1:]
        for labels, (ids, trained, targets) in zip(got.tolist(), rows, strict=True):
            wanted = np.where(targets, ids, -100)[1:].tolist()
            assert labels == wanted + [-100] * (len(labels) - len(wanted))
            data = (
                batch.step.to_bytes(8, "little") + (ids + 2**31 * ~trained).astype("<u4").tobytes()
            )
            digest += int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
        assert batch.loss_tokens == sum(targets.sum() for _, _, targets in rows)
        total += batch.loss_tokens
    assert loader.digest(range(12)) == sum(b.digest for b in batches) % 2**64 == digest % 2**64

    remote = Loader(name, server=service.address, **options)
    assert plainly(remote.forever()) == plainly(batches)
    assert remote.explain(3) == loader.explain(3)
    assert remote.digest(range(12)) == digest % 2**64
    rank = Loader(name, server=service.address, **options, rank=1, world_size=3)
    assert [step.loss_tokens for step in rank.steps()] == [b.loss_tokens for b in batches]


@pytest.mark.parametrize("layout", ["packed", "bestfit"])
def test_plan_counts_the_targets(layout, root):
    loader = Loader(root / "both", **PACKED, layout=layout)
    flags = "--seq-len=37", "--global-batch-size=6", "--cut-conversations", "--max-steps=12"
    said = json.loads(run("plan", root / "both", *flags, f"--layout={layout}", "--json").stdout)
    assert said["loss_tokens"] == sum(batch.loss_tokens for batch in loader.forever())


def test_rows_by_id_and_a_bucket_have_the_masks(root, s3):
    ids, mask = stored(root / "both", "chat")[0]
    dataset = tokenreel.open_dataset(root / "both")
    labels = dataset.rows("chat", seq_len=128, layout="documents")[0]["labels"]
    assert labels[1 : len(ids)].tolist() == np.where(mask, ids, -100)[1:].tolist()
    with pytest.raises(UsageError, match="cut_conversations=True"):
        dataset.rows("chat", seq_len=32)
    assert (dataset.rows("chat", seq_len=32, cut_conversations=True)[0]["labels"][:9] == -100).all()
    for name in ("both", "view"):
        run("push", root / name, f"{s3.top}/{name}")
        expected = plainly(Loader(root / name, **PACKED).forever())
        assert plainly(Loader(f"{s3.top}/{name}", **PACKED).forever()) == expected


def test_the_page_marks_trained_and_special_tokens(service):
    settings = json.dumps(
        {"seq_len": 128, "global_batch_size": 2, "layout": "documents", "sources": ["chat"]}
    )
    for page, query in ("step", {"settings": settings}), ("documents", {"source": "chat"}):
        url = f"http://{service.http}/{page}?{urllib.parse.urlencode(query | {'dataset': 'both'})}"
        with urllib.request.urlopen(url) as reply:
            html = reply.read().decode()
        assert '<span class="trained special">&lt;|endoftext|&gt;</span>' in html
        assert '<span class="untrained">assistant\n\n</span>' in html


def test_a_run_that_would_cut_a_conversation_is_refused_with_how_many(root, service, tmp_path):
    lengths = [len(ids) for ids, _ in stored(root / "both", "chat")]
    starts = [0, *itertools.accumulate(lengths)]
    across = sum(a // 128 != (b - 1) // 128 for a, b in itertools.pairwise(starts))
    ways = "max_tokens.*tokenreel select.*cut_conversations=True"
    for where in {"dataset": root / "both"}, {"dataset": "both", "server": service.address}:
        with pytest.raises(
            UsageError, match=f"cut {across} of the {len(lengths)} .*bestfit.*{ways}"
        ):
            Loader(**where, **RUN)
    for layout in ("bestfit", "documents"):
        longer = sum(length > 60 for length in lengths)
        with pytest.raises(
            UsageError, match=f"cut {longer} of .* has {max(lengths)} tokens.*{ways}"
        ):
            Loader(root / "both", **RUN | {"seq_len": 60}, layout=layout)
        Loader(root / "both", **RUN | {"seq_len": max(lengths) - 1}, layout=layout, shift=True)
    with pytest.raises(UsageError, match=r"would cut.*leave out `crop`"):
        Loader(root / "both", **RUN, layout="documents", crop=2)
    tokenreel.select(root / "both", where="tokens <= 60 OR source = 'web'", out=tmp_path / "short")
    assert list(Loader(tmp_path / "short", **RUN | {"seq_len": 60}, layout="bestfit"))
    assert Loader(root / "both", **RUN, sources=["web"]).state_dict()["format"] == 1


def test_a_followed_build_must_promise_a_length(tmp_path):
    options = RUN | {"layout": "bestfit", "follow": True}
    chats = [*CHATS, {"messages": "broken"}]
    for name, limit in ("open", {}), ("limited", {"max_tokens": 128}):
        with pytest.raises(tokenreel.InputError):
            build_chats(tmp_path, chats, out=name, unit_bytes=1024, **limit)
    with pytest.raises(UsageError, match=r"still being built.*max_tokens=128"):
        Loader(tmp_path / "open", **options)
    batch = next(iter(Loader(tmp_path / "limited", **options, shuffle="none")))
    assert 0 < batch.loss_tokens < batch.lengths.sum() / 2


@pytest.mark.parametrize("remote", [False, True])
def test_chat_from_another_dataset_joins_a_packed_run(remote, root, service, tmp_path):
    web = root / f"web-{remote}"
    build(write_jsonl(tmp_path / "w.jsonl", make_texts(200)), web, eos="<|fim_suffix|>")
    where = {"dataset": web.name, "server": service.address} if remote else {"dataset": web}
    change = {"sources": {"chat": f"{'both' if remote else root / 'both'}:chat"}}
    change["weights"] = {"default": 1, "chat": 1}
    loader = Loader(**where, **RUN)
    before = list(itertools.islice(loader.forever(), 3))
    assert all(batch.loss_tokens == 6 * 127 for batch in before)
    with pytest.raises(UsageError, match="cut_conversations=True"):
        loader.amend(**change)
    resumed = Loader(**where, **RUN, state=loader.state_dict(), cut_conversations=True)
    assert resumed.amend(**change) == loader.amend(**change, cut_conversations=True) == 3
    state = loader.state_dict()
    assert state == resumed.state_dict()
    assert state["format"] == 2
    after = plainly(loader.forever())
    assert -100 in after[0]["labels"][0] + after[0]["labels"][1]
    assert plainly(Loader(**where, **RUN, state=state).forever()) == after
    later = Loader(**where, **RUN)
    later.load_state_dict(state)
    assert plainly(later.forever()) == after


def test_a_run_resumes_after_its_dataset_has_gained_chat(root, service, tmp_path):
    sources = {"web": {"inputs": write_jsonl(tmp_path / "w.jsonl", make_texts(200))}}
    tokenreel.build(recipe={"tokenizer": "bytes", "sources": sources}, out=root / "grown")
    loader = Loader(root / "grown", **RUN)
    state = loader.state_dict()
    expected = plainly(loader.forever())
    sources["chat"] = {
        "inputs": root.parent / "chats.jsonl",
        "chat": {"template": write_template(tmp_path)},
    }
    tokenreel.build(recipe={"tokenizer": "bytes", "sources": sources}, out=root / "grown")
    for where in {"dataset": root / "grown"}, {"dataset": "grown", "server": service.address}:
        assert plainly(Loader(**where, **RUN, state=state).forever()) == expected


def test_it_is_the_vocabulary_that_must_agree(root, tmp_path):
    fields = json.loads(tokenreel.open_dataset(root / "both").tokenizer_json())
    added = fields["added_tokens"]
    texts = write_jsonl(tmp_path / "w.jsonl", make_texts(50))
    for name, tokens in {
        "more": [*added, added[0] | {"id": 261, "content": "<|new|>"}],
        "other": [*added[:-1], added[-1] | {"content": "<|renamed|>"}],
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields | {"added_tokens": tokens}))
        build(texts, tmp_path / name, tokenizer=tmp_path / f"{name}.json", eos="<|endoftext|>")
    assert list(Loader(tmp_path / "more", **PACKED, sources=["default", f"{root / 'both'}:chat"]))
    for name, reason in (
        ("more", "1 more tokens, such as '<.new"),
        ("other", "id 260 is '<.fim_suffix"),
    ):
        with pytest.raises(MismatchError, match=reason):
            Loader(root / "both", **PACKED, sources=["chat", f"{tmp_path / name}:default"])


def test_a_mask_is_pinned_checked_and_laid_out_as_specified(root, tmp_path):
    copy = shutil.copytree(root / "both", tmp_path / "both")
    manifest = read_head(copy).manifest
    assert manifest.format == read_head(root / "copy").manifest.format == 2
    shard = manifest.sources["chat"].splits["train"][0]
    path = copy / shard.files["mask"].path
    bits = np.unpackbits(np.fromfile(path, np.uint8), bitorder="little")
    wanted = [bit for _, mask in stored(copy, "chat")[: shard.documents] for bit in mask]
    assert bits.tolist() == wanted + [0] * (-len(wanted) % 8)

    path.write_bytes(bytes(255 - byte for byte in path.read_bytes()))
    with pytest.raises(DataError, match=r"\.mask is damaged"):
        list(Loader(copy, **PACKED, shuffle="none"))
    assert ".mask is damaged" in run("verify", copy, ok=False).stderr

    build_chats(tmp_path, CHATS)
    state = Loader(tmp_path / "chat", **PACKED).state_dict()
    build_chats(tmp_path, CHATS, train_on="last", force=True)
    with pytest.raises(MismatchError, match="has changed"):
        Loader(tmp_path / "chat", **PACKED, state=state)


def test_a_view_without_the_conversations_has_no_masks(root, tmp_path):
    tokenreel.select(root / "both", where="source = 'web'", out=tmp_path / "web", copy=True)
    assert read_head(tmp_path / "web").manifest.format == 1
    assert "is intact" in run("verify", root / "copy").stdout
