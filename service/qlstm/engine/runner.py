"""Running a chain of operations on batches: staging memory, launches, and the batches in flight."""

import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import round_up
from qlstm.engine.operation import BATCH_ARGUMENT_COUNT, Launch, Operation, Variant
from qlstm.engine.pool import StatePool
from qlstm.errors import DeviceError
from qlstm.model import Array

MAX_WORK = 1 << 16
_MAX_STAGING_BYTES = 48 << 20
_CPU_SCRATCH_BYTES = 16 << 20
_BATCH_SHAPE = struct.Struct("5I")  # kernels/common.cl's batch_shape


class Port(NamedTuple):
    """The vector that enters or leaves the chain for one step."""

    size: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


class _Call(NamedTuple):
    kernel: cl.Kernel
    arguments: tuple[tuple[int, bytes | cl.Buffer], ...]
    grid: tuple[int, int]
    group: tuple[int, int]


class Batch:
    """One shape of work in one staging slot. Fill the views, `launch`, `wait`, read the views, `release`."""

    def __init__(self, slot: "_Slot", sessions: int, steps: int) -> None:
        runner = slot.runner
        self._slot, self._queue, self._pool = slot, runner.queue, runner.pool
        input_offset = round_up(8 * sessions, 256)
        self._upload = slot.host_upload[: input_offset + sessions * steps * runner.input.nbytes]
        # The fault flags end where the output starts, so one copy brings both.
        flags = sessions if runner.output_offset else 0
        self._download_offset = runner.output_offset - round_up(flags, 256)
        end = runner.output_offset + sessions * steps * runner.output.nbytes
        self._download = slot.host_download[self._download_offset : end]
        self._faults = self._download[:flags]
        self._rows = self._upload[: 8 * sessions].view(np.int32)
        self._done: cl.Event | None = None
        self._calls = runner.bind(slot, sessions, steps, input_offset, self._download_offset)

        self.source: Array = self._rows[:sessions]
        self.target: Array = self._rows[sessions:]
        self.input: Array = self._upload[input_offset:].view(runner.input.dtype).reshape(sessions, steps, -1)
        output = slot.host_download[runner.output_offset : end]
        self.output: Array = output.view(runner.output.dtype).reshape(sessions, steps, -1)
        self.finite: Array = np.ones(sessions, bool)

    def launch(self) -> None:
        if self._pool is not None:
            self._pool.check(self._rows)
        queue, slot = self._queue, self._slot
        try:
            # pyopencl waits for a copy when its event is dropped, so both events are kept.
            self._uploaded = cl.enqueue_copy(queue, slot.upload, self._upload, is_blocking=False)
            for kernel, arguments, grid, group in self._calls:
                for index, value in arguments:
                    kernel.set_arg(index, value)
                cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
            self._done = cl.enqueue_copy(
                queue, self._download, slot.download, src_offset=self._download_offset, is_blocking=False
            )
            queue.flush()
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed while starting a batch: {error}") from error

    def wait(self) -> None:
        done, self._done = self._done, None
        if done is None:
            return
        try:
            done.wait()
            if self._faults.size:
                np.logical_not(self._faults, out=self.finite)
                if np.count_nonzero(self._faults):  # kernels only ever raise a flag
                    zero = np.zeros(1, np.uint8)
                    cl.enqueue_fill_buffer(
                        self._queue, self._slot.download, zero, self._download_offset, self._faults.size
                    )
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed while running a batch: {error}") from error

    def release(self) -> None:
        try:
            self.wait()
        finally:
            self._slot.taken = False


class _Slot:
    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.taken = False
        device, queue = runner.device, runner.queue
        upload_bytes = round_up(8 * runner.max_sessions, 256) + runner.max_work * runner.input.nbytes
        download_bytes = runner.output_offset + runner.max_work * runner.output.nbytes
        self.host_upload, self.upload = device.pinned(queue, upload_bytes), device.buffer(queue, upload_bytes)
        self.host_download, self.download = device.pinned(queue, download_bytes), device.buffer(queue, download_bytes)
        # Shapes recur, and planning one costs more than launching it.
        self.batch = lru_cache(maxsize=512)(lambda sessions, steps: Batch(self, sessions, steps))


