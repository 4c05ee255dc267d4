"""Small corpora, and real processes to run tokenreel in."""

import contextlib
import functools
import hashlib
import http.client
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import tokenreel
from tokenreel.store.records import read_head

PROJECT = Path(__file__).parents[1]
TOKENREEL = [sys.executable, "-m", "tokenreel"]
EOS = 256
# With these, nothing looks for real credentials, or leaves loopback.
TEST_ACCOUNT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
}
_WORDS = ["a", "of", "the", "reel", "token", "shard", "cursor", "naïve", "語", "\n"]


def make_texts(count, name="doc", words=(1, 2, 3, 5, 8, 25)):
    """Distinct texts of widely varying length."""
    rng = random.Random(name)
    return [
        " ".join([f"{name[0]}{i}", *rng.choices(_WORDS, k=rng.choice(words))]) + "."
        for i in range(count)
    ]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jsonl(texts))
    return path


def build(inputs, out, **options):
    return tokenreel.build(inputs, out=out, **{"tokenizer": "bytes", "workers": 1} | options)


def texts_of(dataset, source="default", split="train"):
    """The documents of a dataset built with the `bytes` tokenizer."""
    documents = [d.tolist() for d in tokenreel.open_dataset(dataset).documents(source, split)]
    assert all(document[-1] == EOS for document in documents)
    return [bytes(document[:-1]).decode() for document in documents]


@functools.cache
def shards_of(path):
    """Each source's documents, by shard, read from the files as docs/format.md says."""
    return {
        name: [
            [
                document.tolist()
                for document in np.split(
                    np.fromfile(path / shard.files["tokens"].path, "<u2"),
                    np.fromfile(path / shard.files["ends"].path, "<i8")[:-1],
                )
            ]
            for shard in source.splits["train"]
        ]
        for name, source in read_head(path).manifest.sources.items()
    }


def unchecked_record(dataset):
    """A finished dataset's one record, with its check removed so that it can be edited."""
    [record] = dataset.glob("manifest/*.json")
    record.with_suffix(".xxh3").unlink(missing_ok=True)
    return record


@contextlib.contextmanager
def editing_manifest(dataset):
    record = unchecked_record(dataset)
    manifest = json.loads(record.read_text())
    yield manifest
    record.write_text(json.dumps(manifest))


def drop_checksums(dataset):
    """Leave a dataset as release 0.1 would have built it."""
    with editing_manifest(dataset) as manifest:
        for source in manifest["sources"].values():
            for shard in itertools.chain(*source["splits"].values()):
                (dataset / shard["files"].pop("checksums")["path"]).unlink()
    return dataset


def content(dataset):
    """Every file's hash. Records are numbered by how often a build began, so names are left out."""
    return sorted(
        (
            "manifest" if path.parent.name == "manifest" else str(path.relative_to(dataset)),
            hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in dataset.rglob("*")
        if path.is_file()
    )


def plainly(batches):
    """Batches as lists and numbers, for comparing."""
    return [
        {key: value if isinstance(value, int) else value.tolist() for key, value in batch.items()}
        | {"step": batch.step, "cursor": batch.cursor, "rows": rows_of([batch])}
        for batch in batches
    ]


def rows_of(batches):
    pairs = (zip(b.sources, b.row_ids.tolist(), strict=True) for b in batches)
    return [(source, row_id) for rows in pairs for source, row_id in rows if row_id >= 0]


def run(*arguments, ok=True, **options):
    """Run the command. Whether it works or not, it must never show a traceback."""
    command = [*TOKENREEL, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == ok, result.stderr
    return result


def shell(script, folder, **variables):
    """Run commands from the docs, with this environment's programs."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path} | variables
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=variables, text=True)


def torchrun(ranks, *arguments, **options):
    launch = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks
    return Process(*command, *launch, *arguments, **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def tokens_in(dataset):
    """The committed tokens, or 0 if there is no dataset yet."""
    try:
        sources = tokenreel.open_dataset(dataset).info.sources
    except tokenreel.NotFoundError:
        return 0
    return sum(size.tokens for splits in sources.values() for size in splits.values())


class Process(subprocess.Popen):
    """Killed on leaving its `with` block."""

    def __init__(self, *command, **options):
        super().__init__(list(map(str, command)), text=True, **options)

    def __exit__(self, *_):
        self.kill()
        super().__exit__(None, None, None)


class Service(Process):
    def __init__(self, *arguments, listen="127.0.0.1:0", inside=(), **options):
        super().__init__(
            *inside, *TOKENREEL, *arguments, "--listen", listen, stdout=subprocess.PIPE, **options
        )
        line = self.stdout.readline()
        assert line.startswith("listening on "), line
        self.address = line.split()[-1]

    @functools.cached_property
    def http(self):
        """The address that `--http` was given."""
        return self.stdout.readline().split()[-1]


def faulty(out, action, at, *arguments, **options):
    """Run the command with a fault at one of its changes to `out`. See faults.py."""
    script = Path(__file__).with_name("faults.py")
    return Process(sys.executable, "-P", script, out, action, at, *arguments, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def children(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], text=True, capture_output=True)
    return list(map(int, found.stdout.split()))


def metric(address, name):
    """The sum of a server's samples with this name. `address` is that of its HTTP port."""
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def marks(batches, count):
    """A short stand-in for each of the next batches."""
    some = itertools.islice(batches, count)
    return [
        (batch.step, zlib.crc32(batch["input_ids"]), zlib.crc32(batch.row_ids)) for batch in some
    ]


SMALL = {"seq_len": 16, "global_batch_size": 64, "epoch_end": "carry", "device": "numpy"}
# Steps of 1 MiB, so that what is read ahead runs out after a few dozen.
BIG = {"seq_len": 128, "global_batch_size": 4096, "epoch_end": "carry", "device": "numpy"}
