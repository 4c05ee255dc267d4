"""Several servers: spreading, failing over, and never mixing in other data."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time

import pytest

from tests.support import BIG, Service, build, free_port, marks, run, wait_until, write_jsonl
from tokenreel import Loader, MismatchError, NotFoundError, UnavailableError


@contextlib.contextmanager
def replicas(*roots, flags=()):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Service("serve", root, *flags)) for root in roots]
        yield servers, [server.address for server in servers]


def ranks_by_server(addresses):
    runs = json.loads(run("status", "--server", ",".join(addresses), "--json").stdout)
    return [(rank["rank"], rank["server"]) for ranks in runs.values() for rank in ranks]


def test_a_name_with_several_addresses_spreads_the_ranks(root, monkeypatch):
    port, hosts, real = free_port(), ["127.0.0.1", "127.0.0.2"], socket.getaddrinfo

    def look_up(host, *arguments, **options):
        names = reversed(hosts) if host == "replicas.test" else [host]
        return [entry for name in names for entry in real(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    try:
        socket.create_server((hosts[1], 0)).close()
    except OSError:
        pytest.skip("this system has one loopback address")
    first, second = (f"{host}:{port}" for host in hosts)
    with Service("serve", root, listen=first), Service("serve", root, listen=second):
        loaders = [
            Loader("mix", server=f"replicas.test:{port}", rank=r, world_size=4, **BIG)
            for r in range(4)
        ]
        for loader in loaders:
            next(iter(loader))
        assert ranks_by_server([first, second]) == list(enumerate([first, second] * 2))
        for loader in loaders:
            loader.close()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_it_fails_over_with_identical_bytes(root, mix, fault, caplog):
    with (
        replicas(root, root) as (servers, addresses),
        Loader("mix", server=addresses, timeout=30, **BIG) as loader,
    ):
        seen = marks(loader.forever(), 5)
        servers[0].send_signal(fault)
        if fault == signal.SIGTERM:
            assert servers[0].wait() == 0
        seen += marks(loader.forever(), 95)
    assert seen == marks(Loader(mix, **BIG).forever(), 100)
    assert f"no answer from {addresses[0]}" in caplog.text


@pytest.fixture
def copies(tmp_path):
    """Roots whose dataset `out` is: the same twice, behind, different, missing and damaged."""
    texts = [f"document {i}" * 9 for i in range(200)]
    build(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "good/out", tokens="9K")
    shutil.copytree(tmp_path / "good", tmp_path / "behind")
    build(tmp_path / "a.jsonl", tmp_path / "good/out")
    build(write_jsonl(tmp_path / "b.jsonl", [t.upper() for t in texts]), tmp_path / "different/out")
    (tmp_path / "missing").mkdir()
    shutil.copytree(tmp_path / "good", tmp_path / "damaged")
    next(tmp_path.glob("damaged/out/shards/*/*.tokens")).unlink()
    return tmp_path


def test_replicas_with_other_data_are_passed_over_and_reported(copies, caplog):
    names = "different", "behind", "missing", "damaged", "good", "good"
    with replicas(*(copies / name for name in names)) as (servers, addresses):
        for rank in range(2):
            share = BIG | {"rank": rank, "world_size": 2, "timeout": 30}
            with (
                Loader("out", server=addresses, **share) as loader,
                Loader(copies / "good/out", **share) as own,
            ):
                assert loader.info == own.info
                seen = marks(loader.forever(), 3)
                if rank:
                    servers[5].kill()
                assert seen + marks(loader.forever(), 97) == marks(own.forever(), 100)
        assert all(f"passing over {address}" in caplog.text for address in addresses[:4])

        assert Loader("out", server=[addresses[1], addresses[4]], **BIG).info == own.info
        with pytest.raises(MismatchError, match="cannot resume"):
            Loader("out", server=addresses[:4], **BIG).load_state_dict(own.state_dict())
        with pytest.raises(NotFoundError):
            Loader("absent", server=addresses[:4], **BIG)


def test_a_full_server_sends_a_loader_on_to_the_next(root):
    with replicas(root, root, flags=["--max-streams", 1]) as (_, addresses):
        first, second = (Loader("mix", server=addresses, timeout=30, **BIG) for _ in range(2))
        with first, second:
            assert marks(first.forever(), 3) == marks(second.forever(), 3)
            assert sorted(server for _, server in ranks_by_server(addresses)) == sorted(addresses)


def test_a_paused_trainer_keeps_its_stream_and_holds_nobody_up(root, mix):
    """Clients ping every 2 s, and by default a server hangs up on the third."""

    def streams():
        runs = json.loads(run("status", "--server", server.address, "--json").stdout)
        return [(rank["peer"], rank["step"]) for ranks in runs.values() for rank in ranks]

    with Service("serve", root) as server, Loader("mix", server=server.address, **BIG) as paused:
        seen, resume_at = marks(paused.forever(), 1), time.monotonic() + 10
        [(peer, _)] = streams()
        with Loader("mix", server=server.address, **BIG) as other:
            expected = marks(other.forever(), 100)
        wait_until(lambda: time.monotonic() > resume_at)
        [(same_peer, sent)] = streams()
        assert (same_peer, sent < 60) == (peer, True)
        assert seen + marks(paused.forever(), 99) == expected
        assert streams()[0][0] == peer


def test_a_follower_does_not_fail_over_to_other_text_with_the_same_names_sizes_and_times(tmp_path):
    for name in "ab":
        os.utime(write_jsonl(tmp_path / "in.jsonl", [name * 999]), (1, 1))
        build(tmp_path / "in.jsonl", tmp_path / name / "out")
    with replicas(tmp_path / "a", tmp_path / "b") as (servers, addresses):
        batches = Loader("out", server=addresses, follow=True, timeout=2, **BIG).forever()
        next(batches)
        servers[0].kill()
        with pytest.raises(UnavailableError, match="has changed"):
            assert all(ord("b") not in batch["input_ids"] for batch in batches)
