"""From the processes' tallies to the figures."""

from dataclasses import dataclass

import numpy as np

from qlstm.bench.load import Load, Tally, Window

BUSY = 0.9  # A load process that uses more of a core may be what limits the figures.


@dataclass(frozen=True)
class Check:
    steps: int
    largest_difference: float
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class Report:
    load: Load
    steps: int
    steps_per_second: float
    p50_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    missed_steps: int
    generator_busy: float
    check: Check

    @classmethod
    def of(cls, load: Load, window: Window, tallies: list[Tally], check: Check) -> "Report":
        answers = np.array([answer for tally in tallies for answer in tally.answers]).reshape(-1, 3)
        steps = int(answers[(answers[:, 1] >= window.measured) & (answers[:, 1] < window.end), 2].sum())
        # Leaving out the steps that were never sent would hide the worst delays.
        missed = np.array([(due, window.end, n) for tally in tallies for due, n in tally.missed]).reshape(-1, 3)
        timed = np.concatenate([answers, missed])
        due, answered, counts = timed[timed[:, 0] >= window.measured].T
        p50 = p99 = worst = None
        if len(due):
            delays = 1000 * (answered - due)
            p50, p99, worst = np.percentile(delays, [50, 99, 100], weights=counts, method="inverted_cdf").tolist()
        busy = max(tally.busy for tally in tallies)
        return cls(load, steps, steps / load.seconds, p50, p99, worst, int(missed[:, 2].sum()), busy, check)

    def __str__(self) -> str:
        load, check = self.load, self.check
        pace = "flat out" if load.period is None else f"a step every {1000 * load.period:g} ms"
        lines = [
            f"{load.model}: {load.sessions:,} sessions, {load.transport}, {pace}, for {load.seconds:g} s",
            f"steps/s    {self.steps_per_second:,.0f}",
            "latency    unknown: no step fell due after the warm-up"
            if self.p50_ms is None
            else f"latency    p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms, max {self.max_ms:.2f} ms",
            f"outputs    {'right' if check.passed else 'WRONG'}: {check.steps:,} steps differ from /infer by at most "
            f"{check.largest_difference:g} (allowed: {check.tolerance:g})",
            f"generator  {self.generator_busy:.0%} of a core" + "; add --processes" * (self.generator_busy > BUSY),
        ]
        if self.missed_steps:
            lines.append(f"missed     {self.missed_steps:,} steps were due and still unsent at the end")
        return "\n".join(lines)
