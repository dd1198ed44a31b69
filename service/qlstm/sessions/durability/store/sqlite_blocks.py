"""Records lie in blocks: rows that hold those of one commit side by side, and never change."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qlstm.sessions.durability.store import sqlite_rows as rows
from qlstm.sessions.durability.store.sqlite_rows import Heads, Integers
from qlstm.sessions.durability.store.sqlite_tables import Change, Table, Tables, batches

# Large enough that a row's cost hardly counts, and small enough to be read whole for one record.
BLOCK_BYTES = 64 << 10


class Usage(NamedTuple):
    """Each record counts a byte more than its size, so that an empty one keeps its block too."""

    size: int
    live: int  # Of the records that heads still point to


class Blocks:
    """Which blocks there are, and how much of each is still needed."""

    def __init__(self) -> None:
        self.usage: dict[int, Usage] = {}
        self.size = self.live = 0

    def without(self, heads: Heads) -> dict[int, Usage]:
        """The usage of these heads' blocks once their records are gone."""
        return {
            block: Usage(self.usage[block].size, self.usage[block].live - freed)
            for block, freed in live_bytes(heads).items()
        }

    def update(self, changed: dict[int, Usage]) -> None:
        for block, usage in changed.items():
            size, live = self.usage.pop(block, (0, 0))
            self.size, self.live = self.size - size, self.live - live
            if usage.live:
                self.usage[block] = usage
                self.size, self.live = self.size + usage.size, self.live + usage.live

    def sparsest(self, most_bytes: int) -> list[int]:
        """Of the blocks that are more than half waste, those with the most, up to a size."""
        sparse = sorted((live / size, block, size) for block, (size, live) in self.usage.items() if 2 * live < size)
        count = bisect_right(list(accumulate(size for *_, size in sparse)), most_bytes)
        return [block for _, block, _ in sparse[: max(count, 1)]]


def live_bytes(heads: Heads) -> dict[int, int]:
    """How much of each block these heads point to."""
    blocks = heads["block"]
    if not len(blocks):
        return {}
    # Neighbours mostly share a block, so they are added up before any Python runs.
    starts = np.concatenate([[0], np.flatnonzero(blocks[1:] != blocks[:-1]) + 1])
    sums = np.add.reduceat(heads["size"].astype(np.int64) + 1, starts)
    totals: dict[int, int] = defaultdict(int)
    for block, size in zip(blocks[starts].tolist(), sums.tolist(), strict=True):
        totals[block] += size
    totals.pop(0, None)
    return totals


def pack(
    data: Sequence[bytes], places: Integers, heads: Heads, new_row: Callable[[], int]
) -> tuple[list[Change], dict[int, Usage]]:
    """Puts records into new blocks, and notes in their heads where."""
    sizes = list(map(len, data))
    offsets, members = [0, *accumulate(sizes)], places.astype("<u4").tobytes()
    changes: list[Change] = []
    usage: dict[int, Usage] = {}
    counts, bases, start = [], [], 0
    while start < len(data):
        stop = max(bisect_right(offsets, offsets[start] + BLOCK_BYTES, start) - 1, start + 1)
        block, size = new_row(), offsets[stop] - offsets[start] + stop - start
        changes.append((Table.BLOCKS, block, b"".join(data[start:stop])))
        changes.append(rows.put_members(block, size, members[4 * start : 4 * stop]))
        usage[block] = Usage(size, size)
        counts.append(stop - start)
        bases.append(offsets[start])
        start = stop
    if data:
        heads["block"], heads["size"] = np.repeat(list(usage), counts), sizes
        heads["offset"] = np.array(offsets[:-1]) - np.repeat(bases, counts)
    return changes, usage


def drop(block: int) -> list[Change]:
    return [(Table.BLOCKS, block, None), (Table.MEMBERS, block, None)]


def read(tables: Tables, blocks: Blocks, heads: Heads) -> Iterator[tuple[int, bytes]]:
    """The index of each head whose block can be read, and the bytes that it points to. Nothing is checked."""
    wanted: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index, (block, offset, size) in enumerate(heads[["block", "offset", "size"]].tolist()):
        if block:
            wanted[block].append((index, offset, offset + size))
    for batch in batches((block, blocks.usage[block].size) for block in wanted):
        for block, value in tables.read(Table.BLOCKS, ((block, 0) for block in batch)).items():
            yield from ((index, value[start:stop]) for index, start, stop in wanted.get(block, ()))
