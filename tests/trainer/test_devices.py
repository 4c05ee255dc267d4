"""Batches for a GPU. The logic runs on the CPU too, and all of it on a GPU if there is one."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tests.stream.test_properties import runs
from tests.support import plainly, run
from tokenreel import Loader, UsageError
from tokenreel.trainer.adapters import parallel
from tokenreel.trainer.batch import Batch, moved
from tokenreel.trainer.ranks.group import Group
from tokenreel.trainer.staging import Staging

BASE = {"seq_len": 16, "global_batch_size": 4}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def staged(dataset, device, **options):
    loader = Loader(dataset, **options | {"device": device})
    if device == "cpu":
        loader._delivery.prefetcher.device = Staging(torch.device("cpu"))
    return loader


def described(batches):
    batches = list(batches)
    return plainly(batches), [[getattr(v, "dtype", int) for v in b.values()] for b in batches]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60)
@given(options=runs(batch_sizes=(24,)))
def test_widening_on_the_device_gives_the_same_batches(mix, device, options):
    options = options | {"rank": 1, "world_size": 4, "micro_batch_size": 3, "device": "cpu"}
    options["pad_id"] = options["pad_id"] if options["seed"] else 2**32 - 1
    with Loader(mix, **options) as usual, staged(mix, **options | {"device": device}) as loader:
        for each in (usual, loader):
            each.amend(quarantine=[(each.sources[0], 0), (each.sources[-1], 2)])
        assert described(loader.forever()) == described(usual.forever())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_the_largest_ids_are_not_taken_for_negative(tmp_path, device, dtype):
    ids = np.arange(33, dtype=dtype) + np.array(
        {"uint16": 2**16, "uint32": 2**18}[dtype] - 33, dtype
    )
    ids.tofile(tmp_path / "a.npy")
    run("import", tmp_path / "a.npy", "--format=olmo", "--dtype", dtype, "--out", tmp_path / "out")
    [batch] = staged(tmp_path / "out", device, **BASE, shift=True, shuffle="none")
    assert batch["targets"].flatten().tolist() == ids[1:].tolist()


def test_a_batch_is_one_narrow_copy_and_is_packed_on_the_reading_thread(mix, monkeypatch):
    copies, threads, to, pinned = [], set(), torch.Tensor.to, Staging._pinned
    loader = staged(mix, "cpu", **BASE, document_mask=True)

    def noting_copy(tensor, *arguments, **options):
        copies.append(tensor.nbytes)
        return to(tensor, *arguments, **options)

    def noting_thread(self, size):
        threads.add(threading.current_thread().name)
        return pinned(self, size)

    monkeypatch.setattr(torch.Tensor, "to", noting_copy)
    monkeypatch.setattr(Staging, "_pinned", noting_thread)
    batch = next(iter(loader))
    [sent] = copies
    assert sent < sum(tensor.nbytes for tensor in batch.values()) / 5
    assert threads == {"tokenreel-collate"}


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda:1", True), ("mps", False)])
def test_only_a_copy_to_cuda_is_not_waited_for(device, non_blocking):
    tensor = SimpleNamespace(to=lambda device, non_blocking: non_blocking)
    assert moved(Batch(input_ids=tensor), device) == {"input_ids": non_blocking}


def test_collectives_use_the_loaders_gpu(monkeypatch):
    used = []
    monkeypatch.setattr(torch.cuda, "device", lambda d: contextlib.nullcontext(used.append(d)))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        group = Group(None, torch.device("cuda:3"))
        assert (group.gather("a"), group.from_first("b"), group.total(7)) == (["a"], "b", 7)
    finally:
        torch.distributed.destroy_process_group()
    assert used == [torch.device("cuda:3")] * 3


@pytest.mark.parametrize("device", ["numpy", *DEVICES])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_flattened_batch_has_every_form_of_its_boundaries(mix, device, flatten):
    options = BASE | {"layout": "bestfit", "seq_len": 64, "device": device}
    batch = next(iter(Loader(mix, **options, document_mask=True, flatten=flatten)))
    keys, flat = list(batch), batch.flattened()
    assert (list(batch), flat.step, flat.digest) == (keys, 0, batch.digest)
    [positions], [numbers] = flat["position_ids"].tolist(), flat["seq_idx"].tolist()
    starts = [place for place, position in enumerate(positions) if position == 0]
    assert (
        flat["cu_seq_lens_q"].tolist() == flat["cu_seq_lens_k"].tolist() == [*starts, len(numbers)]
    )
    assert numbers == (np.cumsum(np.array(positions) == 0) - 1).tolist()
    assert flat["max_length_q"] == flat["max_length_k"] == max(positions) + 1
    assert flat["labels"].tolist() == batch["labels"].reshape(1, -1).tolist()
    assert "int32" in str(flat["seq_idx"].dtype)
    with pytest.raises(UsageError, match="document_mask"):
        next(iter(Loader(mix, **options))).flattened()


def test_a_loader_takes_a_frameworks_gpu_in_mid_run(mix, monkeypatch):
    options = {"seq_len": 16, "global_batch_size": 4, "document_mask": True, "max_steps": 5}
    asked = []
    monkeypatch.setattr(
        parallel, "device_for", lambda name: asked.append(name) or Staging(torch.device("cpu"))
    )
    loader = Loader(mix, **options)
    first = next(iter(loader))
    parallel.use_gpu(loader, torch.device("cuda:2"))
    assert asked == [torch.device("cuda:2")]
    assert described([first, *loader]) == described(Loader(mix, **options))
