"""Installs as users do, outside the checkout. `make test-install` runs these."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import PROJECT, Process, make_texts, write_jsonl

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

[TORCH] = re.findall(r"^torch==.*", (PROJECT / "requirements-dev.txt").read_text(), re.MULTILINE)
BUILD = ["build", "a.jsonl", "--tokenizer", "bytes", "--out", "root/data"]


class Environment:
    def __init__(self, folder, *requirements):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        write_jsonl(folder / "a.jsonl", make_texts(300))
        self.run("pip", "install", "--no-compile", *requirements)

    def run(self, program, *arguments, ok=True):
        command = [self.bin / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert (result.returncode == 0) == ok, result.stdout + result.stderr
        return result.stdout + result.stderr

    def serve(self):
        command = self.bin / "tokenreel", "serve", "root", "--listen", "127.0.0.1:0"
        server = Process(*command, cwd=self.folder, env=self.variables, stdout=subprocess.PIPE)
        server.address = server.stdout.readline().split()[-1]
        return server

    def build_serve_and_train(self):
        self.run("tokenreel", *BUILD)
        with self.serve() as server:
            train = "train", "data", "--server", server.address, "--max-steps", "2", "--out", "run"
            assert "finished after 2 steps" in self.run("tokenreel", *train)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, PROJECT], check=True
    )
    return next(folder.glob("*.whl"))


def test_the_latest_commit_by_git_url(tmp_path):
    if not (PROJECT / ".git").exists():
        pytest.skip("needs a git checkout")
    url = f"git+file://localhost{PROJECT}"  # older versions of pip insist on a host
    Environment(tmp_path, TORCH, f"tokenreel[all] @ {url}").build_serve_and_train()


def test_a_wheel_alone_and_then_with_extras(tmp_path, wheel):
    base = Environment(tmp_path, wheel)
    needing = {
        "build": BUILD,
        "train": ["train", "data", "--out=run"],
        "query": ["query", "d", "q"],
    }
    for extra, command in needing.items():
        [line] = base.run("tokenreel", *command, ok=False).splitlines()
        assert f'pip install ".[{extra}]"' in line

    subprocess.run([sys.executable, "-m", "tokenreel", *BUILD], cwd=tmp_path, check=True)
    script = """import sys, tokenreel
loader = tokenreel.Loader("data", server=sys.argv[1], seq_len=8, global_batch_size=2)
print(type(next(iter(loader))["labels"]))"""
    with base.serve() as server:
        assert "numpy.ndarray" in base.run("python", "-c", script, server.address)

    base.run("pip", "install", "--no-compile", TORCH, f"{wheel}[build,train]")
    base.run("tokenreel", *BUILD, "--force")
    base.build_serve_and_train()


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest numpy has no wheel")
def test_the_oldest_declared_libraries(tmp_path, wheel):
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["build"]
    oldest = [requirement.replace(">=", "==") for requirement in declared]
    old = Environment(tmp_path, *oldest, "pytest", "pytest-timeout", "hypothesis", wheel)
    suites = "builder/test_tokenizers.py", "dataserver/test_service.py", "stream/test_properties.py"
    chosen = [str(PROJECT / "tests" / suite) for suite in suites]
    old.run("pytest", "-p", "no:cacheprovider", *chosen, "-k", "not test_properties or remote")
