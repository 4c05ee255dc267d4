"""What the property tests leave open: layouts' promises, mixing, validation and `plan`."""

import json
import os
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tokenreel
from tests.support import (
    BIG,
    TOKENREEL,
    Process,
    Service,
    build,
    children,
    make_texts,
    marks,
    plainly,
    rows_of,
    run,
    wait_until,
    write_jsonl,
)
from tokenreel import Loader, MismatchError, UsageError

BASE = {"seq_len": 16, "global_batch_size": 8}


def documents(mix, source):
    return [document.tolist() for document in tokenreel.open_dataset(mix).documents(source)]


@pytest.mark.parametrize("shift", [False, True])
def test_documents_trains_every_pair_once_and_says_where_each_row_is_from(mix, shift):
    whole, pairs = {name: documents(mix, name) for name in ("code", "prose", "tiny")}, Counter()
    for batch in Loader(mix, **BASE, layout="documents", shift=shift):
        assert batch["input_ids"].shape[1] % 8 == 0
        for i, source in enumerate(batch.sources):
            document, start, length = batch.documents[i], batch.window_starts[i], batch.lengths[i]
            targets = batch["targets"][i] if shift else batch["labels"][i, 1:]
            assert (
                targets[targets != -100].tolist()
                == whole[source][document][start + 1 : start + length]
            )
            pairs.update((source, document, place) for place in range(start + 1, start + length))
    assert pairs == Counter(
        (name, number, place)
        for name, held in whole.items()
        for number, tokens in enumerate(held)
        for place in range(1, len(tokens))
    )


def test_a_crop_reports_its_offset_and_changes_with_the_epoch(mix):
    loader = Loader(
        mix,
        seq_len=64,
        global_batch_size=99,
        layout="documents",
        crop=5,
        sources=["code"],
        shuffle="none",
    )
    [first], [second], whole = loader, loader, documents(mix, "code")
    assert set(first.crop_offsets) == set(range(6))
    assert first.crop_offsets.tolist() != second.crop_offsets.tolist()
    starts = first.window_starts + first.crop_offsets
    for row, document, start, length in zip(
        first["input_ids"], first.documents, starts, first.lengths, strict=True
    ):
        assert row[:length].tolist() == whole[document][start : start + length]


