"""A dataset of any size that takes no disk: its shards are sparse files of zeros."""

import hashlib
import json

import numpy as np

from tests.support import build, drop_checksums, unchecked_record, write_jsonl


def sparse_dataset(out, shards, tokens):
    """Each shard has `tokens` tokens in two documents, and is `out/tokensNUMBER`."""
    build(write_jsonl(out.parent / "a.jsonl", ["a"]), out, progress=False)
    record = unchecked_record(drop_checksums(out))
    manifest = json.loads(record.read_text())
    splits = manifest["sources"]["default"]["splits"]
    ends = np.array([min(2**32, tokens) - 1, tokens], "<i8")
    ends.tofile(out / "ends")
    files = splits["train"].pop()["files"]
    files["ends"] = {"path": "ends", "size": 16, "sha256": hashlib.sha256(ends).hexdigest()}
    for number in range(shards):
        with (out / f"tokens{number}").open("wb") as file:
            file.truncate(2 * tokens)
        own = {"tokens": {"path": f"tokens{number}", "size": 2 * tokens, "sha256": f"{number:064}"}}
        splits["train"].append({"documents": 2, "tokens": tokens, "files": files | own})
    manifest["builds"][0]["ends"]["default"]["train"] = {
        "shards": shards,
        "tokens": shards * tokens,
    }
    record.write_text(json.dumps(manifest))
