"""Prometheus exposition of counters that are stored elsewhere."""

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, Metric


def build_labeled_counter(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    """Return a counter with one sample for each value of `label` in `counts`."""
    family = CounterMetricFamily(name, description, labels=[label])
    for label_value, count in counts.items():
        family.add_metric([label_value], count)
    return family


def render_metrics(*families: Metric) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
