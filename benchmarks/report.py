"""Results, as the Markdown tables and the chart of docs/performance.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.timing import Timing


class Comparison(NamedTuple):
    ours: str
    theirs: str

    def __str__(self) -> str:
        return f"{self.ours} over {self.theirs}"


@dataclass
class Result:
    """One shape. Each contender has a timing, or the reason why it has none."""

    layer: str
    load: str
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    floor_us: float = 0.0  # of int8

    def speedup(self, comparison: Comparison) -> float | None:
        ours, theirs = (self.timings.get(name) for name in comparison)
        return theirs.median_us / ours.median_us if ours and theirs else None


def mean_speedup(results: Sequence[Result], comparison: Comparison) -> float | None:
    """The geometric mean over the shapes that have both. A failure leaves none, for the rest could flatter."""
    speedups = [speedup for result in results if (speedup := result.speedup(comparison))]
    failed = any(name in result.failures for result in results for name in comparison)
    return geometric_mean(speedups) if speedups and not failed else None


def times_head(contenders: Sequence[str]) -> str:
    return _head("Floor", *contenders)


def times_row(result: Result, contenders: Sequence[str]) -> str:
    times = {name: f"{timing.median_us:,.0f}" for name, timing in result.timings.items()}
    times |= dict.fromkeys(result.failures, "failed")
    return _line(result.layer, result.load, f"{result.floor_us:,.0f}", *(times.get(name, "") for name in contenders))


def speedup_table(results: Sequence[Result], comparisons: Sequence[Comparison]) -> str:
    rows = [_line(each.layer, each.load, *(_ratio(each.speedup(pair)) for pair in comparisons)) for each in results]
    means = _line("**Geometric mean**", "", *(_ratio(mean_speedup(results, pair)) for pair in comparisons))
    return "\n".join([_head(*map(str, comparisons)), *rows, means])


def draw_chart(results: Sequence[Result], comparisons: Sequence[Comparison], title: str, path: Path) -> None:
    """Bars that start at 1x, so that a lost shape points the other way."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qlstm", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 1.6 + 0.17 * len(results) * len(comparisons)), layout="constrained")
    height = 0.8 / len(comparisons)
    for index, pair in enumerate(comparisons):
        speedups = [result.speedup(pair) or 1 for result in results]
        places = [place + index * height for place in range(len(results))]
        bars = axes.barh(places, [speedup - 1 for speedup in speedups], height, left=1, label=str(pair))
        axes.bar_label(bars, [f"{speedup:.2f}" for speedup in speedups], padding=2, fontsize=8)
    middles = [place + 0.4 - height / 2 for place in range(len(results))]
    axes.set_yticks(middles, [f"{result.layer}, {result.load}" for result in results])
    axes.set(xscale="log", xlabel="Speed-up", title=title)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def _head(*figures: str) -> str:
    return _line("Inputs/cells/projection", "Sessions x steps", *figures) + "\n|---|---|" + "--:|" * len(figures)


def _ratio(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}x"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
