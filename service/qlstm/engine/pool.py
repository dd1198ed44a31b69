"""The state pool: one device buffer for a model, in which a session is a row."""

import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine import host_memory
from qlstm.engine.device import Device, device_errors
from qlstm.engine.families import ROW_PADDING, round_up
from qlstm.engine.operation import StatePlace, item_group_size, item_groups
from qlstm.engine.source import program_source
from qlstm.errors import DeviceError, PoolFull
from qlstm.model import Array, Model

# This row always holds the fresh state. A new session names it as its source, so no row ever needs clearing.
FRESH_ROW = 0
_FIRST_BYTES = 64 << 10
_TRANSFER_BYTES = 4 << 20


class RowLayout:
    """A row holds the model's state vectors in order, each padded so that kernels can move whole tiles."""

    def __init__(self, model: Model) -> None:
        # Slices of a row and of the unpadded state that hold the same bytes.
        self.spans: list[tuple[slice, slice]] = []
        offsets: list[dict[str, int]] = []
        padded = packed = 0
        for vectors in model.fresh_vectors():
            offsets.append({})
            for name, vector in vectors.items():
                offsets[-1][name] = padded
                starts = padded, packed
                if self.spans and self.spans[-1][0].stop == padded:  # No padding lies between, so one copy takes both.
                    starts = tuple(span.start for span in self.spans.pop())
                self.spans.append((slice(starts[0], padded + vector.nbytes), slice(starts[1], packed + vector.nbytes)))
                padded += round_up(vector.size, ROW_PADDING) * vector.itemsize
                packed += vector.nbytes
        self.row_bytes = max(padded, 16)
        self.places = [StatePlace(self.row_bytes, layer_offsets) for layer_offsets in offsets]


class _Transfer(NamedTuple):
    """The buffers through which rows pass between the pool and the host."""

    host: Array
    dense: cl.Buffer  # This is the host's memory itself if kernels can use that.
    host_numbers: Array
    row_numbers: cl.Buffer

    @property
    def is_full_size(self) -> bool:
        return self.host.nbytes + len(self.host[0]) > _TRANSFER_BYTES


