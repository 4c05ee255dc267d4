"""A dataset of any number of real shards that takes little disk: all are hard links to one."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np

import tokenreel
from tests.support import EOS, editing_manifest, write_jsonl
from tokenreel.store.indexes.file import Derivation
from tokenreel.store.shard import ShardWriter
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.values import plain

_MOST_LINKS = 60_000  # ext4 allows 65,000
_DOCUMENTS_AT_ONCE = 10_000


def write_shard(folder, tokens, documents):
    """Random four-byte tokens, in documents whose lengths vary as web pages' do."""
    rng = np.random.default_rng(0)
    shares = rng.lognormal(sigma=1.2, size=documents)
    lengths = 2 + (shares * (tokens - 2 * documents) / shares.sum()).astype(np.int64)
    lengths[-1] += tokens - lengths.sum()
    folder.mkdir(parents=True)
    writer = ShardWriter(folder, "one", "uint32")
    for first in range(0, documents, _DOCUMENTS_AT_ONCE):
        some = lengths[first : first + _DOCUMENTS_AT_ONCE]
        ids = rng.integers(EOS, size=some.sum(), dtype=np.uint32)
        ids[np.cumsum(some) - 1] = EOS
        count = len(some)
        lines = range(first + 1, first + count + 1)
        writer.add(ids, some, ["random"] * count, list(lines), [None] * count)
    return folder, plain(writer.finish())


def linked_dataset(out, shard, sources, shards_each):
    """`shard` is what `write_shard` gave. Sources are named s0, s1 and so on.

    Each link has a sha256 of its own, so that nothing derived is shared. Their first 16 digits,
    which seed the checksums, are the real ones. `tokenreel verify` would refuse them.
    """
    folder, entry = shard
    names = [f"s{number}" for number in range(sources)]
    inputs = {"inputs": write_jsonl(out.parent / "a.jsonl", ["a"])}
    recipe = {"tokenizer": "bytes", "sources": dict.fromkeys(names, inputs)}
    tokenreel.build(recipe=recipe, out=out, workers=1, progress=False)
    link = _Linker()
    for path in out.glob("shards/*/*.ends"):  # a link may get the same name
        path.unlink()

    def linked(source, number, kind):
        file = entry["files"][kind]
        sha256 = f"{file['sha256'][:16]}{source:024}{number:024}"
        sha256 = file["sha256"] if kind == "origins" else sha256  # which is checked by it
        path = f"shards/{names[source]}/train-{number:06}-{sha256[:16]}.{kind}"
        link(folder / file["path"], out / path)
        return {"path": path, "size": file["size"], "sha256": sha256}

    with editing_manifest(out) as manifest:
        manifest["dtype"] = "uint32"
        for source, name in enumerate(names):
            manifest["sources"][name]["splits"]["train"] = [
                entry | {"files": {kind: linked(source, number, kind) for kind in entry["files"]}}
                for number in range(shards_each)
            ]
            extent = {"shards": shards_each, "tokens": shards_each * entry["tokens"]}
            manifest["builds"][0]["ends"][name]["train"] = extent
    return out


def link_indexes(dataset, settings):
    """Derive one shard's index, and link the others to it. Gives its size."""
    snapshot = Snapshot.open(dataset)
    derivation = functools.partial(Derivation.of, LAYOUTS[settings.layout].deriver(settings))
    tables = [snapshot.split(name, "train") for name in snapshot.header.sources]
    first, *others = (derivation(table[i]) for table in tables for i in range(len(table)))
    content, _ = first.derive()
    link = _Linker()
    for other in others:
        Path(other.path).unlink(missing_ok=True)
        link(Path(first.path), other.path)
    return len(content)


class _Linker:
    """Makes hard links. A file that can take no more is copied, and later links go to the copy."""

    def __init__(self):
        self._latest = {}

    def __call__(self, original, path):
        target = self._latest.get(original, original)
        if os.stat(target).st_nlink < _MOST_LINKS:
            os.link(target, path)
        else:
            self._latest[original] = shutil.copy(original, path)
