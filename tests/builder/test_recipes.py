"""Splits, budgets, appending, attestation and refusals."""

import json
import os

import pytest

import tokenreel
from tests.support import PROJECT, build, content, make_texts, plainly, run, texts_of, write_jsonl
from tokenreel import Loader, MismatchError, UsageError
from tokenreel.builder.recipe import load_recipe

TEXTS = {name: make_texts(400, name) for name in ("prose", "code")}
LONGEST = max(len(text.encode()) + 1 for texts in TEXTS.values() for text in texts)


@pytest.fixture
def recipe(tmp_path):
    sources = {
        name: {
            "inputs": [str(write_jsonl(tmp_path / f"{name}.jsonl", TEXTS[name]))],
            "weight": weight,
        }
        for name, weight in (("prose", 3), ("code", 1))
    }
    return {"tokenizer": "bytes", "sources": sources, "unit_bytes": 512}


def make(recipe, out, **options):
    return tokenreel.build(recipe=recipe, out=out, **{"workers": 2} | options)


def size(report, source, split="train"):
    return report.info.sources[source][split].tokens


def test_any_worker_count_gives_the_same_bytes(tmp_path, recipe):
    recipe |= {"tokens": 12_000, "validation": {"fraction": 0.2, "tokens": 900}, "test": 0.1}
    recipe["sources"]["code"]["fim"] = {}
    reports = [make(recipe, tmp_path / f"out{n}", workers=n) for n in (1, 2, 5)]
    assert len({report.info.fingerprint for report in reports}) == 1
    assert content(tmp_path / "out1") == content(tmp_path / "out2") == content(tmp_path / "out5")


def test_a_text_is_never_in_two_splits_and_every_source_has_each(tmp_path, recipe):
    write_jsonl(tmp_path / "code.jsonl", TEXTS["code"] + TEXTS["prose"])
    make(recipe, tmp_path / "out", validation=0.2, test=0.1)
    found = {
        split: [texts_of(tmp_path / "out", source, split) for source in ("prose", "code")]
        for split in ("train", "validation", "test")
    }
    for (prose, code), share in zip(found.values(), (0.7, 0.2, 0.1), strict=True):
        assert set(prose) == set(code) & set(TEXTS["prose"])
        assert len(code) / 800 == pytest.approx(share, abs=0.05)
    assert sorted(text for prose, _ in found.values() for text in prose) == sorted(TEXTS["prose"])


def test_nothing_is_held_out_unless_asked_and_an_empty_split_is_reported(tmp_path, recipe):
    assert list(make(recipe, tmp_path / "plain").info.sources["code"]) == ["train"]
    report = make(recipe, tmp_path / "out", validation=1e-9)
    assert "the validation split of source code is empty" in str(report)


def test_a_budget_is_shared_by_weight_and_met_within_one_document(tmp_path, recipe):
    with (tmp_path / "code.jsonl").open("a") as file:
        file.write("a broken record, far past the budget\n")
    report = make(recipe, tmp_path / "out", tokens="8K")
    for source, budget in (("prose", 6000), ("code", 2000)):
        texts = texts_of(tmp_path / "out", source)
        assert texts == TEXTS[source][: len(texts)]
        assert size(report, source) - len(texts[-1].encode()) - 1 < budget <= size(report, source)
        assert report.counts[source]["records"] == len(texts)
    assert not report.warnings
    [recorded] = json.loads(run("info", tmp_path / "out", "--json").stdout)["builds"]
    assert recorded["budgets"]["code"] == {"train": 2000}
    assert recorded["ends"]["code"]["train"]["tokens"] == size(report, "code")


@pytest.mark.parametrize("documents", range(1, 16))
def test_a_budget_may_end_anywhere_among_small_files(tmp_path, documents):
    texts = [f"text {i:03}" for i in range(20)]
    for first in range(0, 20, 4):
        write_jsonl(tmp_path / "in" / f"{first:02}.jsonl", texts[first : first + 4])
    build(tmp_path / "in", tmp_path / "out", tokens=documents * 9, unit_bytes=4096)
    assert texts_of(tmp_path / "out") == texts[:documents]
    build(tmp_path / "in", tmp_path / "out", unit_bytes=4096)
    assert texts_of(tmp_path / "out") == texts


def test_a_source_that_falls_short_is_reported(tmp_path, recipe):
    report = make(recipe, tmp_path / "out", tokens=40_000)
    assert report.warnings == [
        f"the train split of source prose fell short: {size(report, 'prose'):,} tokens of the "
        "30,000 asked for."
    ]


def test_held_out_documents_past_the_cap_are_dropped_and_never_trained_on(tmp_path, recipe):
    make(recipe, tmp_path / "whole", validation=0.3)
    report = make(recipe, tmp_path / "capped", validation={"fraction": 0.3, "tokens": 2000})
    for source, cap in (("prose", 1500), ("code", 500)):
        whole, capped = (
            texts_of(tmp_path / out, source, "validation") for out in ("whole", "capped")
        )
        assert capped == whole[: len(capped)]
        assert cap <= size(report, source, "validation") < cap + LONGEST
        assert report.counts[source]["past_cap"] == len(whole) - len(capped)
        assert texts_of(tmp_path / "capped", source) == texts_of(tmp_path / "whole", source)


