"""Mapped memory and `pread` give the same bytes, and each stands in where the other cannot."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.linked import linked_dataset, write_shard
from tests.support import BIG, marks
from tokenreel import Loader, UnavailableError, UsageError
from tokenreel.store.array import TokenArray
from tokenreel.store.ranges import mappings
from tokenreel.store.ranges.local import release_files
from tokenreel.store.snapshot import Snapshot

SHARD = 20_011  # tokens
SHARDS = 200
RUN = {"seq_len": 64, "global_batch_size": 256, "device": "numpy", "max_steps": 2}


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    top = tmp_path_factory.mktemp("linked")
    return linked_dataset(top / "out", write_shard(top / "one", SHARD, 30), 1, SHARDS)


@pytest.mark.parametrize("way", ["mmap", "pread"])
def test_any_spans_are_read_as_slices_of_the_files(linked, monkeypatch, way):
    monkeypatch.setenv("TOKENREEL_READ_WITH", way)
    array = TokenArray.of(Snapshot.open(linked).split("s0", "train"), 3)
    assert bool(array.shards[0].content.mapping()) == (way == "mmap" and mappings.can_gather())
    tokens = np.tile(np.fromfile(array.shards[0].content.path, "<u4"), 3)
    near_edges = st.builds(lambda a, b: a * 1024 + b, st.integers(1, 30), st.integers(-1, 1))
    numbers = st.integers(1, 30_000) | near_edges

    @settings(max_examples=60)
    @given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=20))
    def check(spans):
        starts, lengths = np.array(spans).T
        lengths = np.minimum(lengths, len(tokens) - starts)
        expected = [tokens[a : a + n] for a, n in zip(starts, lengths, strict=True)]
        assert (array.read(starts, lengths) == np.concatenate(expected)).all()

    check()


@pytest.mark.skipif(not mappings.can_gather(), reason="needs Linux")
def test_no_more_is_mapped_than_the_limit_and_the_rest_is_read_all_the_same(linked, monkeypatch):
    def mapped():
        return Path("/proc/self/maps").read_text().count(str(linked))

    monkeypatch.setenv("TOKENREEL_READ_WITH", "pread")
    expected = marks(Loader(linked, **RUN), 2)
    monkeypatch.setenv("TOKENREEL_READ_WITH", "mmap")
    monkeypatch.setattr(mappings, "MOST_MAPPED", 10 * mappings.LEAST_COUNTED)
    mappings.mappings.clear()
    before = mapped()
    for renew_seconds in (60, 0):
        monkeypatch.setattr(mappings, "_RENEW_SECONDS", renew_seconds)
        assert marks(Loader(linked, **RUN), 2) == expected
        assert mapped() - before <= 10


def test_an_unknown_way_to_read_is_refused(mix, monkeypatch):
    monkeypatch.setenv("TOKENREEL_READ_WITH", "read")
    with pytest.raises(UsageError, match="Use auto, mmap or pread"):
        Loader(mix, **BIG)


def test_files_that_cannot_be_mapped_are_read(mix, tmp_path, monkeypatch):
    expected, refused = marks(Loader(mix, **BIG).forever(), 3), []

    def refuse(*arguments):
        refused.append(arguments)
        raise OSError(errno.ENODEV, "No such device")  # as FUSE says, with direct_io

    monkeypatch.setenv("TOKENREEL_READ_WITH", "mmap")
    monkeypatch.setattr(mappings, "Mapping", refuse)
    assert marks(Loader(shutil.copytree(mix, tmp_path / "copy"), **BIG).forever(), 3) == expected
    assert bool(refused) == mappings.can_gather()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
@pytest.mark.parametrize("way", ["auto", "mmap"])
def test_a_dataset_larger_than_the_address_space_is_read(tmp_path, way):
    big = linked_dataset(tmp_path / "out", write_shard(tmp_path / "one", 5_000_000, 50), 1, 200)
    script = f"""import resource, sys, tokenreel
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
print(sum(batch.digest for batch in tokenreel.Loader(sys.argv[1], **{RUN})))"""
    variables = os.environ | {"TOKENREEL_READ_WITH": way}
    said = subprocess.check_output([sys.executable, "-c", script, big], env=variables)
    assert int(said) == sum(batch.digest for batch in Loader(big, **RUN))


def test_slow_reads_are_in_flight_together(linked, monkeypatch):
    monkeypatch.setenv("TOKENREEL_READ_WITH", "pread")
    expected, waiting, most, preadv = marks(Loader(linked, **RUN), 2), set(), [0], os.preadv

    def slowly(*arguments):
        waiting.add(threading.get_ident())
        most.append(len(waiting))
        time.sleep(0.05)
        waiting.remove(threading.get_ident())
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", slowly)
    assert marks(Loader(linked, **RUN), 2) == expected
    assert max(most) >= 16


def test_running_out_of_open_files_is_no_fault_of_the_data(linked, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    expected, loader = marks(Loader(linked, **RUN), 2), Loader(linked, **RUN)
    release_files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        with pytest.raises(UnavailableError, match=r"Too many open files\. Try again"):
            next(iter(loader))
    assert marks(loader, 2) == expected
