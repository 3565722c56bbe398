"""Figures for Prometheus. None is computed from records, so the process's memory is not here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"epsilo_{name}", meaning, value)


def gauges(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"epsilo_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def count_studies(states: Iterable[str], possible: Sequence[str]) -> Metric:
    counts = Counter(states)
    return gauges("studies", "Studies in each state.", "state", {s: counts[s] for s in possible})
