"""The documentation's code runs, and its tables name everything."""

import gzip
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tokenreel
from tests.support import (
    PROJECT,
    Service,
    build,
    jsonl,
    make_texts,
    run,
    shell,
    texts_of,
    write_jsonl,
)
from tokenreel import cli
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import Chat, Fim, SourceRecipe

PAGES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


def commands(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL))


def test_the_readme_loop_stays_finite_on_filler(tmp_path, monkeypatch):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(200)), tmp_path / "data" / "corpus")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "256")
    model = torch.nn.Embedding(261, 261)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with Service("serve", tmp_path / "data") as server:
        loop = snippets("README.md")[0].replace("max_steps=1000", "max_steps=2")
        exec(loop.replace("127.0.0.1:50051", server.address), names)
    assert names["batch"].row_ids.tolist() == [-1]
    assert math.isfinite(names["loss"].item())
    assert model.weight.isfinite().all()


def test_the_documented_summed_loss_gives_the_steps_mean(mix):
    model = torch.nn.Embedding(261, 261)
    names = {"tokenreel": tokenreel, "F": torch.nn.functional, "model": model}
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0)
    exec(snippets("docs/loader.md")[1].replace("data/corpus", str(mix)), names)
    step = names["step"]
    ids = torch.cat([batch["input_ids"] for batch in step])
    mean = torch.nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    torch.testing.assert_close(sum(map(names["summed_loss"], step)) * step.loss_scale, mean)


def test_the_format_pages_reader_reads_a_dataset(mix):
    names = {}
    exec(snippets("docs/format.md")[0], names)
    theirs, ours = (
        names["documents"](mix, "code", "train"),
        tokenreel.open_dataset(mix).documents("code"),
    )
    assert [document.tolist() for document in theirs] == [document.tolist() for document in ours]


def test_the_snippets_that_read_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus" / "a.jsonl", make_texts(2000))
    write_jsonl(tmp_path / "code" / "a.jsonl", make_texts(200, "code"))
    (tmp_path / "recipe.yaml").write_text(
        "{tokenizer: bytes, validation: 0.1,"
        " sources: {prose: {inputs: corpus}, code: {inputs: code}}}"
    )
    for snippet in (
        *snippets("docs/building.md"),
        *snippets("docs/rows.md"),
        snippets("docs/loader.md")[-1],
    ):
        exec(snippet, {"tokenreel": tokenreel})
    assert re.match(r"code \d+\nprose \d+\ncorpus/a.jsonl \d+ None \d+", capsys.readouterr().out)


def test_every_key_of_a_recipe_is_documented():
    text = (PROJECT / "docs/recipes.md").read_text()
    keys = itertools.chain(*(value.__struct_fields__ for value in (Recipe, SourceRecipe, Fim)))
    assert [key for key in keys if f"`{key}`" not in text] == []
    text = (PROJECT / "docs/chat.md").read_text()
    assert [key for key in Chat.__struct_fields__ if f"`{key}`" not in text] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                text = target.read_text().lower().replace(",", "").replace("-", " ")
                assert f"# {anchor.replace('-', ' ')}\n" in text, (page, anchor)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_every_grpcurl_recipe(tmp_path):
    write_jsonl(tmp_path / "prose.jsonl", make_texts(50))
    setup, *recipes = re.findall(
        r"```sh\n(.*?)```", (PROJECT / "docs/grpcurl.md").read_text(), re.DOTALL
    )
    options = {"env": os.environ | {"TOKENREEL_TOKEN": "token"}}
    with (
        Service("builder", tmp_path / "root", "--allow", tmp_path, **options) as builder,
        Service("serve", tmp_path / "root", **options) as data,
    ):
        setup = setup.replace("127.0.0.1:50051", data.address).replace(
            "127.0.0.1:50052", builder.address
        )
        said = [
            subprocess.check_output(["bash", "-ec", setup + recipe], text=True, **options)
            for recipe in recipes
        ]
        amended = tokenreel.Loader(tmp_path / "root/corpus", seq_len=16, global_batch_size=2)
        amended.amend(global_batch_size=4, quarantine=[("prose", 1)], skip=range(2, 4))
        request = {"dataset": "corpus", "plan": json.loads(amended.state_dict()["plan"])}
        ask = f"call -d '{json.dumps(request | {'steps': {'stop': 99}})}' $DATA"
        ask += " tokenreel.v1.DataService/DigestSteps"
        assert f"{amended.digest(range(99)):016x}" in shell(
            setup + ask, tmp_path, TOKENREEL_TOKEN="token"
        )
    built, listed, health, described, first, later, plan, asked = said
    assert "50 records read" in built
    assert listed.count('"status": "complete"') == 3
    assert '"SERVING"' in health
    assert '"documents": "50"' in described
    loader = tokenreel.Loader(tmp_path / "root/corpus", seq_len=16, global_batch_size=2)
    assert [row["tokens"] for row in json.loads(first)["rows"]] == next(iter(loader))[
        "input_ids"
    ].tolist()
    assert json.loads(first)["rows"][0]["text"]
    loader.seek(epoch=3, offset=4)
    assert [row["tokens"] for row in json.loads(later)["rows"]] == next(iter(loader))["input_ids"][
        1:
    ].tolist()
    assert json.loads(plan)["plan"]["pins"][0]["name"] == "prose"
    assert json.dumps(loader.explain(41207).rows[0].pieces[0].text, ensure_ascii=False) in asked
    [found] = loader.locate(input="prose.jsonl", line=7)
    assert f'"step": "{found.places[0].step}"' in asked
    assert f"{loader.digest(range(100)):016x}" in asked


