"""Records are stored in blocks. A block is an SQLite row that holds records of one commit, and never changes."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from qlstm.sessions.store import sqlite_rows as rows
from qlstm.sessions.store.sqlite_rows import Heads, Integers
from qlstm.sessions.store.sqlite_tables import Change, Table, Tables, batches

# A block is large enough that the cost per row hardly counts, and small enough to be read whole for one record.
BLOCK_BYTES = 64 << 10
_FEW_HEADS = 256


class Blocks:
    """Which blocks there are, and how much of each is still needed.

    A record counts a byte more than its size, so that an empty one keeps its block too.
    """

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.live: dict[int, int] = {}  # The bytes of each that heads still point to
        self.total_size = self.total_live = 0

    def add(self, sizes: dict[int, int]) -> None:
        self.sizes |= sizes
        self.live |= sizes
        self.total_size += (total := sum(sizes.values()))
        self.total_live += total

    def emptied(self, freed: dict[int, int]) -> list[int]:
        live = self.live
        return [block for block, size in freed.items() if live[block] == size]

    def free(self, freed: dict[int, int]) -> None:
        live = self.live
        self.total_live -= sum(freed.values())
        for block, size in freed.items():
            live[block] -= size
            if not live[block]:
                del live[block]
                self.total_size -= self.sizes.pop(block)

    def sparsest(self, most_bytes: int) -> list[int]:
        """The blocks that are more than half waste, the emptiest first, up to a total size."""
        sizes = self.sizes
        sparse = sorted((live / sizes[block], block) for block, live in self.live.items() if 2 * live < sizes[block])
        count = bisect_right(list(accumulate(sizes[block] for _, block in sparse)), most_bytes)
        return [block for _, block in sparse[: max(count, 1)]]


def live_bytes(heads: Heads) -> dict[int, int]:
    """How much of each block these heads point to."""
    blocks, sizes = heads["block"], heads["size"].astype(np.int64) + 1
    if len(heads) > _FEW_HEADS:  # A checkpoint's neighbours mostly share a block, so they are added up first.
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        blocks, sizes = blocks[starts], np.add.reduceat(sizes, starts)
    totals: dict[int, int] = {}
    for block, size in zip(blocks.tolist(), sizes.tolist(), strict=True):
        totals[block] = totals.get(block, 0) + size
    totals.pop(0, None)
    return totals


def pack(
    data: Sequence[bytes], places: Integers, heads: Heads, new_row: Callable[[], int]
) -> tuple[list[Change], dict[int, int]]:
    """Puts records into new blocks, and notes in their heads where. Also gives the blocks' sizes."""
    sizes = list(map(len, data))
    offsets, members = [0, *accumulate(sizes)], places.astype("<u4").tobytes()
    changes: list[Change] = []
    blocks: dict[int, int] = {}
    counts, bases, start = [], [], 0
    while start < len(data):
        stop = max(bisect_right(offsets, offsets[start] + BLOCK_BYTES, start) - 1, start + 1)
        block, size = new_row(), offsets[stop] - offsets[start] + stop - start
        changes.append((Table.BLOCKS, block, b"".join(data[start:stop])))
        changes.append(rows.put_members(block, size, members[4 * start : 4 * stop]))
        blocks[block] = size
        counts.append(stop - start)
        bases.append(offsets[start])
        start = stop
    if data:
        heads["block"], heads["size"] = np.repeat(list(blocks), counts), sizes
        heads["offset"] = np.array(offsets[:-1]) - np.repeat(bases, counts)
    return changes, blocks


def drop(block: int) -> list[Change]:
    return [(Table.BLOCKS, block, None), (Table.MEMBERS, block, None)]


def read(tables: Tables, blocks: Blocks, heads: Heads) -> Iterator[tuple[int, bytes]]:
    """The index of each head whose block can be read, and the bytes that it points to. Nothing is checked."""
    wanted: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index, (block, offset, size) in enumerate(heads[["block", "offset", "size"]].tolist()):
        if block:
            wanted[block].append((index, offset, offset + size))
    for batch in batches((block, blocks.sizes[block]) for block in wanted):
        for block, value in tables.read(Table.BLOCKS, ((block, 0) for block in batch)).items():
            yield from ((index, value[start:stop]) for index, start, stop in wanted.get(block, ()))
