"""Keeps each session's last answer for a repeat of its request. 16-bit answers are widened only when they are read."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.model import Signal
from qlstm.sessions.chunks import with_rows
from qlstm.sessions.inputs import as_type


class LastOutputs:
    """For each row of a pool, the output of the single step that wrote it."""

    def __init__(self, signal: Signal, narrow_type: str | None, rows: int) -> None:
        self._size, self._narrow_type = signal.size, np.dtype(narrow_type)
        self._values, self._is_narrow = np.zeros((rows, signal.size), signal.dtype), np.zeros(rows, bool)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def reserve(self, rows: int) -> None:
        """Raises PoolFull."""
        self._values, self._is_narrow = with_rows(self._values, rows), with_rows(self._is_narrow, rows)

    def write(self, rows: NDArray[np.int32], outputs: NDArray[Any]) -> None:
        self._is_narrow[rows] = outputs.dtype != self._values.dtype
        whole = f"V{self._size * outputs.itemsize}"  # NumPy moves a row several times faster as a single value.
        self._values.view(whole)[:, 0][rows] = np.ascontiguousarray(outputs).view(whole).reshape(-1)

    def read(self, rows: NDArray[np.int32]) -> NDArray[Any]:
        outputs = self._values[rows]
        if np.count_nonzero(is_narrow := self._is_narrow[rows]):
            outputs[is_narrow] = as_type(outputs.view(self._narrow_type)[is_narrow, : self._size], np.float32)
        return outputs


@dataclass(slots=True)
class _Block:
    output: NDArray[Any]
    users: int


def _is_mapped(array: NDArray[Any]) -> bool:
    """Whether the array lies in memory that NumPy did not allocate, such as a worker's shared memory."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return not owner.flags.owndata


class KeptAnswers:
    """Holds the `[B,T,O]` output of a request until its sessions have moved on. Past the limit, the oldest go."""

    def __init__(self, slots: int, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._blocks: OrderedDict[int, _Block] = OrderedDict()
        self._block = np.zeros(slots, np.int64)  # 0 means that the slot has no answer.
        self._index = np.zeros(slots, np.int64)
        self._last_block = self._settled = self._settling = 0
        self.bytes = 0

    def keep(self, slots: NDArray[np.int64], output: NDArray[Any]) -> None:
        if output.nbytes > self._max_bytes:
            return
        while self.bytes + output.nbytes > self._max_bytes:
            self._drop(next(iter(self._blocks)))
        self._last_block += 1
        self._blocks[self._last_block] = _Block(output, len(slots))
        self._block[slots] = self._last_block
        self._index[slots] = np.arange(len(slots))
        self.bytes += output.nbytes

    def settle(self) -> None:
        """Copies answers out of a worker's shared memory if they were already here at the last call.

        Otherwise the answers of idle sessions would fill that memory.
        """
        for number in reversed(self._blocks):
            if number <= self._settled:
                break
            if number <= self._settling and _is_mapped((block := self._blocks[number]).output):
                block.output = block.output.copy()
        self._settled, self._settling = self._settling, self._last_block

    def forget(self, slots: NDArray[np.int64]) -> None:
        if not self._blocks:  # The numbers of dropped blocks are never used again.
            return
        numbers = self._block[slots]
        if not np.count_nonzero(numbers):
            return
        self._block[slots] = 0
        if np.count_nonzero(numbers != numbers[0]):
            distinct, counts = (each.tolist() for each in np.unique(numbers, return_counts=True))
        else:
            distinct, counts = [numbers.item(0)], [len(numbers)]
        for number, users in zip(distinct, counts, strict=True):
            if block := self._blocks.get(number):
                block.users -= users
                if not block.users:
                    self._drop(number)

    def recall(self, slots: NDArray[np.int64], output: NDArray[Any], places: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Puts each slot's answer at the start of its place in `output`, and tells which ones were still kept."""
        numbers = self._block[slots]
        found = np.zeros(len(slots), bool)
        for number in set(numbers.tolist()):
            if block := self._blocks.get(number):
                members = np.flatnonzero(numbers == number)
                kept = block.output[self._index[slots[members]]]
                output[places[members], : block.output.shape[1]] = as_type(kept, output.dtype)
                found[members] = True
        return found

    def of(self, slot: int, dtype: str) -> NDArray[Any] | None:
        """One session's answer. It is copied if a view would keep other sessions' answers in memory."""
        if (block := self._blocks.get(self._block.item(slot))) is None:
            return None
        answer = block.output[self._index[slot]]
        return as_type(answer.copy() if len(block.output) > 1 else answer, dtype)

    def _drop(self, number: int) -> None:
        self.bytes -= self._blocks.pop(number).output.nbytes