def test_the_walk_through_finds_and_removes_a_spike(tmp_path, monkeypatch, capsys):
    page = (PROJECT / "docs/steering.md").read_text()
    said = shell(commands("docs/steering.md") + "echo $STEP", tmp_path)
    step = int(said.split()[-1])
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in said
    assert "\x1b" not in said
    assert re.search(rf"id page-700\nstep.*\n{step} .* past\n", said)

    a, b = (
        list(map(json.loads, (tmp_path / f"runs/{name}/metrics.jsonl").read_text().splitlines()))
        for name in "ab"
    )
    assert [line["loss"] for line in a[40:step]] == [line["loss"] for line in b[: step - 40]]
    assert a[step]["loss"] > b[step - 40]["loss"] + 0.3
    for name, lines in (("a", a), ("b", b)):
        told = run("digest", "data/corpus", "--state", f"runs/{name}", cwd=tmp_path).stdout
        assert told.strip() == lines[-1]["digest"]
    assert a[-1]["digest"] != b[-1]["digest"]

    monkeypatch.chdir(tmp_path)
    for snippet in snippets("docs/steering.md"):
        exec(snippet, {"tokenreel": tokenreel})
    assert re.match(r"0 corpus.jsonl \d+ Item", capsys.readouterr().out)


def test_the_ablation_and_the_decontamination(tmp_path, monkeypatch, capsys):
    said = shell(commands("docs/curating.md"), tmp_path)
    for shown in re.findall(
        r"```text\n(.*?)```", (PROJECT / "docs/curating.md").read_text(), re.DOTALL
    ):
        assert shown in said
    assert (tmp_path / "contaminated.txt").read_text().split() == ["page-70", "page-704"]
    assert "1 of the 2 listed ids were not found" in said
    monkeypatch.chdir(tmp_path)
    sql = "SELECT id FROM documents WHERE quarantined"
    assert tokenreel.query("data/good", sql, "runs/good").to_pylist() == [{"id": "page-704"}]
    assert tokenreel.query("data/clean", "SELECT * FROM documents").num_rows == 199
    assert tokenreel.query("data/mild", "SELECT id FROM documents")["id"].to_pylist() == ["page-9"]
    assert (tmp_path / "step-7.csv").read_text().count("page-") > 3
    exec(snippets("docs/curating.md")[0], {"tokenreel": tokenreel})
    assert "most moons?<|endoftext|>\ndata/long is selected" in capsys.readouterr().out


