import argparse
import sys
import tempfile
from pathlib import Path

import huggingface_hub

from benchmarks.building import bench_building
from benchmarks.corpus import make_corpus
from benchmarks.reading import bench_reading

_OWN_CORPUS = Path("data/benchmark-corpus")

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("corpus", nargs="?", type=Path, help="a folder of JSON Lines with a text key")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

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
    bench_building(corpus, tokenizer, dataset, arguments.rounds)
    bench_reading(dataset, arguments.rounds)