class StatePool:
    """The pool starts small and grows as rows are taken, up to `capacity` or the device's largest buffer.

    Growing replaces `buffer`, behind the batches launched so far. `rows` is the highest row that it holds now.
    """

    def __init__(self, device: Device, queue: cl.CommandQueue, model: Model, capacity: int) -> None:
        self.layout = RowLayout(model)
        self._device, self._queue, self._state_bytes = device, queue, model.state_bytes
        row_bytes = self.layout.row_bytes
        self.capacity = self._ceiling = min(capacity, device.largest_buffer // row_bytes - 1)
        if self.capacity < min(capacity, 2):
            raise DeviceError(
                f"a session's state of {row_bytes} bytes does not fit {device.info.name}; "
                f"expected at most {device.largest_buffer // 3}"
            )
        self.rows = min(self.capacity, _FIRST_BYTES // row_bytes)
        self.used = 0
        self.buffer = device.buffer(queue, (self.rows + 1) * row_bytes)
        self._transfer = self._transfer_for(self.rows)
        self._in_place = self._mapped(self.buffer)
        self._reading_queue = device.queue() if device.reaches_host else queue

        self._lock = threading.Lock()
        self._free_rows = np.arange(self.rows, 0, -1, dtype=np.int32)  # a stack; the first `rows - used` are free
        self._taken = np.zeros(self.rows + 1, bool)

        self._group_size = item_group_size(device, max(row_bytes // 64, 1))
        source = program_source(["pool"], {"GROUP_SIZE": self._group_size})
        self._move_rows = device.kernel(source, "move_rows", self._group_size)
        self._move_rows.set_scalar_arg_dtypes([None, None, None, np.uint32, np.uint32, np.uint32])
        self.write(np.array([FRESH_ROW]), model.fresh_state()[None])

    @property
    def free(self) -> int:
        """This includes the rows that the pool can still grow by, unless the device refused its last growth."""
        return self._ceiling - self.used

    def allocate(self, count: int) -> Array:
        with self._lock:
            if self.used + count > self.rows:
                self._grow(self.used + count)
            self.used += count
            rows = self._free_rows[self.rows - self.used :][:count].copy()
            self._taken[rows] = True
        return rows

    def _grow(self, needed: int) -> None:
        if needed <= self.capacity:
            # A device that cannot double the pool may still have room for a little more.
            for rows in (2 * self.rows, self.rows + self.rows // 8):
                with suppress(cl.Error, DeviceError, MemoryError):
                    self._resize(min(max(rows, needed), self.capacity))
                    self._ceiling = self.capacity
                    return
            self._ceiling = self.rows
        cause = "" if needed > self.capacity else f", and {self._device.info.name} has no memory for more"
        raise PoolFull(
            f"the state pool has {self.free} of {self._ceiling} rows free; {needed - self.used} are needed{cause}"
        )

    def _resize(self, rows: int) -> None:
        """Changes nothing if it raises."""
        buffer = self._device.buffer(self._queue, (rows + 1) * self.layout.row_bytes)
        transfer = self._transfer if self._transfer.is_full_size else self._transfer_for(rows)
        free_rows = np.concatenate([np.arange(rows, self.rows, -1, dtype=np.int32), self._free_rows])
        taken = np.pad(self._taken, (0, rows - self.rows))
        # The wait shows a lazy driver's refusal, and keeps a batch on another queue from overtaking the copy.
        cl.enqueue_copy(self._queue, buffer, self.buffer, byte_count=self.buffer.size).wait()
        self._in_place = self._mapped(buffer)
        self.buffer, self.rows, self._transfer, self._free_rows, self._taken = buffer, rows, transfer, free_rows, taken

    def _mapped(self, buffer: cl.Buffer) -> Array | None:
        """Maps the pool's rows, if the device shares the host's memory."""
        if not self._device.shares_memory:
            return None
        return host_memory.mapped(self._queue, buffer).reshape(-1, self.layout.row_bytes)

    def _transfer_for(self, rows: int) -> _Transfer:
        row_bytes, queue, device = self.layout.row_bytes, self._queue, self._device
        count = max(1, min(rows, _TRANSFER_BYTES // row_bytes))
        host, numbers = host_memory.allocate(queue, count * row_bytes), host_memory.allocate(queue, 4 * count)
        dense, row_numbers = (
            each.buffer if device.reaches_host else device.buffer(queue, each.bytes.size) for each in (host, numbers)
        )
        return _Transfer(host.bytes.reshape(count, row_bytes), dense, numbers.bytes.view(np.int32), row_numbers)

    def release(self, rows: Array) -> None:
        """Give rows back. FRESH_ROW among them is passed over."""
        rows = np.asarray(rows, np.intp)
        if np.count_nonzero(rows) < len(rows):
            rows = rows[rows != FRESH_ROW]
        with self._lock:
            # Two sessions would come to share such a row, so this must never pass in silence.
            if np.count_nonzero(self._taken[rows]) < len(rows):
                raise RuntimeError("a row was released that is not allocated")
            self._taken[rows] = False
            self._free_rows[self.rows - self.used :][: len(rows)] = rows
            self.used -= len(rows)

    def check(self, rows: Array) -> None:
        """One access outside the pool would end every session on the device."""
        if rows.size and rows.view(np.uint32).max() > self.rows:
            raise IndexError(f"rows run from {rows.min()} to {rows.max()}; expected 0 to {self.rows}")

    def read(self, rows: Array) -> Array:
        """The rows' states as uint8 [rows, state_bytes]. It waits for no batch, so none may be writing them."""
        states, transfer = np.empty((len(rows), self._state_bytes), np.uint8), self._transfer
        for start in range(0, len(rows), len(transfer.host)):
            chosen = np.ascontiguousarray(rows[start : start + len(transfer.host)], np.int32)
            self.check(chosen)
            if self._in_place is None:
                padded_rows = transfer.host[: len(chosen)]
                with device_errors("reading state"):
                    self._move(self._reading_queue, chosen, into_pool=False)
            else:
                padded_rows = self._in_place[chosen]
            for padded, packed in self.layout.spans:
                states[start : start + len(chosen), packed] = padded_rows[:, padded]
        return states

    def write(self, rows: Array, states: Array) -> None:
        """No batch in flight may use these rows."""
        if states.shape != (len(rows), self._state_bytes):
            raise ValueError(f"states have shape {states.shape}; expected {(len(rows), self._state_bytes)}")
        for start in range(0, len(rows), len(self._transfer.host)):
            chosen = np.ascontiguousarray(rows[start : start + len(self._transfer.host)], np.int32)
            self.check(chosen)
            padded_rows = self._transfer.host[: len(chosen)]
            padded_rows[:] = 0
            for padded, packed in self.layout.spans:
                padded_rows[:, padded] = states[start : start + len(chosen), packed]
            if self._in_place is None:
                with device_errors("writing state"):
                    self._move(self._queue, chosen, into_pool=True)
            else:
                self._in_place[chosen] = padded_rows

    def _move(self, queue: cl.CommandQueue, rows: Array, into_pool: bool) -> None:
        """Copies between these rows and the start of the transfer's host memory."""
        transfer, copies = self._transfer, not self._device.reaches_host
        transfer.host_numbers[: len(rows)] = rows
        if copies:
            cl.enqueue_copy(queue, transfer.row_numbers, rows)
        if copies and into_pool:
            cl.enqueue_copy(queue, transfer.dense, transfer.host[: len(rows)])
        pieces, size = self.layout.row_bytes // 16, self._group_size
        groups = item_groups(self._device, len(rows), 4 * pieces)
        arguments = (self.buffer, transfer.dense, transfer.row_numbers, len(rows), pieces, into_pool)
        self._move_rows(queue, (groups * size,), (size,), *arguments).wait()
        if copies and not into_pool:
            cl.enqueue_copy(queue, transfer.host[: len(rows)], transfer.dense)

    def close(self) -> None:
        self._in_place = None
        self.buffer.release()