def test_a_model_from_start_to_finish(tmp_path):
    page = (PROJECT / "docs/stages.md").read_text()
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in shell(
        commands("docs/stages.md"), tmp_path
    )

    def metrics(name):
        lines = (tmp_path / "runs" / name / "metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    for name in ("base", "fork"):
        told = run("digest", "data/web", "--state", f"runs/{name}", cwd=tmp_path).stdout
        assert told.strip() == metrics(name)[-1]["digest"]
    assert [metrics(name)[0]["step"] for name in ("base", "fork", "chat")] == [0, 60, 0]
    untrained = metrics("base")[0]["loss"]
    assert max(metrics(name)[0]["loss"] for name in ("chat", "long")) < untrained - 0.3
    kept = sorted(path.name for path in (tmp_path / "runs/base/checkpoints").iterdir())
    assert kept == ["step-000060", "step-000080", "step-000100"]
    for folder in ("fork", "base/checkpoints/step-000080"):
        saved = torch.load(tmp_path / "runs" / folder / "checkpoint.pt")["loader"]
        assert json.loads((tmp_path / "runs" / folder / "loader.json").read_text()) == saved
    copy = "amend", "data/web", "--state", "runs/base/loader.json", "--seq-len", 64
    assert "only a copy" in run(*copy, cwd=tmp_path, ok=False).stderr


def test_the_chat_page(smollm2, tmp_path, monkeypatch, capsys):
    page = (PROJECT / "docs/chat.md").read_text()
    said = shell(commands("docs/chat.md"), tmp_path)
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in said
    monkeypatch.chdir(tmp_path)
    exec(snippets("docs/chat.md")[0], {"tokenreel": tokenreel})
    assert capsys.readouterr().out == "6\n"

    write_jsonl(tmp_path / "web/a.jsonl", make_texts(50))
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert tokenreel.build(recipe="recipe.yaml", out="data/mix").info.masked == ("chat",)


def test_the_commands_for_other_files_and_buckets(s3, mix, tmp_path):
    run("export", mix, "--format=megatron", "--source=prose", "--out", tmp_path / "megatron")
    for path in (tmp_path / "megatron").glob("prose-train.*"):
        path.rename(path.with_stem("prose"))
    (tmp_path / "nanogpt").mkdir()
    for name in ("train", "val"):
        np.tile([7, len(name), 50256], 50).astype("<u2").tofile(tmp_path / f"nanogpt/{name}.bin")
    s3.client.put_object(Bucket="data", Key="raw/a.jsonl", Body=jsonl(make_texts(9)))
    said = shell(commands("docs/importing.md") + commands("docs/storage.md"), tmp_path)
    assert (tmp_path / "exported/val.bin").read_bytes() == (
        tmp_path / "nanogpt/val.bin"
    ).read_bytes()
    assert texts_of(tmp_path / "copy/corpus") == make_texts(9)
    assert "s3://data/sets/direct is built" in said


def test_every_command_line_is_one_that_the_program_takes():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    blocks = "".join(re.findall(r"```(?:sh|text)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"^(?:\$ |torchrun .* -m )?tokenreel (.*)", blocks, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        name, *words = shlex.split(
            re.sub(r" > \S+$", "", line).replace("$STEP", "1"), comments=True
        )
        cli.tokenreel.commands[name].make_context(name, words)


def test_the_commands_for_building_and_planning(tmp_path, gpt2):
    records = (
        json.dumps({"id": f"page-{i}", "text": t * 9}) for i, t in enumerate(make_texts(900))
    )
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.jsonl").write_text("\n".join(records))
    (tmp_path / "more").mkdir()
    (tmp_path / "more/b.jsonl.gz").write_bytes(gzip.compress(jsonl(["more"])))
    (tmp_path / "recipe.yaml").write_text(
        "{tokenizer: bytes, sources: {prose: {inputs: corpus}, code: {inputs: corpus}}}"
    )
    write_jsonl(tmp_path / "new/c.jsonl", ["new"])
    local = commands("docs/building.md").partition("tokenreel info corpus --server")[0]
    said = shell(local + commands("docs/rows.md"), tmp_path)
    assert "came from recipe.yaml" in said
    assert "50,000 steps" in said

    shutil.rmtree(tmp_path / "data")
    build_line, *others = re.findall(
        r"^tokenreel (?!serve|.*--chat).*\n", commands("README.md"), re.MULTILINE
    )
    shell(build_line, tmp_path)
    (tmp_path / "runs/a").mkdir(parents=True)
    loader = tokenreel.Loader(tmp_path / "data/corpus", seq_len=16, global_batch_size=2)
    torch.save({"loader": loader.state_dict()}, tmp_path / "runs/a/checkpoint.pt")
    assert re.search(
        r"step 41207.*id page-700.*is amended", shell("".join(others), tmp_path), re.DOTALL
    )


def test_the_demo(tmp_path):
    command = [sys.executable, PROJECT / "examples" / "demo.py", "--folder", tmp_path]
    said = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    assert "losses are identical" in said.partition("== Result ==")[2]
    assert '"event"' not in said


def test_every_command_has_an_example_that_parses_and_every_setting_its_default():
    from tokenreel.cli import tokenreel as group

    for name, command in group.commands.items():
        with command.make_context(name, shlex.split(command.example)) as context:
            said = " ".join(command.get_help(context).split())
        assert f"Example: tokenreel {name} {command.example}" in said
        assert ("Its rows:" in said) == ("--layout" in said) == ("[default: packed]" in said)
    assert "Give --state" in run("explain", "data", "--step", 3, ok=False).stderr
    flags = "--seq-len", 1, "--global-batch-size", 1, "--layout", "pack"
    assert "Choose from: bestfit, doc" in run("plan", "data", *flags, ok=False).stderr
