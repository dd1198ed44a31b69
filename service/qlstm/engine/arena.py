"""Shares memory among values that are not needed at the same time."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from qlstm.engine.families import round_up
from qlstm.engine.operation import Launcher

ALIGNMENT = 64  # The widest vector has this many bytes.

Key = TypeVar("Key", bound=Hashable)


def plan_places(stages: Sequence[Iterable[Key]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Returns each value's offset and the total size. A value lives from the first stage that uses it to the last."""
    last_stage = {key: stage for stage, keys in enumerate(stages) for key in keys}
    places: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last stage
    total = 0
    for stage, keys in enumerate(stages):
        live = [span for span in live if span[2] >= stage]
        for key in keys:
            if key in places or key not in sizes:
                continue
            start, size = 0, round_up(sizes[key], ALIGNMENT)
            for taken, end, _ in sorted(live):
                if start + size <= taken:
                    break
                start = end
            places[key], total = start, max(total, start + size)
            live.append((start, start + size, last_stage[key]))
    return places, total


class Route(NamedTuple):
    """Where an operation's data lie in the arena, as bytes for one step. A batch multiplies them by its steps."""

    reads: int | None = None  # None means the model's input.
    writes: int | None = None  # None means the model's output.
    between: int = 0  # One of its launches passes values to the next here.

    def shared_by(self, launches: int) -> list["Route"]:
        return [Route(*ends) for ends in pairwise([self.reads, *[self.between] * (launches - 1), self.writes])]


class NarrowTypes(NamedTuple):
    """The type that may take the place of float32 at each end: "int16" for PCM, "float16", or None."""

    input: str | None = None
    output: str | None = None


class SequencePlan(NamedTuple):
    """A model's second schedule, in which only what is on a loop waits for the step before."""

    routed: Sequence[tuple[Launcher, Route]]  # Its tiled operations are those of the first schedule.
    min_steps: int
    max_sessions: float = math.inf

    def takes(self, sessions: int, steps: int) -> bool:
        return steps >= self.min_steps and sessions <= self.max_sessions


class ArenaPlan(NamedTuple):
    routes: Sequence[Route] = (Route(),)  # one for each operation
    bytes_per_step: int = 0
    rounds: range = range(1)  # The operations run once for each. With a window, these are steps of it.
    narrow: NarrowTypes = NarrowTypes()
    chain: Launcher | None = None  # It replaces all operations for each batch that it has a plan for.
    chain_takes_all_steps: bool = False  # It has one for every batch of single steps.
    counters: int = 0  # The number of kernels that count clipped values
    sequences: SequencePlan | None = None