def test_bucketing_keeps_the_rows_and_cuts_the_padding(mix):
    flags = ["--seq-len", 128, "--global-batch-size", 4, "--layout", "documents", "--json"]
    plain, bucketed = (
        json.loads(run("plan", mix, *flags, *more).stdout) for more in ([], ["--bucket-steps", 10])
    )
    assert (
        bucketed["unbucketed_padding_tokens"]
        == plain["padding_tokens"]
        > 2 * bucketed["padding_tokens"]
    )
    orders = [
        list(Loader(mix, **BASE, layout="documents", bucket_steps=n).row_ids()) for n in (0, 5)
    ]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_plan_prints_a_table_with_remainders_and_dropped_rows(mix):
    command = (
        "plan",
        mix,
        "--seq-len",
        16,
        "--global-batch-size",
        8,
        "--weights",
        "prose=1,tiny=1",
        "--epoch-end",
        "drop",
    )
    told, table = json.loads(run(*command, "--json").stdout), run(*command).stdout
    sizes = {name: sum(map(len, documents(mix, name))) for name in ("prose", "tiny")}
    assert {name: s["remainder_tokens"] for name, s in told["sources"].items()} == {
        n: t % 16 for n, t in sizes.items()
    }
    assert (told["steps"], told["dropped_rows"]) == divmod(sum(t // 16 for t in sizes.values()), 8)
    assert table.splitlines()[2].split()[:2] == ["tiny", str(told["sources"]["tiny"]["rows"])]


def test_indexes_are_shared_checked_and_not_needed_on_disk(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(6000)), tmp_path / "out", unit_bytes=2**16)
    before = sorted((tmp_path / "out").rglob("*"))
    command = [
        "plan",
        tmp_path / "out",
        "--seq-len",
        64,
        "--global-batch-size",
        8,
        "--layout",
        "bestfit",
    ]
    cached, unwritable = (
        os.environ | {"TOKENREEL_CACHE": str(tmp_path / name)} for name in ("cache", "a.jsonl")
    )

    together = [
        Process(*TOKENREEL, *command, "--prepare", env=cached, stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    said = {process.communicate()[0] for process in together}
    files = sorted(tmp_path.glob("cache/indexes/*/*/*.index"))
    assert said == {f"{len(files)} indexes are ready.\n"}
    assert len(files) == len(list(tmp_path.glob("out/shards/*/*.ends"))) > 3
    made = {path: (path.read_bytes(), path.stat().st_ino) for path in files}
    expected = run(*command, env=cached).stdout
    assert made == {path: (path.read_bytes(), path.stat().st_ino) for path in files}

    files[0].write_bytes(b"\1" + made[files[0]][0][1:])
    files[1].write_bytes(made[files[1]][0][:-8] + b"\7" * 8)
    files[2].write_bytes(b"")
    assert run(*command, env=cached).stdout == run(*command, env=unwritable).stdout == expected
    assert [path.read_bytes() for path in files] == [data for data, _ in made.values()]
    assert "TOKENREEL_CACHE" in run(*command, "--prepare", env=unwritable, ok=False).stderr
    assert sorted((tmp_path / "out").rglob("*")) == before


def test_the_documents_index_lists_only_long_documents(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", ["short"] * 5000 + ["long" * 99]), tmp_path / "out")
    flags = "--seq-len", 64, "--global-batch-size", 1, "--layout", "documents", "--prepare"
    run(
        "plan",
        tmp_path / "out",
        *flags,
        env=os.environ | {"TOKENREEL_CACHE": str(tmp_path / "cache")},
    )
    [index] = tmp_path.glob("cache/indexes/*/*/*.index")
    assert index.stat().st_size < 200


def test_rows_are_a_map_style_dataset_for_spawned_workers(mix):
    rows = tokenreel.open_dataset(mix).rows("prose", seq_len=20, layout="documents")
    loader = Loader(
        mix,
        seq_len=20,
        global_batch_size=5,
        layout="documents",
        sources=["prose"],
        shuffle="none",
        pad_multiple=20,
    )
    workers = torch.utils.data.DataLoader(rows, 5, num_workers=2, multiprocessing_context="spawn")
    assert len(rows) == loader.epoch_rows
    for ours, theirs in zip(loader, workers, strict=True):
        torch.testing.assert_close(dict(ours), theirs)
    assert rows[-1]["input_ids"].tolist() == ours["input_ids"][-1].tolist()
    with pytest.raises(IndexError):
        rows[len(rows)]


@pytest.mark.parametrize("remote", [False, True])
def test_an_epochs_ids_can_be_listed_and_replayed(mix, server, remote):
    original = Loader(mix, **BASE, seed=3)
    listed = list(original.row_ids())

    def replay(ids):
        return Loader(
            "mix" if remote else mix, server=server if remote else None, **BASE, seed=3, row_ids=ids
        )

    loader = replay(listed)
    next(iter(loader))
    state, resumed = loader.state_dict(), replay(listed)
    resumed.load_state_dict(state)
    assert plainly(resumed) == plainly(original)[1:]
    assert len(json.dumps(state)) < 2000
    with pytest.raises(MismatchError, match="row_ids"):
        replay(listed[::-1]).load_state_dict(state)
    assert rows_of(Loader(mix, **BASE, sources=["code"], row_ids=[4, 4, 0])) == [
        ("code", 4),
        ("code", 4),
        ("code", 0),
    ]


def test_a_temperature_flattens_the_shares(mix):
    sizes = Counter(source for source, _ in Loader(mix, **BASE).row_ids())
    batch = next(
        iter(Loader(mix, seq_len=16, global_batch_size=10_000, temperature=2, epoch_end="carry"))
    )
    for source, size in sizes.items():
        share = size**0.5 / sum(other**0.5 for other in sizes.values())
        assert batch.sources.count(source) == pytest.approx(10_000 * share, abs=2)


def test_a_schedule_by_tokens_changes_at_the_step_that_follows_them(mix):
    schedule = [{"tokens": "0.3K", "weights": {"code": 1}}, {"step": 5, "weights": {"tiny": 1}}]
    loader = Loader(mix, **BASE, weights={"prose": 1}, schedule=schedule, max_steps=6)
    assert [set(batch.sources) for batch in loader] == [{"prose"}] * 3 + [{"code"}] * 2 + [{"tiny"}]
    with pytest.raises(UsageError, match="later step"):
        Loader(mix, **BASE, schedule=schedule[::-1])


def test_sources_from_several_datasets(tmp_path, monkeypatch):
    for name, options in (("a", {}), ("b", {}), ("c", {"eos": "none"})):
        build(
            write_jsonl(tmp_path / f"{name}.jsonl", [name * 99]),
            tmp_path / "root" / name,
            **options,
        )
    monkeypatch.chdir(tmp_path / "root")
    options = BASE | {"sources": {"x": "default", "y": "b:default"}, "weights": {"x": 1, "y": 3}}
    embedded = Loader("a", **options)
    state, batches = embedded.state_dict(), list(embedded)
    assert Counter(
        zip(batches[0].sources, batches[0]["input_ids"][:, 0].tolist(), strict=True)
    ) == {("x", 97): 2, ("y", 98): 6}
    with (
        Service("serve", tmp_path / "root") as server,
        Loader("a", server=server.address, **options) as remote,
    ):
        remote.load_state_dict(state)
        assert plainly(remote) == plainly(batches)
    with pytest.raises(UsageError, match="aliases"):
        Loader("a", **BASE, sources=["default", "b:default"])
    other_eos = Loader("a", **BASE, sources={"x": "default", "y": "c:default"})
    assert {source for batch in other_eos for source in batch.sources} == {"x", "y"}


@pytest.mark.parametrize("options", [{}, {"weights": {"prose": 1, "code": 5}, "shuffle": "full"}])
def test_every_validation_pass_covers_the_same_rows(mix, options):
    loader = Loader(mix, **BASE, split="validation", **options)
    whole = rows_of(loader)
    next(iter(loader))  # abandoned
    state = loader.state_dict()
    assert rows_of(loader) == rows_of(loader) == whole
    loader.load_state_dict(state)
    assert rows_of(loader) == whole[8:]
    if not options:
        for name, alone in loader.by_source().items():
            assert (
                rows_of(alone)
                == [row for row in whole if row[0] == name]
                == sorted(set(rows_of(alone)))
            )


def test_max_rows_fixes_a_subset_of_all_sources_whatever_the_seed(mix):
    loaders = [Loader(mix, **BASE, split="validation", max_rows=11, seed=seed) for seed in (0, 1)]
    rows = rows_of(loaders[0])
    assert rows == rows_of(loaders[1])
    assert len(set(rows)) == 11
    assert {source for source, _ in rows} == {"code", "prose", "tiny"}
    assert max(row_id for _, row_id in rows) > 11  # spread out, not the first few
    assert sorted(
        row for alone in loaders[0].by_source().values() for row in rows_of(alone)
    ) == sorted(rows)


def test_recipe_weights_are_not_dropped_silently_and_by_source_keeps_its_pins(tmp_path):
    path, out = write_jsonl(tmp_path / "a.jsonl", make_texts(300)), tmp_path / "out"
    build(path, out, weight=1, tokens="2K")
    loader = Loader(out, **BASE, shuffle="none", max_rows=6)
    build(path, out, weight=1)
    assert rows_of(loader.by_source()["default"]) == rows_of(loader)
    with pytest.raises(UsageError, match="the recipe has weights, but none for"):
        Loader(out, **BASE, sources={"a": "default", "b": f"{out}:default"})


_WORKERS_WAIT = """
import pathlib, sys, time
while "tokenreel.pool" in sys.orig_argv and not pathlib.Path(__file__).with_name("go").exists():
    time.sleep(0.01)
"""


def test_streams_flow_while_many_ranks_wait_for_an_index(root, mix, tmp_path):
    """The process that derives the index waits as it starts, for as long as the test likes."""
    build(write_jsonl(tmp_path / "a.jsonl", ["x"] * 30_000), tmp_path / "root" / "cold")
    shutil.copytree(mix, tmp_path / "root" / "mix")
    (tmp_path / "sitecustomize.py").write_text(_WORKERS_WAIT)
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with (
        Service("serve", tmp_path / "root", env=variables) as server,
        ThreadPoolExecutor(16) as ranks,
    ):
        other = Loader("mix", server=server.address, timeout=20, **BIG).forever()
        expected = marks(Loader(mix, **BIG).forever(), 80)
        assert marks(other, 1) == expected[:1]
        options = BASE | {"server": server.address, "layout": "bestfit", "seq_len": 37}
        opening = [ranks.submit(Loader, "cold", **options) for _ in range(16)]
        try:
            [deriver] = wait_until(lambda: children(server))
            assert marks(other, 79) == expected[1:]
            assert children(server) == [deriver]
            assert not any(future.done() for future in opening)
        finally:
            (tmp_path / "go").touch()
        assert {future.result().epoch_rows for future in opening} == {-(-30_000 // 18)}
