"""What `max_seq_len` costs a model: consecutive steps then continue the same documents."""

import itertools
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

import tokenreel
from benchmarks.measure import QUIET, TOKENREEL, Bench
from tokenreel.pool import usable_cores

_SEQ_LEN = 128
_SEEDS = range(4)
_RUN = "--max-steps=1200", "--global-batch-size=16", "--dim=64", "--validation-rows=2048"


def bench_lengths(bench: Bench) -> None:
    dataset = bench.scratch / "bytes"
    tokenreel.build(bench.corpus, tokenizer="bytes", validation=0.02, out=dataset, progress=False)

    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}

    def loss(pieces: int, seed: int) -> float:
        out = bench.scratch / f"run-{pieces}-{seed}"
        lengths = f"--seq-len={_SEQ_LEN}", f"--max-seq-len={pieces * _SEQ_LEN}"
        flags = *_RUN, *lengths, f"--seed={seed}", "--validate-every=10000", "--out", out
        subprocess.run([*TOKENREEL, "train", dataset, *flags], check=True, env=one_thread, **QUIET)
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]

    print(f"\nThe reference trainer's validation loss, at {len(_SEEDS)} seeds")
    for pieces in (1, 8):
        with ThreadPoolExecutor(usable_cores()) as runs:
            losses = list(runs.map(loss, itertools.repeat(pieces), _SEEDS))
        each = ", ".join(f"{one:.3f}" for one in losses)
        print(f"k = {pieces}: mean {statistics.mean(losses):.3f} ({each})", flush=True)
