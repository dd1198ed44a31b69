"""Kept answers are stored in parts, so that a long one can be written ahead while other commits go on."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple
from zlib import crc32

from qlstm.sessions.store.checksums import checksum
from qlstm.sessions.store.interface import PART_BYTES, PARTIAL_ANSWER_SECONDS, memory_identity
from qlstm.sessions.store.sqlite_tables import Change, Table


class Answer(NamedTuple):
    row: int  # The row of its first part
    size: int
    checksum: int

    @property
    def rows(self) -> range:
        return range(self.row, self.row - (-self.size // PART_BYTES))


@dataclass(slots=True)
class PartialAnswer:
    """An answer whose first parts are in the file."""

    data: bytes | memoryview  # This reference keeps another answer from getting the same address.
    row: int
    written: int = 0
    checksum: int = 0
    touched: float = 0

    def next_part(self) -> Change:
        return Table.ANSWERS, self.row + self.written // PART_BYTES, self.data[self.written : self.written + PART_BYTES]

    def advance(self) -> None:
        part = self.data[self.written : self.written + PART_BYTES]
        self.written, self.checksum = self.written + len(part), crc32(part, self.checksum)
        self.touched = time.monotonic()


class Answers:
    def __init__(self, new_rows: Callable[[int], int]) -> None:
        self._new_rows = new_rows
        self.kept: OrderedDict[str, Answer] = OrderedDict()  # By key, oldest first
        self.size = 0
        self.loose: list[int] = []  # Rows that no head or partial answer has, which the next sweep deletes
        self._partials: dict[tuple[int, int], PartialAnswer] = {}

    def partial(self, data: bytes | memoryview) -> PartialAnswer:
        if (identity := memory_identity(data)) not in self._partials:
            self._partials[identity] = PartialAnswer(data, self._new_rows(-(-len(data) // PART_BYTES)))
        return self._partials[identity]

    def finish(self, data: bytes | memoryview) -> tuple[Answer, list[Change]]:
        """The answer as a commit will leave it, and the parts that the commit must still write."""
        partial = self._partials.pop(memory_identity(data), None) if self._partials else None
        partial = partial or PartialAnswer(data, self._new_rows(-(-len(data) // PART_BYTES)))
        self.loose += Answer(partial.row, partial.written, 0).rows  # `keep` takes these off the list again.
        answer = Answer(partial.row, len(data), checksum(data[partial.written :], partial.checksum))
        starts = range(partial.written, len(data), PART_BYTES)
        return answer, [(Table.ANSWERS, partial.row + at // PART_BYTES, data[at : at + PART_BYTES]) for at in starts]

    def keep(self, key: str, answer: Answer) -> None:
        self.kept[key] = answer
        self.size += answer.size
        if self.loose:
            rows = answer.rows
            self.loose = [row for row in self.loose if row not in rows]

    def forget(self, key: str) -> None:
        if answer := self.kept.pop(key, None):
            self.size -= answer.size

    def deletions(self, keys: Collection[str]) -> Iterator[Change]:
        return ((Table.ANSWERS, row, None) for key in keys if key in self.kept for row in self.kept[key].rows)

    def surplus(self, new: dict[str, bytes], replaced: Collection[str], most_bytes: int) -> list[str]:
        """The keys whose answers must go, oldest first, for the others to be within the bound."""
        total = self.size + sum(map(len, new.values())) - sum(self.kept[key].size for key in replaced)
        staying = ((key, answer.size) for key, answer in self.kept.items() if key not in replaced)
        surplus = []
        for key, size in chain(staying, ((key, len(data)) for key, data in new.items())):
            if total <= most_bytes:
                break
            surplus.append(key)
            total -= size
        return surplus

    def drop_old_partials(self) -> None:
        for identity, partial in list(self._partials.items()):
            if partial.touched + PARTIAL_ANSWER_SECONDS <= time.monotonic():
                self.loose += Answer(partial.row, partial.written, 0).rows
                del self._partials[identity]