def test_a_split_can_have_its_own_inputs(tmp_path, recipe):
    recipe["sources"]["code"]["test_inputs"] = write_jsonl(tmp_path / "test.jsonl", ["given"])
    make(recipe, tmp_path / "out", tokens=400)
    assert texts_of(tmp_path / "out", "code", "test") == ["given"]
    recipe["sources"]["code"]["test_inputs"] = tmp_path / "prose.jsonl"
    with pytest.raises(UsageError, match="an input of both train and test"):
        make(recipe, tmp_path / "other")


def test_files_can_be_read_in_a_seeded_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"{i:02}" for i in range(30)]
    for name in names:
        write_jsonl(tmp_path / "in" / f"{name}.jsonl", [name])
    orders = []
    for out, seed in enumerate((0, 0, 1)):
        build("in", str(out), shuffle_files=True, seed=seed)
        orders.append(texts_of(str(out)))
    assert names != orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == names


def test_the_same_build_again_is_a_cache_hit_even_after_a_touch(tmp_path, recipe):
    assert not make(recipe, tmp_path / "out").cached
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
    assert make(recipe, tmp_path / "out").cached
    os.utime(tmp_path / "code.jsonl", (1, 1))
    assert make(recipe, tmp_path / "out", on_error="skip").cached
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eos": "none"}, r'eos was "<\|endoftext\|>" and is none'),
        ({"bos": "auto"}, "bos was none and is"),
        ({"validation": 0.1}, "validation was 0.0 and is 0.1"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"tokens": 100}, "can only rise"),
        ({"text_key": "body"}, 'text_key of source code was "text" and is "body"'),
        ({"fim": {}}, "fim of source code was none"),
    ],
)
def test_a_changed_option_is_refused_with_what_differs(tmp_path, recipe, change, message):
    make(recipe, tmp_path / "out")
    before = content(tmp_path / "out")
    with pytest.raises(MismatchError, match=f"{message}.*--force"):
        make(recipe, tmp_path / "out", **change)
    assert content(tmp_path / "out") == before


def test_a_changed_tokenizer_or_input_is_refused(tmp_path, recipe):
    make(recipe, tmp_path / "out")
    other = tmp_path / "other.json"
    other.write_text(tokenreel.open_dataset(tmp_path / "out").tokenizer_json() + " ")
    with pytest.raises(MismatchError, match="the tokenizer was bytes"):
        make(recipe, tmp_path / "out", tokenizer=other, eos="none")

    path = tmp_path / "code.jsonl"
    original = path.read_bytes()
    for changed in (
        original.replace(b"c399", b"x399"),
        original + b'"more"\n',
        original[:-1].rpartition(b"\n")[0],
    ):
        path.write_bytes(changed)
        with pytest.raises(MismatchError, match=r"code\.jsonl has changed"):
            make(recipe, tmp_path / "out")
    recipe["sources"]["code"]["inputs"] = [tmp_path / "prose.jsonl"]
    with pytest.raises(MismatchError, match=r"code\.jsonl was read, and is no longer listed"):
        make(recipe, tmp_path / "out")


def test_force_deletes_only_the_datasets_own_files(tmp_path, recipe):
    out = tmp_path / "out"
    mine = [out / "notes.txt", out / "shards" / "code" / "mine.tokens", out / "manifest" / "1.json"]
    for path in mine:
        write_jsonl(path, ["mine"])
    with pytest.raises(MismatchError, match=r"holds other things \(manifest/1\.json, notes\.txt"):
        make(recipe, out)
    make(recipe, out, force=True, eos="none")
    make(recipe, out, force=True)
    for path in mine:
        path.unlink()
    make(recipe, tmp_path / "clean")
    assert content(out) == content(tmp_path / "clean")


def test_appending_keeps_old_shards_running_jobs_and_checkpoints(tmp_path, recipe):
    out, settings = tmp_path / "out", {"seq_len": 32, "global_batch_size": 4, "max_steps": 150}
    first = make(recipe, out, tokens=8000)
    old_files = {path: path.stat().st_ino for path in out.glob("shards/*/*")}
    expected = plainly(Loader(out, **settings).forever())
    running = Loader(out, **settings)
    next(iter(running))
    state = running.state_dict()

    recipe["sources"]["code"] |= {"weight": 8}
    recipe["sources"]["code"]["inputs"].insert(0, write_jsonl(tmp_path / "new.jsonl", ["new"]))
    recipe["sources"]["extra"] = {"inputs": [tmp_path / "prose.jsonl"], "weight": 1}
    report = make(recipe, out, tokens=12_000)
    assert size(report, "prose") == size(first, "prose") > 3000  # above its new share
    assert 8000 <= size(report, "code") < 8000 + LONGEST
    make(recipe, out)
    assert texts_of(out, "code") == [*TEXTS["code"], "new"]
    assert texts_of(out, "extra") == texts_of(out, "prose") == TEXTS["prose"]
    assert old_files == {path: path.stat().st_ino for path in old_files}

    resumed = Loader(out, **settings)
    assert resumed.sources == ["code", "extra", "prose"]
    resumed.load_state_dict(state)
    assert plainly(running.forever()) == plainly(resumed.forever()) == expected[1:]


