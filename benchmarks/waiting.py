"""What people wait for: the trainer for its data, and they themselves for a command."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.measure import QUIET, TOKENREEL, Bench, compare, serving

_STEPS = 30


def bench_training(bench: Bench) -> None:
    with serving(bench.dataset.parent) as server:
        flags = (
            "--server",
            server.address,
            "--max-steps",
            str(_STEPS),
            "--out",
            bench.scratch / "run",
        )
        subprocess.run([*TOKENREEL, "train", bench.dataset.name, *flags], check=True, **QUIET)
    lines = (bench.scratch / "run/metrics.jsonl").read_text().splitlines()
    first, *waits = (json.loads(line)["data_wait"] for line in lines)
    print(
        f"\nThe reference trainer's wait for data, over {_STEPS} steps: {first:.2%} of the first, "
        f"then a median of {statistics.median(waits):.2%} and at most {max(waits):.2%}"
    )


def bench_commands(bench: Bench) -> None:
    def milliseconds(*command: object) -> float:
        started = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, **QUIET)
        return (time.perf_counter() - started) * 1000

    run = bench.dataset, "--seq-len=2048", "--global-batch-size=256"
    commands = {
        "python alone": (sys.executable, "-c", ""),
        "--help": (*TOKENREEL, "--help"),
        "explain --step 0": (*TOKENREEL, "explain", *run, "--step=0"),
        "explain --step 1000000000": (*TOKENREEL, "explain", *run, "--step=1000000000"),
        "locate --input FILE --line 1": (
            *TOKENREEL,
            "locate",
            *run,
            "--line=1",
            "--input",
            bench.corpus[0],
        ),
    }
    contenders = {name: partial(milliseconds, *command) for name, command in commands.items()}
    compare("Whole commands, for steps of 256 x 2048", "ms", contenders, bench.rounds)
