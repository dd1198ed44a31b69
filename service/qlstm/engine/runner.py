"""Runs operations in order, and owns their batches' memory, which grows only for a batch larger than all before."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import monotonic
from typing import NamedTuple, TypeVar

import numpy as np
import pyopencl as cl

from qlstm.engine.arena import ArenaPlan, Route
from qlstm.engine.batch import Batch
from qlstm.engine.builder import Builder
from qlstm.engine.device import Device, device_errors
from qlstm.engine.loader import Kernel, Loader
from qlstm.engine.operation import COUNT_BYTES, MAILBOX_START, HasFirstPlan, Launch, Launcher, Variant
from qlstm.engine.pool import FRESH_ROW, StatePool
from qlstm.engine.staging import StagingSlot, header_bytes
from qlstm.errors import DeviceError, PoolFull

log = logging.getLogger(__name__)

MAX_WORK = 1 << 16
_MAX_STAGING_BYTES = 48 << 20
_CPU_SCRATCH_BYTES = 16 << 20
# An inline batch reads at most this many bytes of weights, and so keeps the GIL for about 0.2 ms.
_INLINE_BYTES = 16 << 20
_NO_ARENA = ArenaPlan()
# A stall costs about 0.1 s. Teams are then off for a pause in seconds, which doubles while stalls keep coming.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 64.0

_Owner = TypeVar("_Owner")
_Memory = TypeVar("_Memory")


class Port(NamedTuple):
    """The vector that enters or leaves the model for one step."""

    size: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


def _first_kernels(operations: Sequence[Launcher], sequences: bool) -> list[Kernel]:
    """The fewest with which the operations can run any batch."""
    variants: list[Variant] = []
    for operation in operations:
        if isinstance(operation, HasFirstPlan):
            variants += [launch.variant for launch in operation.first_plan(1, 1, sequences)]
        else:
            variants += operation.variants
    return [Kernel(variant) for variant in dict.fromkeys(variants)]


class Runner:
    def __init__(
        self,
        device: Device,
        queue: cl.CommandQueue,
        operations: Sequence[Launcher],
        ports: tuple[Port, Port],
        *,
        pool: StatePool | None,
        depth: int,
        arena_plan: ArenaPlan = _NO_ARENA,
        can_fault: bool = False,
        max_work: int | None = None,
        sequences: bool = True,
        builder: Builder | None = None,
        name: str = "a model",
    ) -> None:
        self.device, self.queue, self.pool, self.can_fault = device, queue, pool, can_fault
        self.input, self.output = ports
        self._routed = list(zip(operations, arena_plan.routes, strict=True))
        self._chain = arena_plan.chain
        self._variants = [variant for operation in operations for variant in operation.variants]
        if arena_plan.chain:
            needed = (each for each in self._variants if not (each.single_steps and arena_plan.chain_takes_all_steps))
            self._variants = [*arena_plan.chain.variants, *needed]
        self._sequences, self._first_takes_sequences = arena_plan.sequences, sequences
        second = [each for each, _ in self._sequences.routed] if self._sequences else []
        self._variants += [variant for each in second if each not in operations for variant in each.variants]
        self._needed_for_second = _first_kernels(second, True)
        self._arena_bytes, self.rounds, self.narrow = arena_plan.bytes_per_step, arena_plan.rounds, arena_plan.narrow
        widest = max(1, self._arena_bytes // 2, *(operation.bytes_per_step for operation in (*operations, *second)))
        self.max_work = max_work or self._default_work(widest)
        self.max_sessions = min(self.max_work, pool.capacity) if pool else self.max_work
        self.counters = arena_plan.counters
        self.output_offset = header_bytes(self.max_work * self.counters * COUNT_BYTES)
        self.output_offset += header_bytes(2 + self.max_sessions * can_fault)
        if self.max_work * self._arena_bytes >= 1 << 32:  # Kernels take arena offsets as 32 bits.
            raise DeviceError(f"{self.max_work} steps need {self._arena_bytes} bytes each; expected under 4 GB in all")
        self.arena, self._spill = device.buffer(queue, 0), device.buffer(queue, 0)
        self._team_memory = device.buffer(queue, MAILBOX_START + max(v.mail_bytes for v in self._variants))
        self._has_builder = builder is not None
        spills = [variant.spill_bytes or 0 for operation in (*operations, *second) for variant in operation.variants]
        fresh_row = (FRESH_ROW + 1) * pool.layout.row_bytes if pool else 0
        self.loader = Loader(device, max(self._arena_bytes, self._team_memory.size, fresh_row, *spills), builder, name)
        # The kernels that plans may use. None allows all, and each is then built when a batch first needs it.
        self._usable: frozenset[Kernel] | None = None
        self._next_tag = 0
        self.teams_may_wait = True
        self._pause, self._pause_ends = 0.0, 0.0
        self.in_flight: list[Batch] = []
        self.bound: dict[int, object] = {}  # For each kernel, the launch whose arguments are set on it
        self._last_pool = self._spill
        self.side_queue = device.queue()
        self.inline_queue = device.queue(inline=True) if device.info.inline_handle and device.family.is_cpu else None
        self._inline_variants = {launch.variant for launch in self.plan(1, 1) if self.inline_queue}
        if not self.runs_inline(self.plan(1, 1), 1):
            self._inline_variants.clear()
        self._slots = [StagingSlot(self, 1) for _ in range(depth)]
        queue.finish()  # The other queue must not overtake the zeroing of a buffer.
        # Shapes recur, and planning one costs more than launching it.
        self._batch = lru_cache(maxsize=2048)(self._new_batch)

    def _default_work(self, widest: int) -> int:
        info = self.device.info
        scratch = min(info.memory_bytes // 128, 1 << 30) if info.kind == "gpu" else _CPU_SCRATCH_BYTES
        staging = min(scratch, _MAX_STAGING_BYTES) // max(self.input.nbytes, self.output.nbytes)
        most = MAX_WORK // self.rounds.stop  # A step counts as its whole window.
        return max(1, min(most, min(scratch, self.device.largest_buffer // 2) // widest, staging))

    def batch(self, sessions: int, steps: int, modes: int = 0) -> Batch:
        if not (0 < sessions <= self.max_sessions and 0 < sessions * steps <= self.max_work):
            raise ValueError(
                f"asked for {sessions} x {steps}; expected up to {self.max_sessions} sessions and {self.max_work} steps"
            )
        if not self.teams_may_wait and monotonic() >= self._pause_ends:
            self._allow_teams(True)
        if self._usable is not None and self._usable is not self.loader.loaded:
            self._use_loaded()
        for index, slot in enumerate(self._slots):
            if not slot.taken:
                if sessions * steps > slot.work:
                    slot = self._slots[index] = self._grown(StagingSlot, self, self._with_headroom(sessions * steps))
                batch = self._batch(slot, sessions, steps, modes)
                slot.taken = True
                return batch
        raise RuntimeError(f"all {len(self._slots)} batches are in flight; release one first")

    def _new_batch(self, slot: StagingSlot, sessions: int, steps: int, modes: int) -> Batch:
        if self._usable is None and self._has_builder:
            launches = self.plan(sessions, steps)
            inline = self.runs_inline(launches, sessions * steps)
            self.loader.load_if_many([Kernel(launch.variant, inline) for launch in launches])
        return Batch(self, slot, sessions, steps, modes)

    def reserve(self, launches: Sequence[Launch], work: int) -> None:
        """Makes the arena and the spill memory large enough. Batches that were planned before keep the old ones."""
        spill = max(launch.groups * (launch.variant.spill_bytes or 0) for launch in launches)
        if work * self._arena_bytes > self.arena.size:
            self.arena = self._grown(self.device.buffer, self.queue, self._with_headroom(work) * self._arena_bytes)
        if spill > self._spill.size:
            size = min(2 * spill, max(spill, self.device.largest_buffer))
            self._spill = self._grown(self.device.buffer, self.queue, size)

    def reserve_slots(self, work: int) -> None:
        self.reserve(self.plan(1, 1), work)
        self._slots = [each if each.work >= work else self._grown(StagingSlot, self, work) for each in self._slots]

    def _with_headroom(self, work: int) -> int:
        return min(1 << (work - 1).bit_length(), self.max_work)

    def _grown(self, allocate: Callable[[_Owner, int], _Memory], owner: _Owner, size: int) -> _Memory:
        with device_errors("running a batch"):
            self.queue.finish()  # An earlier fault must not be taken for a lack of memory.
        try:
            memory = allocate(owner, size)
            self.queue.finish()  # A lazy driver refuses only now. The other queues must also not overtake the zeroing.
        except (cl.Error, DeviceError, MemoryError) as error:
            raise PoolFull(f"{self.device.info.name} has no memory for this batch: {error}") from error
        self._batch.cache_clear()  # The cached batches hold the old memory.
        self.bound.clear()
        return memory

    @property
    def has_second_schedule(self) -> bool:
        """Whether the model has a schedule for sequences, and enough of its kernels are built."""
        return bool(self._sequences) and (self._usable is None or self._usable.issuperset(self._needed_for_second))

    def _schedule(self, sessions: int, steps: int) -> Sequence[tuple[Launcher, Route]]:
        if self._sequences and self._sequences.takes(sessions, steps) and self.has_second_schedule:
            return self._sequences.routed
        return self._routed

    def plan_without_teams(self, sessions: int, steps: int) -> list[Launch]:
        routed = self._schedule(sessions, steps)
        return [launch for operation, _ in routed for launch in self._plan_of(operation, sessions, steps, False)]

    def plan(self, sessions: int, steps: int) -> list[Launch]:
        return [launch for launch, _ in self.routed_plan(sessions, steps)]

    def routed_plan(self, sessions: int, steps: int) -> list[tuple[Launch, Route]]:
        if self._chain and (whole := self._chain.plan(sessions, steps, self.teams_may_wait)) and self._can_use(whole):
            return [(launch, Route()) for launch in whole]
        planned: list[tuple[Launch, Route]] = []
        for operation, route in self._schedule(sessions, steps):
            launches = self._plan_of(operation, sessions, steps, self.teams_may_wait)
            planned += zip(launches, route.shared_by(len(launches)), strict=True)
        return planned

    def _plan_of(self, operation: Launcher, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        launches = operation.plan(sessions, steps, waiting)
        if self._can_use(launches) or not isinstance(operation, HasFirstPlan):
            return launches
        return operation.first_plan(sessions, steps, self._first_takes_sequences)

    def _can_use(self, launches: Sequence[Launch], inline: bool = False) -> bool:
        return self._usable is None or all((launch.variant, inline) in self._usable for launch in launches)

    def runs_inline(self, launches: Sequence[Launch], work: int) -> bool:
        """Whether the batch is over sooner than a processor's other threads would wake up for it."""
        variants = [launch.variant for launch in launches]
        cost = sum(each.step_cost for each in variants)
        is_short = self._inline_variants.issuperset(variants) and work * cost <= _INLINE_BYTES
        return is_short and self._can_use(launches, inline=True)

    @property
    def pool_buffer(self) -> cl.Buffer:
        """The pool replaces its buffer as it grows."""
        if (buffer := self.pool.buffer if self.pool else self._spill) is not self._last_pool:
            self._last_pool = buffer
            self.bound.clear()
        return buffer

    def last_arguments(self, variant: Variant) -> list[cl.Buffer]:
        """The kernel's arguments after the pool."""
        return [self._team_memory, *variant.last_arguments(self.arena, self._spill)]

    def take_tags(self, count: int) -> int:
        """Reserves `count` tags that no mailbox holds yet. They follow the number that it returns."""
        if self._next_tag + count >= 1 << 32:
            self._zero_team_memory(MAILBOX_START)
            self._next_tag = 0
        self._next_tag += count
        return self._next_tag - count

    def _zero_team_memory(self, start: int) -> None:
        memory = self._team_memory
        cl.enqueue_fill_buffer(self.queue, memory, np.zeros(1, np.uint8), start, memory.size - start)

    def repeat_without_waiting(self) -> None:
        """Reruns stalled batches without teams. No kernel stores state after a stall, so their sources are intact."""
        self.device.team_stalls += 1
        recurs = monotonic() < self._pause_ends + _LONGEST_PAUSE
        self._pause = min(max(2 * self._pause * recurs, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        log.log(
            logging.INFO if self.device.family.is_cpu else logging.WARNING,  # Sharing a processor is usual.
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
            batch.clear_reports()
            batch.plan()
            batch.launch()
        self.queue.finish()
        self._pause_ends = monotonic() + self._pause

    def _allow_teams(self, allowed: bool) -> None:
        self.teams_may_wait = allowed
        self._batch.cache_clear()  # The cached batches hold their old launches.

    def precompile(self) -> None:
        """After this, no batch builds a kernel. With a builder, only the first variants need to be built by then."""
        self.reserve([Launch(variant, 1) for variant in self._variants], 1)  # One step must never lack memory.
        first = _first_kernels([operation for operation, _ in self._routed], self._first_takes_sequences)
        wanted = self._kernels_by_need()
        # Tests choose "first" or "all", so that what runs does not depend on the caches or on time.
        choice = os.environ.get("QLSTM_VARIANTS")
        # A group that is too large must be known now, while the model can still be built with smaller ones.
        if not self._has_builder or self.device.may_limit_groups or choice == "all":
            self.loader.load(wanted)
        else:
            self.loader.load(first)
            if choice != "first":
                self.loader.load_in_background([kernel for kernel in wanted if kernel not in self.loader.loaded])
        self._use_loaded()

    def _kernels_by_need(self) -> list[Kernel]:
        """Every kernel that a plan may pick. Those for single steps come first, from few sessions to many."""
        counts = [1 << power for power in range(self.max_sessions.bit_length())]
        for_steps = [Kernel(launch.variant) for count in counts for launch in self.plan(count, 1)]
        inline = [Kernel(variant, inline=True) for variant in self._inline_variants]
        return list(dict.fromkeys([*for_steps, *inline, *self._needed_for_second, *map(Kernel, self._variants)]))

    def _use_loaded(self) -> None:
        """Only the thread that drives the batches changes their kernels. A batch in flight keeps its launches."""
        self._usable = self.loader.loaded
        self._batch.cache_clear()

    def close(self) -> None:
        if vars(self):
            self.loader.close()
        vars(self).clear()  # A runner and its batches refer to each other, which would keep the memory alive.
