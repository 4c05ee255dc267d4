"""`docker compose up`, on whichever engine `docker` talks to. `make test-compose` runs these."""

import json
import os
import re
import subprocess
import time

import pytest

from tests.dataserver.test_web import get
from tests.support import PROJECT, make_texts, metric, wait_until, write_jsonl

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]

FLAGS = "--dim 8 --layers 1 --heads 2 --seq-len 32 --global-batch-size 1280 --block-rows 1024"
FLAGS += " --learning-rate 0.02 --checkpoint-every 20 --log-every 20 --max-steps"
# No ports are fixed, so that a running stack is left alone.
BASE = {f"TOKENREEL_{name}": "0" for name in ("PORT_0", "PORT_1", "BUILDER_PORT", "PAGE_PORT")}


def docker(*words, ok=True, **options):
    result = subprocess.run(
        ["docker", *words], cwd=PROJECT, capture_output=True, text=True, **options
    )
    assert not ok or result.returncode == 0, result.stdout + result.stderr
    return result


class Stack:
    def __init__(self):
        self.variables = {
            k: v for k, v in os.environ.items() if not k.startswith("TOKENREEL_")
        } | BASE

    def __call__(self, *words, ok=True):
        return docker(
            "compose", "--project-name", "tokenreel-test", *words, ok=ok, env=self.variables
        )

    def inspect(self, service):
        return json.loads(
            docker("inspect", self("ps", "--all", "--quiet", service).stdout.strip()).stdout
        )[0]

    def log(self, service="trainer"):
        return self("logs", "--no-log-prefix", service).stdout

    def wait_for(self, text):
        def found():
            running, log = self.inspect("trainer")["State"]["Running"], self.log()
            assert running or text in log, log
            return text in log or time.sleep(0.5)

        wait_until(found, 600)

    def losses(self, run):
        lines = self(
            "run",
            "--rm",
            "--no-deps",
            "-T",
            "--entrypoint",
            "cat",
            "trainer",
            f"/runs/{run}/metrics.jsonl",
        )
        return [json.loads(line)["loss"] for line in lines.stdout.splitlines()]


@pytest.fixture(scope="module", autouse=True)
def _images():
    Stack()("build")


@pytest.fixture
def stack():
    stack = Stack()
    yield stack
    stack("down", "--volumes", "--timeout", "2")


def test_it_trains_through_a_killed_server_and_a_restart(stack):
    stack.variables["TOKENREEL_TRAIN_FLAGS"] = f"{FLAGS} 900"
    stack("up", "--detach")
    # The build takes about as long as the trainer does to start, so hold it once it has begun.
    begun = "exec", "-T", "data-0", "sh", "-c", "ls /data/demo/manifest/*.json"
    wait_until(lambda: stack(*begun, ok=False).returncode == 0)
    stack("pause", "builder")
    try:
        stack.wait_for("following the build")
    finally:
        stack("unpause", "builder")
    stack.wait_for("step 20 ")
    page = stack("port", "data-0", "9090").stdout.strip()
    assert page.startswith("127.0.0.1:")
    assert [get(page, "/", Host=host)[0] for host in (page, "example.test")] == [200, 403]
    wait_until(lambda: metric(page, "tokenreel_run_step"))
    docker("kill", stack.inspect("data-0")["Id"])
    stack.wait_for("no answer from data-0")
    stack.wait_for("step 700 ")  # past all that was read ahead
    stack("restart")
    stack.wait_for("finished after 900 steps")
    assert re.search(r"resumed at step [678]\d0", stack.log())

    wait_until(lambda: not stack.inspect("trainer")["State"]["Running"])
    assert stack.inspect("trainer")["State"]["ExitCode"] == 0
    for service in ("builder", "data-0", "data-1"):
        wait_until(lambda: stack.inspect(service)["State"]["Health"]["Status"] == "healthy")  # noqa: B023
        assert stack("exec", "-T", service, "id", "-u").stdout == "10001\n"
        ports = stack.inspect(service)["HostConfig"]["PortBindings"].values()
        assert {binding["HostIp"] for [binding] in ports} == {"127.0.0.1"}
    assert "Read-only" in stack("exec", "-T", "data-0", "touch", "/data/x", ok=False).stderr
    assert (
        "No module"
        in stack("exec", "-T", "data-0", "python", "-c", "import torch", ok=False).stderr
    )

    again = f"train demo --server data-1:50051 --follow --out /runs/again {FLAGS} 900"
    stack("run", "--rm", "--no-deps", "-T", "trainer", *again.split())
    losses = stack.losses("demo")
    assert losses == stack.losses("again")
    assert losses[-1] < losses[0] - 2


def test_opening_the_servers_needs_a_token_and_a_corpus_can_be_given(stack, tmp_path):
    write_jsonl(tmp_path / "corpus" / "a.jsonl", make_texts(500))
    (tmp_path / "mine.yaml").write_text(
        "{tokenizer: bytes, sources: {mine: {inputs: corpus/a.jsonl}}}"
    )
    stack.variables |= {
        "TOKENREEL_BIND": "0.0.0.0",
        "TOKENREEL_CORPUS": str(tmp_path / "corpus"),
        "TOKENREEL_RECIPE": str(tmp_path / "mine.yaml"),
        "TOKENREEL_TRAIN_FLAGS": f"{FLAGS} 2",
    }
    assert stack("up", "--detach", ok=False).returncode != 0
    assert "Set TOKENREEL_TOKEN" in stack.log("data-0")

    stack.variables["TOKENREEL_TOKEN"] = os.urandom(16).hex()
    stack("up", "--detach")
    stack.wait_for("finished after 2 steps")
    host, port = stack("port", "data-0", "50051").stdout.split()[0].split(":")
    assert (host, stack("port", "builder", "50052").stdout.split(":")[0]) == (
        "0.0.0.0",
        "127.0.0.1",
    )

    # A container outside the stack has a network namespace of its own, as another node would.
    outside = [
        "run",
        "--rm",
        "--add-host",
        "host:host-gateway",
        "--env",
        "TOKENREEL_TOKEN",
        "tokenreel-test-trainer",
    ]
    train = [*outside, *f"train demo --server host:{port} --timeout 20 --out run {FLAGS} 2".split()]
    assert "mine: " in docker(*train, env=stack.variables).stderr
    assert (
        "needs a token"
        in docker(*train, ok=False, env=stack.variables | {"TOKENREEL_TOKEN": ""}).stderr
    )


def test_the_dask_profile_builds_on_its_workers(stack):
    stack.variables |= {
        "COMPOSE_PROFILES": "dask",
        "TOKENREEL_SCHEDULER": "tcp://scheduler:8786",
        "TOKENREEL_TRAIN_FLAGS": f"{FLAGS} 2",
    }
    stack("up", "--detach", "--build")
    stack.wait_for("finished after 2 steps")
    wait_until(lambda: "build complete" in stack.log("builder") or time.sleep(0.5), 300)
    assert "Receive client connection" in stack.log("scheduler")


def test_a_corpus_alone_gets_a_recipe_of_its_own(stack):
    stack.variables["TOKENREEL_CORPUS"] = "./docs"
    assert "deploy/recipe-corpus.yaml" in stack("config").stdout


def test_the_gpu_override_merges(stack):
    merged = stack(
        "-f", "compose.yaml", "-f", "deploy/compose.gpu.yaml", "config", "--format", "json"
    )
    trainer = json.loads(merged.stdout)["services"]["trainer"]
    assert trainer["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (trainer["entrypoint"][0], trainer["command"][0]) == ("torchrun", "train")
