"""One reader in its own process, and perhaps its own environment: readers.py NAME OPTIONS.

Each gives shuffled int64 `input_ids` and a separate `labels`, to the same consumer. For each line
of standard input, it reads for that many seconds, and prints its millions of tokens for each second
of the clock, of its process's CPU, and of its main thread's CPU.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

_WARM_UP = 0.25  # of the time: what was read ahead meanwhile must not count


def as_batch(ids):
    """Widened twice, as tokenreel does: a copy of 128 KiB is far slower on some processors."""
    return {key: torch.from_numpy(ids.astype(np.int64)) for key in ("input_ids", "labels")}


def tokens_of(flat):
    """The file's suffix is its dtype."""
    return np.memmap(flat, Path(flat).suffix[1:], "r")


def rows_of(flat, seq_len):
    tokens = np.asarray(tokens_of(flat))
    return tokens[: len(tokens) // seq_len * seq_len].reshape(-1, seq_len)


def memmap_loop(flat, rows, seq_len, seed=0):
    tokens = tokens_of(flat)
    order = np.random.default_rng(seed).permutation(len(tokens) // seq_len)
    for first in itertools.cycle(range(0, len(order) - rows + 1, rows)):
        starts = order[first : first + rows] * seq_len
        yield as_batch(np.stack([tokens[start : start + seq_len] for start in starts]))


def tokenreel(dataset, rows, seq_len, flat=None, world_size=1, **options):
    from tokenreel import Loader

    shape = {"seq_len": seq_len, "global_batch_size": rows * world_size, "world_size": world_size}
    with Loader(dataset, **{"rank": 0} | shape | options, epoch_end="drop") as loader:
        yield from loader.forever()


def litdata(flat, rows, seq_len):
    """Its loader for tokens, in this process: DataLoader workers make it slower."""
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    folder = Path(f"{flat}.litdata")
    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_size=2**24, item_loader=TokensLoader())
        for number, row in enumerate(rows_of(flat, seq_len)):
            cache[number] = row
        cache.done()
        cache.merge()
    loader = TokensLoader(block_size=seq_len)
    dataset = StreamingDataset(str(folder), item_loader=loader, shuffle=True, drop_last=True)
    while True:
        items = (item for item in dataset)  # its own iterator starts again when asked for one
        while len(some := list(itertools.islice(items, rows))) == rows:
            yield as_batch(np.stack(some))


def grain(flat, rows, seq_len):
    """Over the same memmap, without its threads, which make it slower."""
    import grain

    dataset = grain.MapDataset.source(rows_of(flat, seq_len)).seed(0).shuffle().repeat(10**6)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return map(as_batch, dataset.batch(rows, batch_fn=np.stack).to_iter_dataset(options))


def datasets(flat, rows, seq_len):
    """Arrow batches of fixed-size lists: its numpy and torch formats are slower."""
    import datasets
    import pyarrow as pa

    folder = Path(f"{flat}.datasets")
    if not folder.exists():
        column = pa.FixedSizeListArray.from_arrays(rows_of(flat, seq_len).ravel(), seq_len)
        datasets.Dataset(pa.table({"ids": column})).save_to_disk(folder)
    dataset = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True)
    while True:
        for table in dataset.with_format("arrow").iter(rows, drop_last_batch=True):
            yield as_batch(table["ids"].combine_chunks().flatten().to_numpy().reshape(rows, -1))


def check(batch, flat, rows, seq_len):
    """Untimed: these are distinct rows of the corpus, and the labels are an equal copy."""
    ids, labels, known = batch["input_ids"], batch["labels"], rows_of(flat, seq_len)
    assert len(set(map(bytes, known)) & set(map(bytes, ids.numpy().astype(known.dtype)))) == rows
    assert torch.equal(ids, labels)
    assert ids.data_ptr() != labels.data_ptr()


def consume(batches, seconds):
    clocks = time.perf_counter, time.process_time, time.thread_time
    starts = [clock() for clock in clocks]
    tokens = 0
    for batch in batches:
        ids, labels = batch["input_ids"], batch["labels"]
        assert ids[-1, -1].item() >= 0 <= labels[-1, -1].item() + 100
        tokens += ids.numel()
        if time.perf_counter() - starts[0] >= seconds:
            break
    assert ids.dtype == labels.dtype == torch.int64
    return [tokens / 1e6 / (clock() - start) for clock, start in zip(clocks, starts, strict=True)]


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    options = json.loads(sys.argv[2])
    batches = globals()[sys.argv[1]](**options)
    if "flat" in options:
        check(next(batches), options["flat"], options["rows"], options["seq_len"])
    for line in sys.stdin:
        consume(batches, float(line) * _WARM_UP)
        result = consume(batches, float(line))
        time.sleep(0.1)  # until it has finished reading ahead
        print(json.dumps(result), file=replies, flush=True)
