"""The time that requests and frames which run a model spend in the server."""

from bisect import bisect_left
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


class ServerSeconds(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self.requests, self.frames = Durations(), Durations()
        registry.register(self)

    def collect(self) -> list[Metric]:
        meaning = "From the arrival of a request or frame that runs a model to its reply"
        family = HistogramMetricFamily("qlstm_server_seconds", meaning, labels=["kind"])
        bounds = [*map(floatToGoString, SECONDS), "+Inf"]
        for kind, durations in (("request", self.requests), ("frame", self.frames)):
            family.add_metric([kind], list(zip(bounds, accumulate(durations.counts), strict=True)), durations.total)
        return [family]
