"""Building conversations, against `datasets.map` over `apply_chat_template` on the same cores."""

import itertools
import json
import random
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tokenreel
from benchmarks.building import texts_in
from benchmarks.environments import python_of
from benchmarks.measure import QUIET, TOKENREEL, Bench, compare

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MESSAGES = 150_000
_CHARACTERS = 600  # in the mean message
_ROUNDS = 3


def bench_chat(bench: Bench) -> None:
    import huggingface_hub

    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        tokenizer = Path(huggingface_hub.hf_hub_download(_MODEL, name)).parent
    text = " ".join(texts_in(bench.corpus[:1]))
    files = {turns: _write_chats(bench.scratch, text, turns) for turns in (6, 2, 20, 200)}
    ours, theirs = bench.scratch / "chat", bench.scratch / "mapped"

    def build(turns: int, *python: Path | str) -> Callable[[], float]:
        flags = "--chat", "messages", "--tokenizer", tokenizer, "--out", ours
        return _timed([*(python or TOKENREEL), "build", files[turns], *flags], ours)

    if bench.peers:
        script = Path(__file__).with_name("builders.py")
        contenders = {
            "datasets.map": _timed(
                [python_of("transformers"), script, "chat_map", tokenizer, theirs, files[6]], theirs
            ),
            "tokenreel, tokenizers 0.23": build(6, python_of("old-tokenizers"), "-m", "tokenreel"),
            "tokenreel, tokenizers 1.0": build(6),
        }
        compare(
            "Conversations of 6 messages", "K messages/s", contenders, min(bench.rounds, _ROUNDS)
        )
        first = itertools.islice(tokenreel.open_dataset(ours).documents(), 5000)
        assert np.array_equal(np.concatenate(list(first)), np.load(theirs / "first.npy"))
    by_length = {f"{turns} messages": build(turns) for turns in (2, 20, 200)}
    compare("Conversations by length", "K messages/s", by_length, min(bench.rounds, _ROUNDS))


def _write_chats(folder: Path, text: str, turns: int) -> Path:
    rng = random.Random(0)

    def message(number: int) -> dict[str, str]:
        start = rng.randrange(len(text))
        content = text[start : start + rng.randrange(20, 2 * _CHARACTERS)].strip() or "Yes."
        return {"role": ("user", "assistant")[number % 2], "content": content}

    path = folder / f"chats-{turns}.jsonl"
    with path.open("w") as file:
        for _ in range(_MESSAGES // turns):
            print(json.dumps({"messages": list(map(message, range(turns)))}), file=file)
    return path


def _timed(command: list[Path | str], out: Path) -> Callable[[], float]:
    def run() -> float:
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        subprocess.run(command, check=True, **QUIET)
        return _MESSAGES / 1e3 / (time.perf_counter() - started)

    return run
