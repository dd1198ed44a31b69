"""A chain of operations with all the memory that its batches need, so that a step allocates nothing on the device."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from time import monotonic
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine.batch import Batch, Slot, header_bytes
from qlstm.engine.device import Device
from qlstm.engine.operation import BATCH_SHAPE, Launch, Operation, Variant
from qlstm.engine.pool import FRESH_ROW, StatePool

log = logging.getLogger(__name__)

MAX_WORK = 1 << 16
_MAX_STAGING_BYTES = 48 << 20
_CPU_SCRATCH_BYTES = 16 << 20
_INLINE_BYTES = 16 << 20  # of weights read; the calling thread keeps the GIL for about 0.2 ms
_MAILBOX_START = 256  # kernels/common.cl's
# Seconds without teams after a stall, which costs about a tenth of one. They double while stalls keep coming.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 64.0


class Port(NamedTuple):
    """The vector that enters or leaves the chain for one step."""

    size: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


class Runner:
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
        from_pcm: Operation | None = None,
        max_work: int | None = None,
    ) -> None:
        self.device, self.queue, self.pool, self.can_fault = device, queue, pool, can_fault
        self.input, self.output = ports
        self._operations = operations
        self._pcm_operations = [from_pcm, *operations] if from_pcm else operations
        self._variants = [variant for operation in self._pcm_operations for variant in operation.variants]
        widest = max(operation.bytes_per_step for operation in self._pcm_operations)
        self.max_work = max_work or self._default_work(widest)
        self.max_sessions = min(self.max_work, pool.capacity) if pool else self.max_work
        self.output_offset = header_bytes(1 + self.max_sessions * can_fault)
        self.scratch = [device.buffer(queue, self.max_work * widest) for _ in range(2)]
        self._spill = device.buffer(queue, self.max_sessions * max(v.spill_bytes or 0 for v in self._variants))
        self._team_memory = device.buffer(queue, _MAILBOX_START + max(v.mail_bytes for v in self._variants))
        self._next_tag = 0
        self.teams_may_wait = True
        self._pause, self._pause_ends = 0.0, 0.0
        self.in_flight: list[Batch] = []
        self.upload_queue = device.queue()
        self.inline_queue = device.queue(inline=True) if device.info.inline_handle and device.family.is_cpu else None
        self._inline_variants = {launch.variant for launch in self.plan(1, 1, pcm=True) if self.inline_queue}
        self._slots = [Slot(self) for _ in range(depth)]
        queue.finish()  # the other queue must not overtake the zeroing of a buffer
        # Shapes recur, and planning one costs more than launching it.
        self._batch = lru_cache(maxsize=2048)(partial(Batch, self))

    def _default_work(self, widest: int) -> int:
        info = self.device.info
        scratch = min(info.memory_bytes // 128, 1 << 30) if info.kind == "gpu" else _CPU_SCRATCH_BYTES
        staging = min(scratch, _MAX_STAGING_BYTES) // max(self.input.nbytes, self.output.nbytes)
        return max(1, min(MAX_WORK, scratch // widest, staging))

    def batch(self, sessions: int, steps: int, pcm: bool = False) -> Batch:
        if not (0 < sessions <= self.max_sessions and 0 < sessions * steps <= self.max_work):
            raise ValueError(
                f"asked for {sessions} x {steps}; expected up to {self.max_sessions} sessions and {self.max_work} steps"
            )
        if not self.teams_may_wait and monotonic() >= self._pause_ends:
            self._allow_teams(True)
        for slot in self._slots:
            if not slot.taken:
                batch = self._batch(slot, sessions, steps, pcm)
                slot.taken = True
                return batch
        raise RuntimeError(f"all {len(self._slots)} batches are in flight; release one first")

    def plan(self, sessions: int, steps: int, pcm: bool = False) -> list[Launch]:
        operations = self._pcm_operations if pcm else self._operations
        return [launch for op in operations for launch in op.plan(sessions, steps, self.teams_may_wait)]

    def runs_inline(self, launches: Sequence[Launch], work: int) -> bool:
        """Whether the batch is over sooner than a processor's other threads would wake up for it."""
        variants = [launch.variant for launch in launches]
        constants = sum(constant.size for variant in variants for constant in variant.constants)
        return self._inline_variants.issuperset(variants) and work * constants <= _INLINE_BYTES

    def fixed_arguments(self, variant: Variant) -> list[cl.Buffer]:
        """The kernel's arguments from the pool on, which no batch changes."""
        spill = [] if variant.spill_bytes is None else [self._spill]
        return [self.pool.buffer if self.pool else self._spill, self._team_memory, *variant.constants, *spill]

    def take_tags(self, count: int) -> int:
        """The number after which `count` tags follow that are in no mailbox yet."""
        if self._next_tag + count >= 1 << 32:
            self._zero_team_memory(_MAILBOX_START)
            self._next_tag = 0
        self._next_tag += count
        return self._next_tag - count

    def _zero_team_memory(self, start: int) -> None:
        memory = self._team_memory
        cl.enqueue_fill_buffer(self.queue, memory, np.zeros(1, np.uint8), start, memory.size - start)

    def repeat_without_waiting(self) -> None:
        """A team gave up. No kernel has stored state since, so the sources of those batches are whole."""
        self.device.team_stalls += 1
        recurs = monotonic() < self._pause_ends + _LONGEST_PAUSE
        self._pause = min(max(2 * self._pause * recurs, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        log.warning(
            "%s did not run a kernel's groups together, perhaps because another program is using it; "
            "for %g s this model uses slower kernels that do not need that",
            self.device.info.name,
            self._pause,
        )
        self.queue.finish()
        self._allow_teams(False)
        self._zero_team_memory(0)
        for batch in [batch for batch in self.in_flight if batch.stalled]:
            self.in_flight.remove(batch)
            batch.clear_flags()
            batch.plan()
            batch.launch()
        self.queue.finish()
        self._pause_ends = monotonic() + self._pause

    def _allow_teams(self, allowed: bool) -> None:
        self.teams_may_wait = allowed
        self._batch.cache_clear()  # they hold their launches

    def precompile(self) -> None:
        """Build every variant and run it once, because some drivers finish compiling at the first launch."""
        with ThreadPoolExecutor(min(16, self.device.info.compute_units)) as builders:
            list(builders.map(Variant.build, self._variants))
        rows = self.device.constant(np.array([FRESH_ROW], np.int32))
        runs = [(self.queue, variant, variant.kernel) for variant in self._variants]
        if self.inline_queue and self.runs_inline(self.plan(1, 1), 1):
            runs += [(self.inline_queue, variant, variant.inline_kernel) for variant in self._inline_variants]
        for queue, variant, kernel in runs:
            buffers = [*self.scratch, rows, self.scratch[1], *self.fixed_arguments(variant)]
            kernel.set_args(BATCH_SHAPE.pack(0, 1, 0, 0, 0, 0), *buffers)  # with no sessions it stores nothing
            size = (variant.group_size, 1)
            cl.enqueue_nd_range_kernel(queue, kernel, size, size).wait()

    def close(self) -> None:
        vars(self).clear()  # a runner and its batches refer to each other, which would keep the memory alive
