"""What `select` keeps, and in what order."""

import json

import pytest

import tokenreel
from tests.curate.support import build_web, contents, delivered, ids_in, rows, write_records
from tests.support import build, content, faulty, plainly, run
from tokenreel import Loader, select
from tokenreel.store.verify import verify

pytestmark = pytest.mark.usefixtures("small_shards")


def test_batches_equal_those_of_a_build_from_the_filtered_input(web, records, tmp_path):
    (tmp_path / "bad.txt").write_bytes(b"\xef\xbb\xbfprose-1\r\n\r\n code-2 \r\nnone\r\nprose-4")
    bad = "prose-1", "code-2", "prose-4"
    kept = {
        name: [r for r in own if (r["score"] or 0) > 1 and r["id"] not in bad]
        for name, own in records.items()
    }
    built = build_web(tmp_path, kept)
    for copy in (False, True):
        out = tmp_path / str(copy)
        report = select(
            web, where="score > 1 -- why", exclude_ids=tmp_path / "bad.txt", copy=copy, out=out
        )
        assert (report.ids_listed, report.ids_not_found) == (4, 1)
        assert sum(one.documents for one in report.kept["code"].values()) == len(kept["code"])
        assert verify(out).info.sources["prose"]["train"].shards > 2
        assert bool(list(out.rglob("*.tokens"))) == copy
        for settings in (
            {"document_mask": True, "shift": True},
            {"layout": "documents", "split": "validation"},
        ):
            ours, theirs = (
                plainly(Loader(path, seq_len=24, global_batch_size=8, device="numpy", **settings))
                for path in (out, built)
            )
            assert ours == theirs
    assert contents(tmp_path / "True") == contents(tmp_path / "False")
    everything = "FROM documents ORDER BY ALL"
    assert rows(tmp_path / "True", everything) == rows(tmp_path / "False", everything)


def test_ids_match_as_numbers_or_as_strings(tmp_path):
    records = [{"id": name, "text": "a"} for name in (1, "2", 3.0, "04", 5, " 6", None)]
    build(write_records(tmp_path / "a.jsonl", records), tmp_path / "all")
    lines = ["1.0", '{"id": 2}', "3", "4", '" 6"', '{"input": "a.jsonl", "line": 7}']
    (tmp_path / "ids").write_text("\n".join(lines))
    select(tmp_path / "all", exclude_ids=tmp_path / "ids", out=tmp_path / "some")
    assert ids_in(tmp_path / "some", "default") == ["04", "5"]
    select(tmp_path / "some", exclude_ids=[5], out=tmp_path / "one")
    assert ids_in(tmp_path / "one", "default") == ["04"]
    (tmp_path / "ids").write_text("1\n", "utf-16")
    with pytest.raises(tokenreel.InputError, match="not UTF-8"):
        select(tmp_path / "all", exclude_ids=tmp_path / "ids", out=tmp_path / "none")


def test_a_smaller_fraction_is_inside_a_larger(web, tmp_path):
    def sample(fraction, seed=0):
        out = select(web, fraction=fraction, seed=seed, out=tmp_path / f"{fraction}-{seed}").path
        assert ids_in(out, split="validation") == ids_in(web, split="validation")
        assert len(ids_in(out)) == pytest.approx(fraction * len(ids_in(web)), abs=1)
        return set(ids_in(out))

    assert sample(0.1) < sample(0.5) != sample(0.5, seed=1)


def test_orders(web, tmp_path, caplog):
    select(web, shuffle=True, out=tmp_path / "shuffled")
    assert ids_in(web) != ids_in(tmp_path / "shuffled")
    assert {k: sorted(v) for k, v in contents(tmp_path / "shuffled").items()} == contents(web)
    select(web, order_by="tokens DESC, id", out=tmp_path / "sorted")
    select(tmp_path / "sorted", where="language != 'de'", out=tmp_path / "again")
    lengths = [len(tokens) for _, tokens in contents(tmp_path / "again")["prose", "train"]]
    assert lengths == sorted(lengths, reverse=True)
    for shuffle in ("none", "full"):
        next(iter(Loader(tmp_path / "again", seq_len=8, global_batch_size=2, shuffle=shuffle)))
        assert ("--order-by" in caplog.text) == (shuffle == "full")


