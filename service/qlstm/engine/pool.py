"""The state pool: one device buffer for a model, in which a session is a row."""

import threading

import numpy as np
import pyopencl as cl

from qlstm.engine import host_memory
from qlstm.engine.device import Device, device_errors
from qlstm.engine.families import ROW_PADDING, round_up
from qlstm.engine.operation import StatePlace, item_group_size, item_groups
from qlstm.engine.source import program_source
from qlstm.errors import DeviceError, PoolFull
from qlstm.model import Array, Model

# Holds the fresh state for ever. A new session names it as its source, so no row ever needs clearing.
FRESH_ROW = 0
_TRANSFER_BYTES = 4 << 20


class RowLayout:
    """A row holds the model's state vectors in order, each padded so that kernels can move whole tiles."""

    def __init__(self, model: Model) -> None:
        # Slices of a row and of the unpadded state that hold the same bytes.
        self.spans: list[tuple[slice, slice]] = []
        offsets: list[dict[str, int]] = []
        padded = packed = 0
        for layer in model.layers:
            offsets.append({})
            for name, vector in layer.fresh_state().items():
                offsets[-1][name] = padded
                self.spans.append((slice(padded, padded + vector.nbytes), slice(packed, packed + vector.nbytes)))
                padded += round_up(vector.size, ROW_PADDING) * vector.itemsize
                packed += vector.nbytes
        self.row_bytes = max(padded, 16)
        self.places = [StatePlace(self.row_bytes, layer_offsets) for layer_offsets in offsets]


class StatePool:
    def __init__(self, device: Device, queue: cl.CommandQueue, model: Model, capacity: int) -> None:
        self.capacity = self.rows = capacity
        self.layout = RowLayout(model)
        self._device, self._queue, self._state_bytes = device, queue, model.state_bytes
        row_bytes = self.layout.row_bytes
        if (capacity + 1) * row_bytes > device.largest_buffer:
            raise DeviceError(
                f"{capacity} rows of {row_bytes} bytes do not fit {device.info.name}; "
                f"expected at most {device.largest_buffer // row_bytes - 1}"
            )
        self.buffer = device.buffer(queue, (capacity + 1) * row_bytes)

        self._lock = threading.Lock()
        self._free_rows = np.arange(capacity, 0, -1, dtype=np.int32)  # a stack; the first `free` are free
        self._taken = np.zeros(capacity + 1, bool)
        self.free = capacity

        rows_at_once = max(1, min(capacity, _TRANSFER_BYTES // row_bytes))
        self._host_rows = host_memory.allocate(queue, rows_at_once * row_bytes).bytes.reshape(-1, row_bytes)
        self._dense_rows = device.buffer(queue, self._host_rows.nbytes)
        self._row_numbers = device.buffer(queue, 4 * rows_at_once)
        self._group_size = item_group_size(device, 1)
        source = program_source(["pool"], {"GROUP_SIZE": self._group_size})
        self._move_rows = cl.Kernel(device.program(source), "move_rows")
        self.write(np.array([FRESH_ROW]), model.fresh_state()[None])

    def allocate(self, count: int) -> Array:
        with self._lock:
            if count > self.free:
                raise PoolFull(f"the state pool has {self.free} of {self.capacity} rows free; {count} are needed")
            self.free -= count
            rows = self._free_rows[self.free : self.free + count].copy()
            self._taken[rows] = True
        return rows

    def release(self, rows: Array) -> None:
        """Give rows back. FRESH_ROW among them is passed over."""
        rows = np.asarray(rows, np.int32)
        rows = rows[rows != FRESH_ROW]
        with self._lock:
            # Two sessions would come to share such a row, so this must never pass in silence.
            if not self._taken[rows].all():
                raise RuntimeError("a row was released that is not allocated")
            self._taken[rows] = False
            self._free_rows[self.free : self.free + len(rows)] = rows
            self.free += len(rows)

    def check(self, rows: Array) -> None:
        """One access outside the pool would end every session on the device."""
        if rows.size and rows.view(np.uint32).max() > self.capacity:
            raise IndexError(f"rows run from {rows.min()} to {rows.max()}; expected 0 to {self.capacity}")

    def read(self, rows: Array) -> Array:
        """The rows' states as uint8 [rows, state_bytes], once the batches launched so far have run."""
        states = np.empty((len(rows), self._state_bytes), np.uint8)
        with device_errors("reading state"):
            for start in range(0, len(rows), len(self._host_rows)):
                part = states[start : start + len(self._host_rows)]
                host = self._host_rows[: len(part)]
                self._move(rows[start : start + len(part)], into_pool=False)
                cl.enqueue_copy(self._queue, host, self._dense_rows)
                for padded, packed in self.layout.spans:
                    part[:, packed] = host[:, padded]
        return states

    def write(self, rows: Array, states: Array) -> None:
        if states.shape != (len(rows), self._state_bytes):
            raise ValueError(f"states have shape {states.shape}; expected {(len(rows), self._state_bytes)}")
        with device_errors("writing state"):
            for start in range(0, len(rows), len(self._host_rows)):
                part = states[start : start + len(self._host_rows)]
                host = self._host_rows[: len(part)]
                host[:] = 0
                for padded, packed in self.layout.spans:
                    host[:, padded] = part[:, packed]
                cl.enqueue_copy(self._queue, self._dense_rows, host)
                self._move(rows[start : start + len(part)], into_pool=True).wait()

    def _move(self, rows: Array, into_pool: bool) -> cl.Event:
        rows = np.ascontiguousarray(rows, np.int32)
        self.check(rows)
        cl.enqueue_copy(self._queue, self._row_numbers, rows)
        pieces, size = self.layout.row_bytes // 16, self._group_size
        groups = item_groups(self._device, len(rows), 4 * pieces)
        scalars = np.array([len(rows), pieces, into_pool], np.uint32)
        buffers = (self.buffer, self._dense_rows, self._row_numbers)
        return self._move_rows(self._queue, (groups * size,), (size,), *buffers, *scalars)
