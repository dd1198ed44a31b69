"""Shares memory among values that are not needed at the same time."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from qlstm.engine.families import round_up
from qlstm.engine.operation import Launcher

ALIGNMENT = 64  # bytes, of the widest vector

Key = TypeVar("Key", bound=Hashable)


def plan_places(turns: Sequence[Iterable[Key]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """The offset of each value of `sizes`, and the bytes for all. A value lives from its first turn to its last."""
    last_turn = {key: turn for turn, keys in enumerate(turns) for key in keys}
    places: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last turn
    total = 0
    for turn, keys in enumerate(turns):
        live = [span for span in live if span[2] >= turn]
        for key in keys:
            if key in places or key not in sizes:
                continue
            start, size = 0, round_up(sizes[key], ALIGNMENT)
            for taken, end, _ in sorted(live):
                if start + size <= taken:
                    break
                start = end
            places[key], total = start, max(total, start + size)
            live.append((start, start + size, last_turn[key]))
    return places, total


class Route(NamedTuple):
    """Where an operation's data lie in the arena, as bytes for one step. A batch multiplies them by its steps."""

    reads: int | None = None  # None is the model's input
    writes: int | None = None  # None is the model's output
    between: int = 0  # for what one of its launches passes to the next

    def shared_by(self, launches: int) -> list["Route"]:
        return [Route(*ends) for ends in pairwise([self.reads, *[self.between] * (launches - 1), self.writes])]


class NarrowTypes(NamedTuple):
    """The type that may take the place of float32 at each end: "int16" for PCM, "float16", or None."""

    input: str | None = None
    output: str | None = None


class Layout(NamedTuple):
    routes: Sequence[Route] = (Route(),)  # one for each operation
    bytes_per_step: int = 0
    rounds: range = range(1)  # The operations run once for each. With a window, these are steps of it.
    narrow: NarrowTypes = NarrowTypes()
    # Takes the place of all operations, for single steps and whatever else it has a plan for
    chain: Launcher | None = None
    counters: int = 0  # kernels that count clipped values
