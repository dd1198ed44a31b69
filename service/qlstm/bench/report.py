"""From the processes' tallies to the figures."""

from dataclasses import dataclass

import numpy as np

from qlstm.bench.check import Check
from qlstm.bench.load import Load
from qlstm.bench.tally import Tally

BUSY = 0.9  # A load process that uses more of a core may be what limits the figures.


@dataclass(frozen=True)
class Report:
    load: Load
    steps: int
    steps_per_second: float
    frames_per_second: float
    p50_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    missed_steps: int
    refused_sessions: int
    ended_sessions: int
    errors: int
    first_error: str | None
    generator_busy: float
    generator_cores: float
    check: Check
    detector_p99_ms: float | None = None  # In the sampled calls, behind a filter

    @classmethod
    def of(cls, load: Load, tallies: list[Tally], check: Check) -> "Report":
        delays = np.concatenate([tally.delays_ms for tally in tallies])
        counts = np.concatenate([tally.delay_counts for tally in tallies])
        p50 = p99 = worst = None
        if len(delays):
            p50, p99, worst = np.percentile(delays, [50, 99, 100], weights=counts, method="inverted_cdf").tolist()
        steps = sum(tally.steps for tally in tallies)
        heard = [delay for tally in tallies for delay in tally.detector_delays]
        return cls(
            load=load,
            steps=steps,
            steps_per_second=steps / load.seconds,
            frames_per_second=sum(tally.frames for tally in tallies) / load.seconds,
            p50_ms=p50,
            p99_ms=p99,
            max_ms=worst,
            missed_steps=sum(tally.missed for tally in tallies),
            refused_sessions=sum(tally.refused for tally in tallies),
            ended_sessions=sum(tally.ended for tally in tallies),
            errors=sum(tally.errors for tally in tallies),
            first_error=next((tally.first_error for tally in tallies if tally.errors), None),
            generator_busy=max(tally.busy for tally in tallies),
            generator_cores=sum(tally.busy for tally in tallies),
            check=check,
            detector_p99_ms=1000 * float(np.percentile(heard, 99)) if heard else None,
        )

    @property
    def passed(self) -> bool:
        return self.check.passed and not self.errors

    def __str__(self) -> str:
        load, check = self.load, self.check
        counts_chunks = load.chunks and not (check.of_tokens and load.transport == "call")
        pace = "flat out"
        if load.period is not None:
            pace = f"{'a chunk' if load.chunks else 'a step'} every {1000 * load.period:g} ms"
        compared = f"steps differ from /infer by at most {check.largest_difference:g} (allowed: {check.tolerance:g})"
        if load.transport == "call":
            compared = f"replies differ from POST /v1/audio by {check.largest_difference:.1%} of what is allowed"
        if check.of_tokens:
            what = "words, against POST /v1/audio" if load.transport == "call" else "steps' tokens, against /infer"
            compared = f"{what}; {check.largest_difference:.2%} differ (allowed: {check.tolerance:.0%})"
        lines = [
            f"{load.model}: {load.sessions:,} sessions, {load.transport}, {pace}, for {load.seconds:g} s",
            f"steps/s    {self.steps_per_second:,.0f}" + f", in {self.frames_per_second:,.0f} chunks" * counts_chunks,
            "latency    unknown: no stream had a step due after the warm-up and lasted to the end"
            if self.p50_ms is None
            else f"latency    p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms, max {self.max_ms:.2f} ms",
            f"outputs    {'right' if check.passed else 'WRONG'}: {check.steps:,} {compared}"
            + f"; {check.out_of_step} sessions lost or doubled a step" * bool(check.out_of_step),
            f"generator  {self.generator_busy:.0%} of a core" + "; add --processes" * (self.generator_busy > BUSY),
        ]
        if check.of_tokens and load.transport == "call":
            lines.append(f"text       {self.frames_per_second:,.0f} events a second, which the latency is of")
        if self.detector_p99_ms is not None:
            lines.append(f"detector   p99 {self.detector_p99_ms:.2f} ms, in the calls that were checked")
        if self.refused_sessions:
            lines.append(f"refused    {self.refused_sessions:,} sessions, since the server was at its capacity")
        if self.ended_sessions:
            lines.append(f"ended      {self.ended_sessions:,} sessions, for capacity; the figures are of the rest")
        if self.missed_steps:
            lines.append(f"missed     {self.missed_steps:,} were due and never answered")
        if self.errors:
            lines.append(f"errors     {self.errors:,}; the first: {self.first_error}")
        return "\n".join(lines)
