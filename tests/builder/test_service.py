import json
import signal
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tokenreel
from tests.support import (
    TOKENREEL,
    Process,
    Service,
    content,
    faulty,
    make_texts,
    run,
    texts_of,
    tokens_in,
    wait_until,
    write_jsonl,
)
from tokenreel.v1 import builder_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import BuilderServiceStub
from tokenreel.wire.channel import connect

TEXTS = make_texts(500)
RECIPE = {"tokenizer": "bytes", "unit_bytes": 256, "sources": {"default": {"inputs": "a.jsonl"}}}


@pytest.fixture
def places(tmp_path):
    write_jsonl(tmp_path / "in" / "a.jsonl", TEXTS)
    (tmp_path / "in" / "recipe.json").write_text(json.dumps(RECIPE))
    return tmp_path / "root", tmp_path / "in"


def slow_service(root, inputs):
    arguments = "builder", root, "--allow", inputs, "--listen", "127.0.0.1:0"
    process = faulty(root, "slow", "link:1", *arguments, stdout=subprocess.PIPE)
    process.address = process.stdout.readline().split()[-1]
    return process


def start(stub, dataset="out", recipe=RECIPE, **fields):
    request = pb.StartBuildRequest(dataset=dataset, recipe=json.dumps(recipe), **fields)
    return stub.StartBuild(request).build


def watch(stub, dataset="out"):
    return [reply.build for reply in stub.WatchBuild(pb.WatchBuildRequest(dataset=dataset))]


def test_start_watch_cancel_and_carry_on(places):
    root, inputs = places
    with slow_service(root, inputs) as service, connect(service.address) as channel:
        stub = BuilderServiceStub(channel)
        check = health_pb2.HealthCheckRequest(service="tokenreel.v1.BuilderService")
        assert health_pb2_grpc.HealthStub(channel).Check(check).status == 1
        for _ in range(2):
            assert start(stub).status in ("queued", "building")
        with pytest.raises(grpc.RpcError) as refused:
            start(stub, recipe=RECIPE | {"seed": 1})
        assert refused.value.code() == grpc.StatusCode.FAILED_PRECONDITION
        assert start(stub, "later").status == "queued"
        assert stub.CancelBuild(pb.CancelBuildRequest(dataset="later")).build.status == "cancelled"

        wait_until(lambda: stub.GetBuild(pb.GetBuildRequest(dataset="out")).build.tokens)
        assert stub.CancelBuild(pb.CancelBuildRequest(dataset="out")).build.status == "cancelled"
        assert tokenreel.open_dataset(root / "out").info.status == "cancelled"
        start(stub)
        *during, last = watch(stub)
        assert any(b.tokens_per_second and b.seconds_left and b.expected_tokens for b in during)
        assert (last.status, last.tokens) == ("complete", tokens_in(root / "out"))
        listed = stub.ListBuilds(pb.ListBuildsRequest()).builds
        assert [(b.dataset, b.status) for b in listed] == [
            ("later", "cancelled"),
            ("out", "complete"),
        ]
    assert texts_of(root / "out") == TEXTS


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_submitted_build_survives_a_restart(places, tmp_path, stop):
    root, inputs = places
    command = "build", "--recipe", inputs / "recipe.json", "--out"
    with slow_service(root, inputs) as first:
        submit = *TOKENREEL, *command, "out", "--builder", first.address, "--force"
        with Process(*submit, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
            wait_until(lambda: tokens_in(root / "out"))
            first.send_signal(stop)
            first.wait()
            assert tokenreel.open_dataset(root / "out").info.status == "stopped"
            shard = min((root / "out").glob("shards/*/*.tokens"))
            written = shard.stat().st_mtime_ns
            with Service("builder", root, "--allow", inputs, listen=first.address):
                report, progress = client.communicate()
    assert "500 records read" in report
    assert "tokens/s" in progress
    assert shard.stat().st_mtime_ns == written
    run(*command, tmp_path / "local")
    assert content(root / "out") == content(tmp_path / "local")


def test_a_recipe_at_boot_and_a_failure_keeps_its_type(places):
    root, inputs = places
    (inputs / "bad.jsonl").write_text("not JSON\n")
    with Service("builder", root, "--allow", inputs, "--recipe", inputs / "recipe.json") as service:
        with connect(service.address) as channel:
            assert watch(BuilderServiceStub(channel), "recipe")[-1].status == "complete"
        command = (
            "build",
            "bad.jsonl",
            "--tokenizer",
            "bytes",
            "--out",
            "bad",
            "--builder",
            service.address,
        )
        assert "bad.jsonl, line 1" in run(*command, cwd=inputs, ok=False).stderr


def test_it_reads_and_writes_only_where_it_is_allowed(places, tmp_path):
    root, inputs = places
    secret = write_jsonl(tmp_path / "in-private" / "secret.jsonl", ["secret"])
    for link, target in {
        "link.jsonl": secret,
        "folder/link.jsonl": secret,
        "nested/link": secret.parent,
        "words/tokenizer.json": secret,
    }.items():
        (inputs / link).parent.mkdir(exist_ok=True)
        (inputs / link).symlink_to(target)
    root.mkdir()
    (root / "elsewhere").symlink_to(secret.parent)

    def reading(*paths):
        return RECIPE | {"sources": {"default": {"inputs": list(map(str, paths))}}}

    attempts = [
        *map(
            reading, [secret, "../in-private/*", "link.jsonl", "folder", "nested", "*/link/*.jsonl"]
        ),
        *map(
            reading,
            [tmp_path / "absent.jsonl", "hf://datasets/org-other/x", "hf://datasets/org/x/../../y"],
        ),
        *(RECIPE | {"tokenizer": name} for name in (str(secret), "words", "someone/model")),
    ]
    arguments = "builder", root, "--allow", inputs, "--allow", "hf://datasets/org"
    with Service(*arguments) as service, connect(service.address) as channel:
        stub = BuilderServiceStub(channel)

        def outcome(dataset, recipe=RECIPE, **fields):
            try:
                start(stub, dataset, recipe, **fields)
            except grpc.RpcError as error:
                return dict(error.trailing_metadata())["tokenreel-error"]
            return watch(stub, dataset)[-1].error_type

        assert [outcome("out", recipe) for recipe in attempts] == ["AccessError"] * len(attempts)
        assert outcome("out", reading("secret.jsonl"), base=str(secret.parent)) == "AccessError"
        assert outcome("elsewhere", force=True) == "AccessError"
        assert [outcome(name) for name in ("../out", "/", ".builds", "")] == ["UsageError"] * 4
    assert sorted(path.name for path in root.iterdir()) == [".builds", "elsewhere"]
    assert list(secret.parent.iterdir()) == [secret]


def test_a_boot_recipe_that_was_edited_in_mid_build_replaces_the_old_one(places):
    root, inputs = places
    with slow_service(root, inputs) as service, connect(service.address) as channel:
        start(BuilderServiceStub(channel), "recipe", RECIPE | {"tokens": "15K"})
        wait_until(lambda: tokens_in(root / "recipe"))
    arguments = "builder", root, "--allow", inputs, "--recipe", inputs / "recipe.json"
    with Service(*arguments) as service, connect(service.address) as channel:
        assert watch(BuilderServiceStub(channel), "recipe")[-1].status == "complete"
    assert texts_of(root / "recipe") == TEXTS
