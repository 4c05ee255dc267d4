"""An S3 server on loopback, behind a proxy that can refuse requests and cut replies."""

import contextlib
import http.client
import itertools
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest

from tests.support import Process, free_port, wait_until


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, "refuse", "cut", or a status and an S3 error's code."""

    request_queue_size = 1024

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.seen, self.fault = upstream, [], lambda method, path: None
        self.sent = []  # the path and size of each reply
        self.signed = []  # each request's authorization
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        self.server.signed.append(self.headers.get("Authorization", ""))
        if (fault := self.server.fault(self.command, self.path)) == "refuse":
            return self.refuse(503, "SlowDown")
        if isinstance(fault, tuple):
            return self.refuse(*fault)
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        ) as up:
            up.request(self.command, self.path, body, dict(self.headers))
            reply = up.getresponse()
            data = reply.read()
        self.server.sent.append((self.path, len(data)))
        self.send_response_only(reply.status)
        length = reply.headers["Content-Length"] if self.command == "HEAD" else len(data)
        for name, value in reply.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", length or 0)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection = fault == "cut"
        return None

    def refuse(self, status, code):
        body = f"<Error><Code>{code}</Code></Error>".encode() * (self.command != "HEAD")
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        pass


def put(s3, key, data):
    s3.client.put_object(Bucket="data", Key=f"{s3.prefix}/{key}", Body=data)


def keys(s3):
    pages = s3.client.get_paginator("list_objects_v2").paginate(Bucket="data", Prefix=s3.prefix)
    return [item["Key"] for page in pages for item in page.get("Contents", [])]


def unreliable():
    """Refuses every fifth request, and cuts the first reply from each object."""
    count, cut = itertools.count(), set()

    def fault(method, path):
        if next(count) % 5 == 4:
            return "refuse"
        return (
            cut.add(path) or "cut"
            if method == "GET" and "?" not in path and path not in cut
            else None
        )

    return fault


def _moto(port, folder):
    return sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port


def _seaweed(port, folder):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed, which conda-forge has")
    parts = "master", "volume", "filer"
    ports = [f"-{part}.port{kind}={free_port()}" for part in parts for kind in ("", ".grpc")]
    ports += f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"
    flags = "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={folder}"
    return (
        "weed",
        "server",
        "-s3",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=64",
        *flags,
        *ports,
    )


@contextlib.contextmanager
def s3_server(kind, folder):
    """Gives the proxy, with `client` for going round it. There is one bucket, `data`."""
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")

    def ready():
        with contextlib.suppress(Exception):
            http.client.HTTPConnection("127.0.0.1", port).connect()
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="data")
            return client.put_object(Bucket="data", Key="ready", Body=b"1")

    command = {"moto": _moto, "seaweedfs": _seaweed}[kind](port, folder)
    with Process(*command, cwd=folder, **quiet), Proxy(port) as proxy:
        wait_until(ready)
        before, os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"], proxy.url
        proxy.client = client
        yield proxy
        os.environ["AWS_ENDPOINT_URL"] = before
        proxy.shutdown()
