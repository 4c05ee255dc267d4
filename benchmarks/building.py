"""Building, against the encode-only limit: the tokenizer alone, on every core, text in memory."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tokenizers

from benchmarks.measure import compare


def bench_building(corpus: Path, tokenizer: Path, out: Path, rounds: int) -> None:
    """Leaves the dataset in `out`."""
    files = sorted(corpus.glob("*.jsonl"))
    texts = [json.loads(line)["text"] for file in files for line in file.open("rb") if line.strip()]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6

    def encode_only() -> float:
        compiled = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json")).compile()
        started = time.perf_counter()
        for first in range(0, len(texts), 2048):
            compiled.encode_batch(texts[first : first + 2048], add_special_tokens=False)
        return megabytes / (time.perf_counter() - started)

    def build() -> float:
        shutil.rmtree(out, ignore_errors=True)
        command = ["-m", "tokenreel", "build", *files, "--tokenizer", tokenizer, "--out", out]
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return megabytes / (time.perf_counter() - started)

    title = f"Building {megabytes:.0f} MB of text, with start-up, hashing and fsync"
    compare(title, "MB/s", {"encode-only limit": encode_only, "tokenreel build": build}, rounds)
