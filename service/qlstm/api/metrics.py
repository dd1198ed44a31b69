"""Merges the metrics of several processes."""

import pickle
from collections.abc import Iterable
from itertools import chain

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

_RISING = ("counter", "histogram")
_NOT_SUMMED = ("_created", "process_start_time_seconds", "process_max_fds")  # The first process's value stands.


def packed(families: Iterable[Metric]) -> bytes:
    return pickle.dumps(list(families))


def add_up(processes: Iterable[bytes]) -> list[Metric]:
    """Sums the samples that have the same name and labels."""
    totals: dict[str, Metric] = {}
    places: dict[tuple[str, frozenset[tuple[str, str]]], int] = {}
    for family in chain.from_iterable(map(pickle.loads, processes)):
        total = totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            place = places.setdefault((sample.name, frozenset(sample.labels.items())), len(total.samples))
            if place == len(total.samples):
                total.samples.append(sample)
            elif not sample.name.endswith(_NOT_SUMMED):
                total.samples[place] = sample._replace(value=total.samples[place].value + sample.value)
    return list(totals.values())


def lasting(processes: Iterable[bytes]) -> bytes:
    """Sums the counters and histograms of processes that have ended, so that the totals never fall."""
    return packed(family for family in add_up(processes) if family.type in _RISING)


def as_text(processes: Iterable[bytes]) -> bytes:
    return generate_latest(_Summed(processes))


class _Summed(Collector):
    def __init__(self, processes: Iterable[bytes]) -> None:
        self._families = add_up(processes)

    def collect(self) -> list[Metric]:
        return self._families
