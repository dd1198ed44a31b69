"""The time that requests and frames spend in the server."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from qlstm.sessions.metrics import SECONDS


class Durations:
    """For one event loop. Every frame is counted, and the locks of Prometheus's own histogram would slow them."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds


class LabelledDurations(Collector):
    def __init__(self, name: str, meaning: str, label: str, registry: CollectorRegistry) -> None:
        self._name, self._meaning, self._label = name, meaning, label
        self.of: defaultdict[str, Durations] = defaultdict(Durations)
        registry.register(self)

    def collect(self) -> list[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=[self._label])
        bounds = [*map(floatToGoString, SECONDS), "+Inf"]
        for value, durations in self.of.items():
            family.add_metric([value], list(zip(bounds, accumulate(durations.counts), strict=True)), durations.total)
        return [family]