class Runner:
    """Owns all the memory that batches need, so that a step allocates nothing on the device."""

    def __init__(
        self,
        device: Device,
        queue: cl.CommandQueue,
        operations: Sequence[Operation],
        ports: tuple[Port, Port],
        *,
        pool: StatePool | None,
        depth: int,
        can_fault: bool = False,
        max_work: int | None = None,
    ) -> None:
        self.device, self.queue, self.pool = device, queue, pool
        self.input, self.output = ports
        self._operations = operations
        widest = max(operation.bytes_per_step for operation in operations)
        self.max_work = max_work or self._default_work(widest)
        self.max_sessions = min(self.max_work, pool.capacity) if pool else self.max_work
        self.output_offset = round_up(self.max_sessions, 256) if can_fault else 0
        self._scratch = [device.buffer(queue, self.max_work * widest) for _ in range(2)]
        self._spill = device.buffer(queue, self.max_sessions * max(v.spill_bytes or 0 for v in self._variants()))
        self._slots = [_Slot(self) for _ in range(depth)]

    def _default_work(self, widest: int) -> int:
        info = self.device.info
        scratch = min(info.memory_bytes // 128, 1 << 30) if info.kind == "gpu" else _CPU_SCRATCH_BYTES
        staging = min(scratch, _MAX_STAGING_BYTES) // max(self.input.nbytes, self.output.nbytes)
        return max(1, min(MAX_WORK, scratch // widest, staging))

    def _variants(self) -> list[Variant]:
        return [variant for operation in self._operations for variant in operation.variants]

    def batch(self, sessions: int, steps: int) -> Batch:
        if not (0 < sessions <= self.max_sessions and 0 < sessions * steps <= self.max_work):
            raise ValueError(
                f"asked for {sessions} x {steps}; expected up to {self.max_sessions} sessions and {self.max_work} steps"
            )
        for slot in self._slots:
            if not slot.taken:
                batch = slot.batch(sessions, steps)
                slot.taken = True
                return batch
        raise RuntimeError(f"all {len(self._slots)} batches are in flight; release one first")

    def bind(self, slot: _Slot, sessions: int, steps: int, input_offset: int, fault_offset: int) -> list[_Call]:
        launches = [launch for operation in self._operations for launch in operation.plan(sessions, steps)]
        between = [(self._scratch[index % 2], 0) for index in range(len(launches) - 1)]
        places = [(slot.upload, input_offset), *between, (slot.download, self.output_offset)]
        calls = []
        for launch, ((source, read_at), (result, write_at)) in zip(launches, pairwise(places), strict=True):
            shape = _BATCH_SHAPE.pack(sessions, steps, read_at, write_at, fault_offset)
            calls.append(self._call(launch, shape, source, result, slot.upload, slot.download))
        return calls

    def _call(self, launch: Launch, *arguments: bytes | cl.Buffer) -> _Call:
        """`arguments` are the batch arguments up to the pool, which is the same for every batch."""
        variant = launch.variant
        kernel, size = variant.kernel, variant.group_size
        kernel.set_arg(BATCH_ARGUMENT_COUNT - 1, self.pool.buffer if self.pool else self._spill)
        if variant.spill_bytes is not None:
            kernel.set_arg(BATCH_ARGUMENT_COUNT + len(variant.constants), self._spill)
        return _Call(kernel, tuple(enumerate(arguments)), (launch.groups * size, launch.group_rows), (size, 1))

    def precompile(self) -> None:
        """Build every variant and run it once, because some drivers finish compiling at the first launch."""
        assert self.pool is not None
        with ThreadPoolExecutor(min(8, self.device.info.compute_units)) as builders:
            list(builders.map(Variant.build, self._variants()))
        target = self.pool.allocate(1)
        rows = self.device.constant(np.array([0, target[0]], np.int32))
        # Zeros are valid input for every kernel; the slots' own buffers may be too small for one in mid-chain.
        zeros = self.device.buffer(self.queue, max(self._scratch[0].size // self.max_work, self.input.nbytes))
        for variant in self._variants():
            call = self._call(
                Launch(variant, 1), _BATCH_SHAPE.pack(1, 1, 0, 0, 0), zeros, self._scratch[0], rows, self._scratch[1]
            )
            for index, value in call.arguments:
                call.kernel.set_arg(index, value)
            cl.enqueue_nd_range_kernel(self.queue, call.kernel, call.grid, call.group)
        self.queue.finish()
        self.pool.release(target)

    def close(self) -> None:
        for slot in self._slots:
            slot.batch.cache_clear()
            vars(slot).clear()  # slots and their batches refer to each other, which would keep the memory alive
        self._slots, self._scratch, self._operations = [], [], []
