"""Prometheus metrics: those that both services have, and how processes add theirs up."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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


def exposition(collect: Callable[[], Iterable[Metric]]) -> str:
    class Current(Collector):
        def collect(self) -> Iterable[Metric]:
            return collect()

    registry = CollectorRegistry()
    registry.register(Current())
    return generate_latest(registry).decode()
