"""One set of metrics from those of several processes."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, generate_latest
from prometheus_client.registry import Collector

_RISING = ("counter", "histogram")
_NOT_SUMMED = ("_created", "process_start_time_seconds", "process_max_fds")  # The first process's value stands.


class WorkerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.running = Gauge("qlstm_workers", "Workers that take connections", registry=registry)
        self.deaths = Counter("qlstm_worker_deaths", "Workers that ended unasked", registry=registry)


def add_up(families: Iterable[Metric]) -> list[Metric]:
    """Sums the samples that have the same name and labels."""
    totals: dict[str, Metric] = {}
    places: dict[tuple[str, frozenset[tuple[str, str]]], int] = {}
    for family in families:
        total = totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            place = places.setdefault((sample.name, frozenset(sample.labels.items())), len(total.samples))
            if place == len(total.samples):
                total.samples.append(sample)
            elif not sample.name.endswith(_NOT_SUMMED):
                total.samples[place] = sample._replace(value=total.samples[place].value + sample.value)
    return list(totals.values())


def lasting(families: Iterable[Metric]) -> list[Metric]:
    """What still counts of a process that has ended."""
    return [family for family in families if family.type in _RISING]


def as_text(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Summed(families))


class _Summed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = add_up(families)

    def collect(self) -> list[Metric]:
        return self._families
