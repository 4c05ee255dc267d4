"""What `max_seq_len` costs a model: consecutive steps then continue the same documents."""

import json
import statistics
import subprocess

import tokenreel
from benchmarks.measure import QUIET, TOKENREEL, Bench

_SEQ_LEN = 128
_SEEDS = range(4)
_RUN = "--max-steps=1200", "--global-batch-size=16", "--dim=64", "--validation-rows=2048"


def bench_lengths(bench: Bench) -> None:
    dataset = bench.scratch / "bytes"
    tokenreel.build(bench.corpus, tokenizer="bytes", validation=0.02, out=dataset, progress=False)

    def loss(pieces: int, seed: int) -> float:
        out = bench.scratch / f"run-{pieces}-{seed}"
        lengths = f"--seq-len={_SEQ_LEN}", f"--max-seq-len={pieces * _SEQ_LEN}"
        flags = *_RUN, *lengths, f"--seed={seed}", "--validate-every=10000", "--out", out
        subprocess.run([*TOKENREEL, "train", dataset, *flags], check=True, **QUIET)
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]

    print(f"\nThe reference trainer's validation loss, at {len(_SEEDS)} seeds")
    for pieces in (1, 8):
        losses = [loss(pieces, seed) for seed in _SEEDS]
        each = ", ".join(f"{one:.3f}" for one in losses)
        print(f"k = {pieces}: mean {statistics.mean(losses):.3f} ({each})", flush=True)