def test_groups_become_sources_whatever_their_values(tmp_path):
    values = ["de", None, "_null", "../up", "中文", "C#", "C?", "", "x" * 200, "de"]
    records = [{"id": i, "text": "a", "kind": value} for i, value in enumerate(values)]
    build(write_records(tmp_path / "a.jsonl", records), tmp_path / "all", fields="kind")
    report = select(tmp_path / "all", group_by="kind", out=tmp_path / "groups")
    assert {value: ids_in(tmp_path / "groups", name) for name, value in report.groups.items()} == {
        value: [str(i) for i, other in enumerate(values) if other == value] for value in values
    }
    assert "source _null (for null): 1 documents" in str(report)
    assert "(for '../up')" in str(report)


def test_groups_have_every_split_and_can_be_weighted(web, tmp_path):
    select(web, group_by="language", out=tmp_path / "groups")
    counts = "SELECT {}, split, count(*) FROM documents GROUP BY ALL ORDER BY ALL"
    assert rows(tmp_path / "groups", counts.format("source")) == rows(
        web, counts.format("language")
    )
    loader = Loader(tmp_path / "groups", seq_len=8, global_batch_size=4, weights={"de": 3, "fr": 1})
    assert sorted(next(iter(loader)).sources) == ["de", "de", "de", "fr"]


def test_a_state_leaves_out_the_quarantined_and_counts_what_will_repeat(web, tmp_path):
    with Loader(web, seq_len=16, global_batch_size=8, max_steps=9, device="numpy") as loader:
        loader.amend(quarantine=(bad := ids_in(web)[:3]))
        pieces = [piece for _, _, piece in delivered(loader)]
        report = select(
            web, state=loader.state_dict(), where="tokens_read < tokens", out=tmp_path / "rest"
        )
    kept = {*ids_in(tmp_path / "rest"), *ids_in(tmp_path / "rest", "code")}
    assert kept.isdisjoint(bad)
    assert report.quarantined == 3
    assert report.repeated_tokens == sum(p.tokens for p in pieces if p.document.id in kept) > 0


def test_it_gives_the_same_bytes_and_records_how(web, tmp_path):
    for name in ("a", "b", "b"):
        select(web, where="score > 3", shuffle=True, out=tmp_path / name)
    assert content(tmp_path / "a") == content(tmp_path / "b")
    [made] = json.loads(run("info", tmp_path / "a", "--json").stdout)["builds"]
    fingerprint = tokenreel.open_dataset(web).info.fingerprint
    assert made["recipe"] == {
        "select": {"where": "score > 3", "shuffle": True, "from": fingerprint}
    }


def test_refusals_leave_nothing_behind(web, tmp_path):
    select(web, out=tmp_path / "taken")
    before = content(web), content(tmp_path)
    for kind, said, arguments in (
        (tokenreel.NotFoundError, "none of the 140 documents", {"where": "score > 9"}),
        (tokenreel.UsageError, "has the columns", {"order_by": "scroe"}),
        (tokenreel.UsageError, "0.1 is a tenth", {"fraction": 10}),
        (tokenreel.UsageError, "not both", {"order_by": "id", "shuffle": True}),
        (tokenreel.UsageError, "never written to", {"out": web / "inner"}),
        (tokenreel.MismatchError, "something else", {"out": tmp_path / "taken", "fraction": 0.5}),
    ):
        with pytest.raises(kind, match=said):
            select(web, **{"out": tmp_path / "new"} | arguments)
    with pytest.raises(tokenreel.MismatchError, match="made by `tokenreel select`"):
        build(web.parents[1] / "code.jsonl", tmp_path / "taken")
    assert (content(web), content(tmp_path)) == before
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_a_kill_leaves_no_dataset_and_the_next_attempt_clears_up(web, tmp_path):
    arguments = "select", web, "--fraction=0.5", "--out", tmp_path / "half"
    with faulty(tmp_path, "kill", 20, *arguments) as process:
        assert process.wait() == -9
    assert not (tmp_path / "half").exists()
    assert list(tmp_path.rglob("*.picks"))
    assert "prose, train: kept" in run(*arguments).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["half"]
