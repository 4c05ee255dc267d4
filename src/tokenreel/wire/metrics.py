"""Prometheus metrics: those that both services have, and the HTTP endpoint."""

import contextlib
import itertools
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenreel.wire.security import Security

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)

# What this process has counted. Processes that share a port add theirs up.
counted = CollectorRegistry()
calls = Counter("tokenreel_calls", "Calls ended, by status.", ["method", "code"], registry=counted)
call_seconds = Histogram(
    "tokenreel_call_seconds",
    "Time to answer a unary call.",
    ["method"],
    buckets=SECONDS,
    registry=counted,
)


_Sample = tuple[str, str, dict[str, str], float]  # family, name, labels, value
_inherited: list[_Sample] = []


def inherit(earlier: Iterable[_Sample]) -> None:
    """Carry on from a dead process's counts, since a total that falls reads as a restart."""
    gauges = {family.name for family in counted.collect() if family.type == "gauge"}
    _inherited[:] = (sample for sample in earlier if sample[0] not in gauges)


def samples(others: Iterable[Iterable[_Sample]] = ()) -> list[_Sample]:
    """This process's counts, plus other processes'."""
    own = (
        (family.name, sample.name, sample.labels, sample.value)
        for family in counted.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    )
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family, name, labels, value in itertools.chain(own, _inherited, *others):
        key = family, name, tuple(labels.items())
        totals[key] = totals.get(key, 0) + value
    return [(family, name, dict(labels), value) for (family, name, labels), value in totals.items()]


def added_up(others: Iterable[Iterable[_Sample]]) -> list[Metric]:
    families = {f.name: Metric(f.name, f.documentation, f.type) for f in counted.collect()}
    for family, name, labels, value in samples(others):
        families[family].add_sample(name, labels, value)
    return list(families.values())


def gauge(name: str, text: str, labels: list[str], rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row is the labels' values, then the number."""
    family = GaugeMetricFamily(name, text, labels=labels)
    for *values, number in rows:
        family.add_metric(values, number)
    return family


def serve_metrics(
    listener: socket.socket, security: Security, collect: Callable[[], Iterable[Metric]]
) -> None:
    """Answer GET /metrics from a thread, under the same token and TLS as the gRPC port."""
    context = security.tls.context() if security.tls else None

    class Current(Collector):
        def collect(self) -> Iterable[Metric]:
            return collect()

    registry = CollectorRegistry()
    registry.register(Current())

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if not security.admits(self.headers.get("Authorization", "")):
                return self.send_error(401, "Send the header Authorization: Bearer TOKEN")
            if self.path.partition("?")[0] != "/metrics":
                return self.send_error(404, "Ask for /metrics")
            body = generate_latest(registry)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None

        def log_message(self, *_: Any) -> None:
            """Scrapes are not worth a line each."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

        def finish_request(self, request: Any, address: Any) -> None:
            with contextlib.suppress(OSError):  # the scraper left, or failed the handshake
                request.settimeout(Handler.timeout)
                with context.wrap_socket(request, server_side=True) if context else request as peer:
                    Handler(peer, address, self)

    server = Server(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
