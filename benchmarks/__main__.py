import argparse
import logging
import sys
import tempfile
from pathlib import Path

import huggingface_hub

import tokenreel
from benchmarks.building import bench_building
from benchmarks.cold import bench_cold, bench_failover
from benchmarks.corpus import make_corpus
from benchmarks.inputs import bench_inputs
from benchmarks.padding import bench_padding
from benchmarks.reading import bench_reading

_OWN_CORPUS = Path("data/benchmark-corpus")
_SECTIONS = ["building", "reading", "padding", "failover"]
_SECTIONS += ["inputs", "cold"] if sys.platform == "linux" else []

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("corpus", nargs="?", type=Path, help="a folder of JSON Lines with a text key")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=_SECTIONS)
arguments = parser.parse_args()
logging.getLogger("tokenreel").setLevel(logging.ERROR)
rounds = arguments.rounds

corpus = arguments.corpus or _OWN_CORPUS
if not arguments.corpus and not corpus.exists():
    make_corpus(corpus)
if not any(corpus.glob("*.jsonl")):
    sys.exit(f"{corpus} holds no .jsonl file.")
for name in ("tokenizer.json", "config.json"):
    tokenizer = Path(huggingface_hub.hf_hub_download("openai-community/gpt2", name)).parent

_OWN_CORPUS.parent.mkdir(exist_ok=True)  # on the project's disk, since /tmp may be in memory
with tempfile.TemporaryDirectory(dir=_OWN_CORPUS.parent) as scratch:
    dataset = Path(scratch, "corpus")
    sections = {
        "reading": lambda: bench_reading(dataset, rounds),
        "padding": lambda: bench_padding(dataset),
        "failover": lambda: bench_failover(dataset),
        "inputs": lambda: bench_inputs(corpus, tokenizer, Path(scratch)),
        "cold": lambda: bench_cold(corpus, Path(scratch), min(rounds, 3)),
    }
    if "building" in arguments.only:
        bench_building(corpus, tokenizer, dataset, rounds)
    else:
        tokenreel.build(corpus / "*.jsonl", tokenizer=tokenizer, out=dataset, progress=False)
    for name, section in sections.items():
        if name in arguments.only:
            section()
