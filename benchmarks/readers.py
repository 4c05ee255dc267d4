"""One reader in its own process, and perhaps its own environment: readers.py NAME OPTIONS.

Each gives shuffled int64 `input_ids` and a separate `labels`, to the same consumer. For each line
of standard input, it reads for that many seconds, and prints its Mtok/s and its CPU seconds for a
billion tokens.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

SEQ_LEN = 2048
_WARM_UP = 0.25  # of the time: what was read ahead meanwhile must not count


def as_batch(ids):
    """Widened twice, as tokenreel does: a copy of 128 KiB is far slower on some processors."""
    return {key: torch.from_numpy(ids.astype(np.int64)) for key in ("input_ids", "labels")}


def rows_of(flat):
    tokens = np.asarray(np.memmap(flat, np.uint16, "r"))
    return tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)


def memmap_loop(flat, rows, seed=0):
    tokens = np.memmap(flat, np.uint16, "r")
    order = np.random.default_rng(seed).permutation(len(tokens) // SEQ_LEN)
    for first in itertools.cycle(range(0, len(order) - rows + 1, rows)):
        starts = order[first : first + rows] * SEQ_LEN
        yield as_batch(np.stack([tokens[start : start + SEQ_LEN] for start in starts]))


def tokenreel(dataset, rows, flat=None, **options):
    from tokenreel import Loader

    with Loader(
        dataset, seq_len=SEQ_LEN, global_batch_size=rows, epoch_end="drop", **options
    ) as loader:
        yield from loader.forever()


def litdata(flat, rows):
    """Its loader for tokens, in this process: DataLoader workers make it slower."""
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    folder = Path(flat).with_suffix(".litdata")
    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_size=SEQ_LEN * 8192, item_loader=TokensLoader())
        for number, row in enumerate(rows_of(flat)):
            cache[number] = row
        cache.done()
        cache.merge()
    loader = TokensLoader(block_size=SEQ_LEN)
    dataset = StreamingDataset(str(folder), item_loader=loader, shuffle=True, drop_last=True)
    while True:
        items = (item for item in dataset)  # its own iterator starts again when asked for one
        while len(some := list(itertools.islice(items, rows))) == rows:
            yield as_batch(np.stack(some))


def grain(flat, rows):
    """Over the same memmap, without its threads, which make it slower."""
    import grain

    dataset = grain.MapDataset.source(rows_of(flat)).seed(0).shuffle().repeat()
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return map(as_batch, dataset.batch(rows, batch_fn=np.stack).to_iter_dataset(options))


def datasets(flat, rows):
    """Arrow batches of fixed-size lists: its numpy and torch formats are slower."""
    import datasets
    import pyarrow as pa

    folder = Path(flat).with_suffix(".datasets")
    if not folder.exists():
        column = pa.FixedSizeListArray.from_arrays(rows_of(flat).ravel(), SEQ_LEN)
        datasets.Dataset(pa.table({"ids": column})).save_to_disk(folder)
    dataset = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True)
    while True:
        for table in dataset.with_format("arrow").iter(rows, drop_last_batch=True):
            yield as_batch(table["ids"].combine_chunks().flatten().to_numpy().reshape(rows, -1))


def check(batch, flat, rows):
    """Untimed: these are distinct rows of the corpus, and the labels are an equal copy."""
    ids, labels, known = batch["input_ids"], batch["labels"], set(map(bytes, rows_of(flat)))
    assert len(known & set(map(bytes, ids.numpy().astype(np.uint16)))) == rows
    assert torch.equal(ids, labels)
    assert ids.data_ptr() != labels.data_ptr()


def consume(batches, seconds):
    tokens, started, cpu = 0, time.perf_counter(), time.process_time()
    for batch in batches:
        ids, labels = batch["input_ids"], batch["labels"]
        assert ids[-1, -1].item() >= 0 <= labels[-1, -1].item() + 100
        tokens += ids.numel()
        if (elapsed := time.perf_counter() - started) >= seconds:
            break
    assert (ids.dtype, labels.dtype, labels.shape[1]) == (torch.int64, torch.int64, SEQ_LEN)
    return tokens / elapsed / 1e6, (time.process_time() - cpu) / tokens * 1e9


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    options = json.loads(sys.argv[2])
    batches = globals()[sys.argv[1]](**options)
    if "flat" in options:
        check(next(batches), options["flat"], options["rows"])
    for line in sys.stdin:
        consume(batches, float(line) * _WARM_UP)
        result = consume(batches, float(line))
        time.sleep(0.1)  # until it has finished reading ahead
        print(json.dumps(result), file=replies, flush=True)
