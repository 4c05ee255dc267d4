"""The loader against servers that die, freeze and return."""

import contextlib
import signal
import subprocess
import sys
import threading

import pytest

from tests.support import BIG, Process, Service, build, marks, plainly, wait_until, write_jsonl
from tokenreel import Loader, MismatchError, UnavailableError


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_it_carries_on_when_the_server_dies_and_returns(root, mix, stop):
    servers = [Service("serve", root)]
    address = servers[0].address
    try:
        batches, seen = Loader("mix", server=address, **BIG).forever(), []
        for _ in range(2):
            seen += marks(batches, 3)
            servers[-1].send_signal(stop)
            assert servers[-1].wait() == (-stop if stop == signal.SIGKILL else 0)
            restart = threading.Thread(
                target=lambda: servers.append(Service("serve", root, listen=address))
            )
            restart.start()
            seen += marks(batches, 80)
            restart.join()
    finally:
        for server in servers:
            server.__exit__()
    assert seen == marks(Loader(mix, **BIG).forever(), 166)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_past_the_timeout_it_raises_and_keeps_its_place(root, mix, stop):
    def next_batch():
        with contextlib.suppress(UnavailableError):  # a busy machine may need more than 2 s
            return next(loader.forever())

    with Service("serve", root) as server:
        loader, steps = Loader("mix", server=server.address, timeout=2, **BIG), []
        steps.append(next(loader.forever()).step)
        server.send_signal(stop)
        with pytest.raises(UnavailableError, match="no batch came in 2 s"):
            steps.extend(batch.step for batch in loader.forever())
    with pytest.raises(UnavailableError, match=f"no answer from {server.address}"):
        Loader("mix", server=server.address, timeout=0.2, **BIG)
    with Service("serve", root, listen=server.address):
        assert [*steps, wait_until(next_batch).step] == list(range(len(steps) + 1))


def test_a_server_that_returns_with_other_data_is_refused(tmp_path):
    out = tmp_path / "root" / "out"
    build(write_jsonl(tmp_path / "a.jsonl", ["a" * 999]), out)
    with Service("serve", out.parent) as server:
        batches = Loader("out", server=server.address, **BIG).forever()
        next(batches)
    build(write_jsonl(tmp_path / "a.jsonl", ["b" * 999]), out, force=True)
    with Service("serve", out.parent, listen=server.address), pytest.raises(MismatchError):
        assert all((batch["input_ids"] == ord("a")).all() for batch in batches)


@pytest.mark.parametrize("signal_number", [0, signal.SIGKILL, signal.SIGSTOP])
def test_it_never_hangs_at_exit(root, signal_number):
    script = """
import sys, tokenreel
loader = tokenreel.Loader("mix", server=sys.argv[1], seq_len=9, global_batch_size=8, device="numpy")
batches = loader.forever()
print(next(batches).step, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        Service("serve", root) as server,
        Process(sys.executable, "-c", script, server.address, **pipes) as client,
    ):
        assert client.stdout.readline() == "0\n"
        server.send_signal(signal_number)
        assert "Traceback" not in client.communicate("\n", timeout=60)[1]
        assert client.returncode == 0


def test_it_exits_though_a_thread_of_grpc_is_stopped_with_a_call_s_lock(server):
    script = """
import gc, sys, threading, grpc, tokenreel
loader = tokenreel.Loader("mix", server=sys.argv[1], seq_len=9, global_batch_size=8, device="numpy")
next(loader.forever())
[call] = [one for one in gc.get_objects() if issubclass(type(one), grpc.RpcError)]
loader.close()
holder = threading.Thread(target=call._state.condition.acquire)
holder.start()
holder.join()
"""
    subprocess.run([sys.executable, "-c", script, server], check=True, timeout=30)


def test_the_tokenizer_can_be_fetched_and_proxies_are_ignored(mix, server, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    remote, embedded = Loader("mix", server=server, timeout=20, **BIG), Loader(mix, **BIG)
    assert remote.tokenizer_json() == embedded.tokenizer_json()
    assert (remote.info.vocab_size, remote.info.eos_id, remote.info.bos_id) == (261, 256, None)
    assert plainly(remote) == plainly(embedded)
