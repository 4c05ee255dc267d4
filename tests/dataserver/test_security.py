import json
import os
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import Service, plainly, run, write_jsonl
from tokenreel import AccessError, DataError, Loader, Tls, UnavailableError, UsageError
from tokenreel.v1 import builder_pb2, data_pb2
from tokenreel.wire.channel import connect

SETTINGS = {"seq_len": 16, "global_batch_size": 8}
TOKEN = "s3cret-token"
WITH_TOKEN = os.environ | {"TOKENREEL_TOKEN": TOKEN}


def fetch(url, context=None, **headers):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*handlers).open(
        urllib.request.Request(url, headers=headers)
    ) as reply:
        return reply.read()


@pytest.mark.parametrize("service", ["serve", "builder"])
def test_every_call_but_health_needs_the_token(root, tmp_path, service):
    arguments = (
        ("serve", root) if service == "serve" else ("builder", tmp_path, "--allow", tmp_path)
    )
    [described] = (
        data_pb2 if service == "serve" else builder_pb2
    ).DESCRIPTOR.services_by_name.values()
    with Service(
        *arguments, "--http", "127.0.0.1:0", env=WITH_TOKEN, stderr=subprocess.PIPE
    ) as server:
        with connect(server.address) as channel:
            assert (
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
                == 1
            )
            for method in described.methods:
                call = channel.unary_stream(f"/{described.full_name}/{method.name}")
                for offered in (
                    None,
                    f"Bearer {TOKEN}x",
                    f"Bearer {TOKEN[:-1]}",
                    f"Basic {TOKEN}",
                    "Bearer ",
                ):
                    with pytest.raises(grpc.RpcError) as error:
                        next(call(b"", metadata=offered and [("authorization", offered)]))
                    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
        metrics = f"http://{server.stdout.readline().split()[-1]}/metrics"
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(metrics)
        assert b"UNAUTHENTICATED" in fetch(metrics, Authorization=f"Bearer {TOKEN}")
        server.terminate()
        assert TOKEN[:-1] not in server.communicate()[1]


def test_the_token_comes_from_an_argument_the_environment_or_a_file(
    root, mix, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(TOKEN + "\n")
    with Service("serve", root, "--token-file", tmp_path / "token") as server:
        with pytest.raises(AccessError, match="TOKENREEL_TOKEN"):
            Loader("mix", server=server.address, **SETTINGS)
        loaders = [Loader("mix", server=server.address, token=TOKEN, **SETTINGS)]
        for name, value in (
            ("TOKENREEL_TOKEN_FILE", str(tmp_path / "token")),
            ("TOKENREEL_TOKEN", TOKEN),
        ):
            monkeypatch.setenv(name, value)
            loaders.append(Loader("mix", server=server.address, **SETTINGS))
        for loader in loaders:
            assert plainly(loader) == plainly(Loader(mix, **SETTINGS))
            assert TOKEN not in json.dumps(loader.state_dict())
    (tmp_path / "token").write_text("\n")
    assert "is empty" in run("serve", root, "--token-file", tmp_path / "token", ok=False).stderr


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    for name, authority in (("server", ours), ("client", ours), ("stranger", theirs)):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.cert")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def identity(pem, name):
    return {"cert": pem / f"{name}.cert", "key": pem / f"{name}.key"}


def flags(**files):
    return [word for name, path in files.items() for word in (f"--tls-{name}", path)]


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_and_mutual_tls(root, mix, pem, mutual):
    ca = {"ca": pem / "ca"}
    served = flags(**identity(pem, "server"), **(ca if mutual else {}))
    with Service("serve", root, *served, "--http", "127.0.0.1:0") as server:
        good = Tls(**ca, **(identity(pem, "client") if mutual else {}))
        assert plainly(Loader("mix", server=server.address, tls=good, **SETTINGS)) == plainly(
            Loader(mix, **SETTINGS)
        )
        refused = [
            None,
            Tls(),
            *([Tls(**ca), Tls(**ca, **identity(pem, "stranger"))] if mutual else []),
        ]
        for tls in refused:
            with pytest.raises(UnavailableError, match="agree about TLS"):
                Loader("mix", server=server.address, tls=tls, timeout=0.3, **SETTINGS)

        metrics = f"https://{server.stdout.readline().split()[-1]}/metrics"
        context = ssl.create_default_context(cafile=pem / "ca")
        if mutual:
            with pytest.raises(OSError, match=r"(?i)certificate|reset|closed|EOF|pipe"):
                fetch(metrics, context)
            context.load_cert_chain(good.cert, good.key)
        assert b"tokenreel_tokens_served_total" in fetch(metrics, context)


def test_a_build_is_submitted_with_a_token_over_mutual_tls(tmp_path, pem):
    write_jsonl(tmp_path / "a.jsonl", ["abc"])
    served = flags(ca=pem / "ca", **identity(pem, "server"))
    with Service(
        "builder", tmp_path / "root", "--allow", tmp_path, *served, env=WITH_TOKEN
    ) as server:
        command = (
            "build",
            "a.jsonl",
            "--tokenizer",
            "bytes",
            "--out",
            "out",
            "--builder",
            server.address,
        )
        command += tuple(flags(ca=pem / "ca", **identity(pem, "client")))
        assert "needs a token" in run(*command, cwd=tmp_path, ok=False).stderr
        assert "is built" in run(*command, cwd=tmp_path, env=WITH_TOKEN).stdout


def test_open_listening_and_wrong_certificates_are_refused(root, tmp_path, pem):
    for service in (("serve", root), ("builder", tmp_path, "--allow", tmp_path)):
        for flag in ("--listen", "--http"):
            listen = "--listen", "127.0.0.1:0", flag, "0.0.0.0:0"
            assert "--insecure" in run(*service, *listen, ok=False).stderr
    assert (
        "its own certificate"
        in run("serve", root, "--listen", "127.0.0.1:0", *flags(ca=pem / "ca"), ok=False).stderr
    )
    with pytest.raises(UsageError, match="must be the certificate's"):
        Loader(
            "mix",
            server="127.0.0.1:1",
            tls=Tls(cert=pem / "client.cert", key=pem / "server.key"),
            **SETTINGS,
        )


def test_no_link_inside_a_dataset_leads_out_of_the_root(mix, tmp_path):
    patterns = "shards", "shards/code", "shards/code/train*.tokens", "tokenizer-*", "manifest/*"
    for number, pattern in enumerate(patterns):
        link = min(shutil.copytree(mix, tmp_path / str(number)).glob(pattern))
        link.rename(tmp_path / f".aside{number}")
        link.symlink_to(mix / link.relative_to(tmp_path / str(number)))
        assert len(
            Loader(tmp_path / str(number), **SETTINGS)
        )  # in process, links are the user's own
    with Service("serve", tmp_path) as server:
        for number in range(len(patterns)):
            with pytest.raises(DataError, match="leads out of the server's root"):
                Loader(str(number), server=server.address, **SETTINGS)
