import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

import tokenreel
from benchmarks import (
    bucket,
    building,
    chat,
    cold,
    curating,
    driver,
    faults,
    formats,
    latency,
    lengths,
    padding,
    ranks,
    reading,
    server,
    shards,
    starts,
    waiting,
)
from benchmarks.chart import write_chart
from benchmarks.corpus import make_corpus
from benchmarks.environments import switch_off_telemetry
from benchmarks.measure import Bench
from tests.compat.installed import RELEASE_0_1

_OWN_CORPUS = Path("data/benchmark-corpus")
_SECTIONS = {
    "building": building.bench_building,
    "formats": formats.bench_formats,
    "driver": driver.bench_driver,
    "chat": chat.bench_chat,
    "row": reading.bench_row,
    "reading": reading.bench_reading,
    "options": reading.bench_options,
    "commits": reading.bench_commits,
    "starts": starts.bench_starts,
    "padding": padding.bench_padding,
    "lengths": lengths.bench_lengths,
    "training": waiting.bench_training,
    "commands": waiting.bench_commands,
    "failover": faults.bench_failover,
    "bucket": bucket.bench_bucket,
    "fields": curating.bench_fields,
    "select": curating.bench_select,
    "views": curating.bench_views,
    "search": curating.bench_search,
}
if sys.platform == "linux":
    _SECTIONS |= {
        "crowd": server.bench_crowd,
        "shards": shards.bench_shards,
        "latency": latency.bench_latency,
        "holding": ranks.bench_holding,
        "ranks": ranks.bench_ranks,
        "cold": cold.bench_cold,
        "sizes": formats.bench_sizes,
    }

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("corpus", nargs="?", type=Path, help="a folder of JSON Lines with a text key")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
parser.add_argument("--no-peers", action="store_true", help="they take 4 GB to install")
parser.add_argument(
    "--against", default=RELEASE_0_1, metavar="COMMIT", help="for the section `commits`"
)
parser.add_argument("--chart", type=Path, help="an SVG file to draw the main tables in")
arguments = parser.parse_args()
logging.getLogger("tokenreel").setLevel(logging.ERROR)
switch_off_telemetry()

corpus = arguments.corpus or _OWN_CORPUS
if not arguments.corpus and not corpus.exists():
    make_corpus(corpus)
if not (files := sorted(corpus.resolve().glob("*.jsonl"))):
    sys.exit(f"{corpus} holds no .jsonl file.")

import huggingface_hub  # noqa: E402 (it reads its variables on import)

for name in ("tokenizer.json", "config.json"):
    tokenizer = Path(huggingface_hub.hf_hub_download("openai-community/gpt2", name)).parent

_OWN_CORPUS.parent.mkdir(exist_ok=True)  # on the project's disk, since /tmp may be in memory
with tempfile.TemporaryDirectory(dir=_OWN_CORPUS.parent.absolute()) as scratch:
    os.environ["TOKENREEL_CACHE"] = str(Path(scratch, "cache"))
    dataset = Path(scratch, "root", "corpus")
    tokenreel.build(files, tokenizer=tokenizer, out=dataset, progress=False)
    peers = not arguments.no_peers
    bench = Bench(
        files, tokenizer, Path(scratch), dataset, arguments.rounds, peers, arguments.against
    )
    for name in arguments.only:
        _SECTIONS[name](bench)
if arguments.chart:
    write_chart(arguments.chart)
