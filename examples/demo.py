"""Builds a dataset, serves it, trains, kills the trainer, resumes it, and compares the losses."""

import argparse
import glob
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

STEPS, CHECKPOINT_EVERY, KILL_AFTER = 120, 25, 60


def start(*arguments: object, **options: object) -> subprocess.Popen[str]:
    words = list(map(str, arguments))
    print(f"$ tokenreel {shlex.join(words)}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "tokenreel", *words], text=True, **options)


def stage(title: str) -> None:
    print(f"\n== {title} ==", flush=True)


def finish(process: subprocess.Popen[str]) -> None:
    if process.wait():
        sys.exit(process.returncode)


def losses(run: Path) -> list[float]:
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["loss"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", default=glob.escape(sysconfig.get_path("stdlib")) + "/*.py")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--folder", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    runs = arguments.folder / "demo-runs"
    shutil.rmtree(runs, ignore_errors=True)
    runs.mkdir(parents=True)
    log = runs / "server.log"

    stage("1 of 5: build a dataset")
    options = "--tokenizer", arguments.tokenizer, "--validation", 0.05, "--force"
    finish(start("build", arguments.input, *options, "--out", arguments.folder / "demo"))
    stage("2 of 5: serve it")
    with log.open("w") as file:
        serve = "serve", arguments.folder, "--listen", "127.0.0.1:0"
        server = start(*serve, stdout=subprocess.PIPE, stderr=file)
    try:
        if not (banner := server.stdout.readline().strip()):
            sys.exit(log.read_text())
        print(f"{banner}, with its log in {log}")
        train = [
            *("train", "demo", "--server", banner.rpartition(" ")[2], "--device", "cpu"),
            *("--seq-len", 128, "--global-batch-size", 8, "--dim", 64, "--max-steps", STEPS),
            *("--checkpoint-every", CHECKPOINT_EVERY, "--log-every", 40, "--validation-rows", 32),
        ]
        stage("3 of 5: train a small model")
        finish(start(*train, "--out", runs / "whole"))

        stage("4 of 5: train it again, and kill the trainer halfway")
        doomed = start(*train, "--out", runs / "killed")
        while len(losses(runs / "killed")) < KILL_AFTER and doomed.poll() is None:
            time.sleep(0.005)
        doomed.kill()
        doomed.wait()
        reached = len(losses(runs / "killed"))
        print(f"killed with SIGKILL after {reached} steps")

        stage("5 of 5: resume, with the same command")
        finish(start(*train, "--out", runs / "killed"))
    finally:
        server.terminate()
        server.wait()

    whole, resumed = losses(runs / "whole"), losses(runs / "killed")
    stage("Result")
    print(f"{'step':>4}  {'uninterrupted':>20}  {'killed and resumed':>20}")
    for step in range(19, len(resumed), 20):
        print(f"{step:4}  {whole[step]!r:>20}  {resumed[step]!r:>20}")
    if reached >= STEPS:
        sys.exit("The trainer finished before it could be killed, so this run shows nothing.")
    if whole != resumed or len(whole) != STEPS:
        sys.exit("The losses differ.")
    print(f"\nAll {STEPS} losses are identical, bit for bit.")


if __name__ == "__main__":
    main()
