"""Fields, `select`, views, ids and `search`."""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

import tokenreel
from benchmarks.measure import TOKENREEL, Bench, compare
from tokenreel.curate.search.search import Search, Workers
from tokenreel.store.field_files import write_fields
from tokenreel.store.fields import Field
from tokenreel.store.manifest import End, Manifest, Shard, Source
from tokenreel.store.records import read_head
from tokenreel.store.shard import ShardWriter
from tokenreel.store.writer import Writer, unit_stem

_SHARD_DOCUMENTS = 100_000
# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def bench_fields(bench: Bench) -> None:
    inputs = bench.scratch / "with-fields.jsonl"
    with inputs.open("w") as file:
        lines = (line for path in bench.corpus for line in path.open())
        for number, line in enumerate(lines):
            more = {"score": number % 50 / 10, "meta": {"language": "en", "url": f"a.org/{number}"}}
            print(json.dumps(json.loads(line) | more, ensure_ascii=False), file=file)

    def build(*flags: str) -> float:
        out = bench.scratch / "fields"
        shutil.rmtree(out, ignore_errors=True)
        seconds, _ = _run("build", inputs, "--tokenizer", bench.tokenizer, "--out", out, *flags)
        return inputs.stat().st_size / 1e6 / seconds

    contenders = {"none": build, "three": partial(build, "--fields=score,meta.language,meta.url")}
    compare("Building with fields", "MB/s", contenders, bench.rounds)


def bench_select(bench: Bench) -> None:
    """The larger dataset lists the smaller one's shards ten times."""
    small = bench.scratch / "20M"
    writer = Writer(small, -1)
    shards = writer.place(
        writer.staging, "default", (_shard(writer.staging, n) for n in range(200))
    )
    counts = {Field("score", "score").key("float"): 200 * _SHARD_DOCUMENTS}
    _claim(writer, bench, Source({"train": shards}, counts=counts))
    large = shutil.copytree(small, bench.scratch / "200M", copy_function=os.link)
    _claim(Writer(large, 0), bench, Source({"train": shards * 10}, counts=counts))
    print(f"\n{'Whole commands':44}{'seconds':>8}{'peak MB':>9}")
    shape = "--seq-len=16", "--global-batch-size=16"
    for title, command in {
        "select half of 20M documents": ("select", small, "--where=score > 0.5"),
        "select half of 200M": ("select", large, "--where=score > 0.5"),
        "select half of 20M, shuffled": ("select", small, "--where=score > 0.5", "--shuffle"),
        "query 20M by a field": ("query", small, "SELECT avg(score) FROM documents"),
        "locate an id in 20M, the first time": ("locate", small, *shape, "--id=page-7-7"),
        "locate an id in 20M, again": ("locate", small, *shape, "--id=page-8-8"),
        "locate by number, for comparison": ("locate", small, *shape, "--document=default:7"),
    }.items():
        out = bench.scratch / "selected"
        seconds, peak = _run(*command, *(["--out", out] if command[0] == "select" else []))
        print(f"{title:44}{seconds:8.1f}{peak:9.0f}", flush=True)
        shutil.rmtree(out, ignore_errors=True)


def bench_views(bench: Bench) -> None:
    for times in (1, 150):  # above 2M documents, a view's ends and picks are not kept in memory
        parent = _repeated(bench, times)
        view = parent.with_name(f"half-{times}")
        kept = tokenreel.select(parent, fraction=0.5, out=view).kept["default"]["train"]
        for rows, seq_len in ((32, 2048), (1, 8192)):
            compare(
                f"Reading {rows} x {seq_len} from a view of {kept.documents:,} documents",
                "M tokens/s",
                {
                    name: partial(_read, path, rows, seq_len)
                    for name, path in (("parent", parent), ("view", view))
                },
                bench.rounds,
            )


def bench_search(bench: Bench) -> None:
    dataset = _repeated(bench, 8)
    tokens = tokenreel.open_dataset(dataset).info.tokens
    rng = random.Random(0)
    words = bench.corpus[-1].read_text()[:2_000_000].split()

    def rate(*texts: str) -> float:
        search = Search(str(dataset), texts)
        started = time.perf_counter()
        list(search.find(math.inf, Workers(None, 1), lambda tokens: None))
        return tokens / 1e6 / (time.perf_counter() - started)

    contenders = {
        "a sentence": partial(rate, "nobody wrote this strange sentence in the manual"),
        "three common words": partial(rate, "zebra the zebra"),
        "two words, so none inside": partial(rate, "strange zebra"),
        "10,000 sentences": partial(
            rate, *(" ".join(rng.choices(words, k=12)) for _ in range(10_000))
        ),
    }
    compare("Searching, on one core", "M tokens/s", contenders, min(bench.rounds, 3))


def _run(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in MB."""
    command = [sys.executable, "-c", _LAUNCHER, *TOKENREEL, *map(str, arguments)]
    seconds, kibibytes = map(float, subprocess.check_output(command).split())
    return seconds, kibibytes * 1024 / 1e6


def _read(dataset: Path, rows: int, seq_len: int) -> float:
    steps = 40_000_000 // (rows * seq_len)
    shape = {"seq_len": seq_len, "global_batch_size": rows, "epoch_end": "carry"}
    with tokenreel.Loader(dataset, **shape, max_steps=steps + 1, device="numpy") as loader:
        batches = loader.forever()
        next(batches)
        started = time.perf_counter()
        count = sum(1 for _ in batches)
        return count * rows * seq_len / 1e6 / (time.perf_counter() - started)


def _shard(folder: Path, number: int) -> Shard:
    stem = unit_stem("train", number)
    writer = ShardWriter(folder, stem, "uint16")
    each = range(_SHARD_DOCUMENTS)
    tokens = np.full(2 * len(each), 50256)
    ids = [f"page-{number}-{i}" for i in each]
    writer.add(tokens, [2] * len(each), ["a.jsonl"] * len(each), list(each), ids)
    shard = writer.finish()
    scores = pa.array(np.random.default_rng(number).random(len(each)))
    return replace(
        shard, files=shard.files | {"fields": write_fields(folder, stem, {"score": scores})}
    )


def _repeated(bench: Bench, times: int) -> Path:
    """The corpus, with its shards listed so many times."""
    folder = shutil.copytree(bench.dataset, bench.scratch / f"times-{times}", copy_function=os.link)
    head = read_head(folder)
    shards = head.manifest.sources["default"].splits["train"]
    _claim(Writer(folder, head.number), bench, Source({"train": shards * times}))
    return folder


def _claim(writer: Writer, bench: Bench, source: Source) -> None:
    like: Manifest = read_head(bench.dataset).manifest
    manifest = replace(like, sources={"default": source}).after([End("default")])
    writer.claim(manifest, tokenreel.open_dataset(bench.dataset).tokenizer_json().encode())
    writer.close()