def test_the_recipes_weights_are_the_loaders_default(tmp_path, recipe):
    make(recipe, tmp_path / "out")
    batch = next(iter(Loader(tmp_path / "out", seq_len=8, global_batch_size=40)))
    assert batch.sources.count("prose") == 30


def test_a_frozen_recipe_and_verify_recipe(tmp_path, recipe):
    for name in recipe["sources"]:
        recipe["sources"][name]["inputs"] = f"{name}.jsonl"  # relative to the file
    path, out = tmp_path / "recipe.json", tmp_path / "out"
    path.write_text(json.dumps(recipe | {"frozen": True}))
    assert (
        "is frozen"
        in run("build", "--recipe", path, "--out", out, "--tokens", "1K", ok=False).stderr
    )
    for _ in range(2):
        run("build", "--recipe", path, "--out", out)
    build(tmp_path / "code.jsonl", tmp_path / "other")
    for taken in (tmp_path / "other", tmp_path):
        said = run("build", "--recipe", path, "--out", taken, "--force", ok=False).stderr
        assert "only into an empty folder or its own" in said

    assert "came from" in run("verify", out, "--recipe", path).stdout
    assert "sources was" in run("verify", tmp_path / "other", "--recipe", path, ok=False).stderr
    source = tmp_path / "code.jsonl"
    times = source.stat()
    source.write_bytes(source.read_bytes().replace(b"c399", b"x399"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "code.jsonl has changed" in run("verify", out, "--recipe", path, ok=False).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokeniser: bytes\nsources: {a: {inputs: x}}", "'tokeniser'. Did you mean 'tokenizer'"),
        (
            "tokenizer: bytes\nsources: {a: {inputs: x, wieght: 1}}",
            "'sources.a.wieght'. Did you mean 'weight'",
        ),
        ("tokenizer: bytes\nsources:\n  a: {inputs: x}\n  a: {inputs: y}", "'a' is given twice"),
        (
            "tokenizer: bytes\nsources: {a: {inputs: x, weight: 1}, b: {inputs: y}}",
            "'b' has no weight",
        ),
        ("tokenizer: bytes\nsources: {a: {inputs: x, weight: .nan}}", "weight is nan"),
        ("tokenizer: bytes\nsources: {../a: {inputs: x}}", "cannot name a source"),
        ("tokenizer: bytes\ntokens: lots\nsources: {a: {inputs: x}}", "not a token count"),
        ("tokenizer: bytes\nvalidation: 1\nsources: {a: {inputs: x}}", "nothing to train on"),
        ("tokenizer: bytes\n\tsources: 1", "line 2 is not valid YAML"),
        ("sources: {a: {inputs: x}}", "missing `tokenizer`"),
    ],
)
def test_a_wrong_recipe_is_explained(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe((), tmp_path / "recipe.yaml", {})


def test_yaml_numbers_are_read_as_people_mean_them(tmp_path):
    text = "tokenizer: bytes\ntokens: 1e9\nvalidation: 1e-3\nsources: {2024: {inputs: x}}"
    (tmp_path / "recipe.yaml").write_text(text)
    recipe, _ = load_recipe((), tmp_path / "recipe.yaml", {})
    assert recipe.budgets() == {"2024": {"train": 10**9}}
    assert recipe.validation.fraction == 0.001


def test_the_root_folder_is_refused(recipe):
    with pytest.raises(UsageError, match="cannot be /"):
        make(recipe, "/tmp/..", force=True)


def test_the_example_recipes_are_valid():
    recipes = {p.stem: load_recipe((), p, {})[0] for p in PROJECT.glob("examples/recipes/*.yaml")}
    assert recipes["fineweb-edu"].budgets()["fineweb-edu"]["train"] == 10**10
    assert recipes["code-mix"].sources["python"].fim.chunk_tokens == 2048


def test_force_checks_the_first_record_before_it_deletes_anything(tmp_path, recipe):
    make(recipe, tmp_path / "out")
    before = content(tmp_path / "out")
    with pytest.raises(tokenreel.InputError, match="Nothing was deleted"):
        make(recipe, tmp_path / "out", force=True, text_key="body")
    assert content(tmp_path / "out") == before


def test_the_disk_forecast_keeps_to_the_budget_while_held_out_inputs_are_read(tmp_path):
    with write_jsonl(tmp_path / "huge.jsonl", TEXTS["prose"]).open("ab") as file:
        file.truncate(2**42)
    given = write_jsonl(tmp_path / "given.jsonl", TEXTS["code"])
    options = {"tokens": 1000, "validation_inputs": given, "unit_bytes": 512}
    assert not build(tmp_path / "huge.jsonl", tmp_path / "out", **options).warnings
