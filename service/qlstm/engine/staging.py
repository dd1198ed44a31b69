"""The host memory in which a batch's input and output wait, and their copies to and from the device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from qlstm.engine import host_memory
from qlstm.engine.families import round_up
from qlstm.model import Array

if TYPE_CHECKING:
    from qlstm.engine.runner import Runner

# From this size on, it is quicker to copy between a caller's array and the device than to go through staging memory.
_UNSTAGED_BYTES = 256 << 10

_Unstaged = list[tuple[int, Array]]  # Callers' arrays, each with its place in the staging memory, in rising order


def header_bytes(size: int) -> int:
    """Pads a header so that the data after it is aligned. The input's has row numbers, and the output's has flags."""
    return round_up(size, 256)


class Staging:
    """One direction of a slot: host memory, and the device's copy of it for batches that need one."""

    def __init__(self, runner: "Runner", size: int) -> None:
        self.host = host_memory.allocate(runner.queue, size)
        self.device = self.host.buffer if runner.device.shares_memory else runner.device.buffer(runner.queue, size)


class StagingSlot:
    """Staging for batches of up to `work` steps in all."""

    def __init__(self, runner: "Runner", work: int) -> None:
        self.work = work
        self.upload = Staging(
            runner, header_bytes(8 * min(work, runner.max_sessions)) + round_up(work * runner.input.nbytes, 16)
        )
        self.download = Staging(runner, runner.output_offset + work * runner.output.nbytes)
        self.download.host.bytes[: runner.output_offset] = 0
        self.taken = False


class Transfer:
    """The part of a `Staging` that one batch uses. Callers' arrays may take the place of some of its host memory."""

    def __init__(self, staging: Staging, start: int, stop: int) -> None:
        self.bytes, self._device, self._start = staging.host.bytes[start:stop], staging.device, start
        self.size = stop - start
        self.unstaged: _Unstaged = []
        self._copies: list[cl.Event] = []  # pyopencl waits for a copy when its event is dropped.

    def take(self, place: int, values: Array, staged: Array) -> bool:
        """Returns True if `values` stands in for `staged[place:]` until `clear`. `staged` is the end of the bytes."""
        # The array must be contiguous, since a driver may copy separate rows one by one.
        if values.nbytes < _UNSTAGED_BYTES or values.dtype != staged.dtype or not values.flags.c_contiguous:
            return False
        self.unstaged.append((self.size - staged.nbytes + place * staged.strides[0], values))
        return True

    def to_device(self, queue: cl.CommandQueue, start: int, stop: int) -> cl.Event:
        for place, values in _pieces(self.bytes, self.unstaged, start, stop):
            copy = cl.enqueue_copy(queue, self._device, values, dst_offset=self._start + place, is_blocking=False)
            self._copies.append(copy)
        return copy

    def to_host(self, queue: cl.CommandQueue, start: int, stop: int, after: list[cl.Event] | None = None) -> cl.Event:
        for place, values in _pieces(self.bytes, self.unstaged, start, stop):
            offset = self._start + place
            copy = cl.enqueue_copy(queue, values, self._device, src_offset=offset, wait_for=after, is_blocking=False)
            self._copies.append(copy)
        return copy

    def clear(self) -> None:
        if self._copies or self.unstaged:
            self._copies, self.unstaged = [], []


def _pieces(staged: Array, unstaged: _Unstaged, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """The callers' arrays, and the staging memory between them, from byte `start` to `stop`."""
    for place, values in unstaged:
        if start < (end := min(place, stop)):
            yield start, staged[start:end]
            start = end
        if start < (end := min(place + values.nbytes, stop)):
            yield start, values.reshape(-1).view(np.uint8)[start - place : end - place]
            start = end
    if start < stop:
        yield start, staged[start:stop]
