"""Positions past 2**32, on sparse files."""

import tracemalloc

import numpy as np
import pytest

from tests.sparse import sparse_dataset
from tests.support import Service
from tokenreel import Loader

SHARD = 2**32 + 1000  # tokens
MARKED = [2**31 - 2, 2**32 - 2, SHARD - 2, SHARD + 2**32 + 2, 3 * SHARD - 4]


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """Three shards of zeros, with the tokens 1 to 4, 5 to 8 and so on at the marked positions."""
    out = tmp_path_factory.mktemp("huge") / "huge"
    sparse_dataset(out, 3, SHARD)
    arrays = [np.memmap(out / f"tokens{number}", "<u2", "r+") for number in range(3)]
    for value, position in enumerate(np.add.outer(MARKED, range(4)).ravel().tolist(), 1):
        arrays[position // SHARD][position % SHARD] = value
    return out


def test_tokens_rows_and_steps_past_32_bits(huge):
    options = {
        "seq_len": 1,
        "global_batch_size": 2,
        "shuffle": "none",
        "document_mask": True,
        "shift": True,
    }
    with Service("serve", huge.parent) as server:
        for loader in (Loader(huge, **options), Loader("huge", server=server.address, **options)):
            assert len(loader) == 3 * SHARD // 2
            for number, position in enumerate(MARKED):
                loader.seek(epoch=5, offset=position)
                batch = next(iter(loader))
                assert batch.step == (5 * 3 * SHARD + position) // 2
                assert batch.row_ids.tolist() == [position, position + 1]
                assert batch["input_ids"].tolist() == [[4 * number + 1], [4 * number + 2]]
                assert batch.loss_tokens == 2 - (position in (2**32 - 2, SHARD - 2))
            loader.close()


def test_a_row_crosses_shards_and_windows_start_past_32_bits(huge):
    [batch] = Loader(huge, seq_len=7, global_batch_size=1, row_ids=[SHARD // 7])
    assert [token for token in batch["input_ids"][0].tolist() if token] == [9, 10, 11, 12][
        : 2 + 7 - SHARD % 7
    ]
    [batch] = Loader(huge, seq_len=2, global_batch_size=1, layout="documents", row_ids=[2**31])
    assert (batch["input_ids"].tolist(), batch.window_starts.tolist()) == ([[3, 4]], [2**31])


def test_starting_and_seeking_need_no_memory_for_13_billion_rows(huge):
    tracemalloc.start()
    try:
        with Loader(
            huge, seq_len=1, global_batch_size=64, max_steps=10**8 + 1, device="numpy"
        ) as loader:
            loader.seek(step=10**8)
            [batch] = loader
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert 2**33 < batch.row_ids.max() < 3 * SHARD
