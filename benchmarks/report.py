"""Results, as the Markdown table of docs/performance.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from benchmarks.timing import Timing

ENGINE = "qlstm int8"


@dataclass
class Result:
    """One shape. Each contender has a timing, or the reason why it has none."""

    layer: str
    load: str
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def speedup(self, peer: str) -> float | None:
        if ENGINE in self.timings and peer in self.timings:
            return self.timings[peer].median_us / self.timings[ENGINE].median_us
        return None


def mean_speedup(results: Sequence[Result], peer: str) -> float | None:
    """The geometric mean over all shapes. One failure leaves none, for a mean over the rest could flatter."""
    speedups = [speedup for result in results if (speedup := result.speedup(peer))]
    return geometric_mean(speedups) if len(speedups) == len(results) else None


def table_head(peers: Sequence[str]) -> str:
    figures = [f"{name}, µs" for name in (ENGINE, *peers)] + [f"Speed-up over {peer}" for peer in peers]
    return _line("Inputs/cells/projection", "Sessions x steps", *figures) + "\n|---|---|" + "--:|" * len(figures)


def table_row(result: Result, peers: Sequence[str]) -> str:
    timings = [result.timings.get(name) for name in (ENGINE, *peers)]
    times = [f"{timing.median_us:,.0f}" if timing else "failed" for timing in timings]
    return _line(result.layer, result.load, *times, *(_ratio(result.speedup(peer)) for peer in peers))


def table_foot(results: Sequence[Result], peers: Sequence[str]) -> str:
    blanks = [""] * (2 + len(peers))
    return _line("**Geometric mean**", *blanks, *(_ratio(mean_speedup(results, peer)) for peer in peers))


def _ratio(speedup: float | None) -> str:
    return "none" if speedup is None else f"{speedup:.2f}x"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
