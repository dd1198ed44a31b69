"""What a layer becomes on the device: kernel variants, and a rule that picks among them."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import divide_up
from qlstm.engine.source import Defines, program_source

# The arguments in kernels/batch.cl's BATCH_ARGUMENTS.
BATCH_ARGUMENT_COUNT = 7
BATCH_SHAPE = struct.Struct("8I")  # The first of those arguments
EMPTY_BATCH = BATCH_SHAPE.pack(0, 1, 0, 0, 0, 0, 0, 0)  # It has no sessions, so a kernel stores nothing.
NARROW_INPUT, NARROW_OUTPUT, STREAMED_INPUT, RELAYED_INPUT, MARKS_END = 1, 2, 4, 8, 16  # The bits of its `modes` field
COUNT_BYTES = 4  # The size of a CLIP_COUNT in kernels/batch.cl
RELAY_BYTES = 512 << 10
MAILBOX_START = 1024 + RELAY_BYTES  # This must match kernels/common.cl.
MAX_EXCHANGES = 16  # No step of a layer has this many.
DIRECT_READERS = 16  # With more groups that read each value of the input, a copy to the device is quicker.


@dataclass(frozen=True)
class StatePlace:
    """Where a layer's state lies in a pool row, in bytes."""

    row_bytes: int
    offsets: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Variant:
    """One specialisation of a kernel, with the constants that follow its batch arguments."""

    device: Device
    files: Sequence[str]  # The last file holds the kernel, which has that file's name.
    defines: Defines
    constants: Sequence[cl.Buffer]
    # The global memory that each group needs for itself, passed last; None if the kernel takes none.
    spill_bytes: int | None = None
    mail_bytes: int = 0  # the team memory that it needs, if its groups wait for each other
    exchanges: int = MAX_EXCHANGES  # The most in one step. Each takes a tag.
    uses_arena: bool = False  # The kernel takes the whole arena as an argument, after its constants.
    # The time of a step, in bytes of weights that a product could read meanwhile. None means the size of `constants`.
    cost: int | None = None
    single_steps: bool = False  # The kernel cannot run sequences.
    linked: str = ""  # the source of the functions that its files call

    @cached_property
    def group_size(self) -> int:
        size = self.defines["GROUP_SIZE"]
        assert isinstance(size, int)
        return size

    @property
    def step_cost(self) -> int:
        return self.cost or sum(constant.size for constant in self.constants)

    @property
    def marks_end(self) -> bool:
        return "bus" in self.files and "USES_BUS" in self.defines

    @property
    def source(self) -> str:
        return program_source(self.files, self.defines, self.linked)

    def last_arguments(self, arena: cl.Buffer, spill: cl.Buffer) -> list[cl.Buffer]:
        """The kernel's arguments after the batch's."""
        return [*self.constants, *[arena] * self.uses_arena, *[spill] * (self.spill_bytes is not None)]

    @cached_property
    def kernel(self) -> cl.Kernel:
        return self._kernel(inline=False)

    @cached_property
    def inline_kernel(self) -> cl.Kernel:
        return self._kernel(inline=True)

    def _kernel(self, inline: bool) -> cl.Kernel:
        kernel = self.device.kernel(self.source, self.files[-1], self.group_size, inline)
        # Without the types, pyopencl takes 8 microseconds to find out what the first argument is.
        buffers = BATCH_ARGUMENT_COUNT - 1 + len(self.constants) + self.uses_arena + (self.spill_bytes is not None)
        kernel.set_arg_types([np.dtype(f"V{BATCH_SHAPE.size}"), *[None] * buffers])
        return kernel


class Launch(NamedTuple):
    variant: Variant
    groups: int
    group_rows: int = 1
    input_reads: int = 1  # how many groups read each input value
    writes_runs: bool = False  # whether it stores its output in runs long enough to cross a bus well
    scatters: bool = False  # whether its stores are so short that they should never cross a bus
    streams: bool = False  # whether it can read a large input from the host's memory, and compute meanwhile
    relays: bool = False  # whether it can itself copy a small input to the device
    row_steps: int = 0  # the steps that each row of its groups takes, if some rows can be launched without the others
    windows: tuple[int, int] | None = None  # its own sessions and steps, if it runs on the windows of a batch


class Link(NamedTuple):
    """A kernel as a function of a chain."""

    variant: Variant
    local_bytes: int
    weight_bytes: int = 0  # The group reads this much in a step.
    groups: int = 1  # These two are as a launch's. Only kernels/team_chain.cl has more than one group for a link.
    group_rows: int = 1


class Launcher(Protocol):
    """Some of a model's layers, as the kernels that compute them."""

    @property
    def variants(self) -> Sequence[Variant]: ...

    @property
    def bytes_per_step(self) -> int:
        """The most that one of its launches writes, or spills, for one step of one session."""

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        """The launches for a batch. Each reads what the one before wrote. `waiting` lets groups wait for each other."""


@runtime_checkable
class HasFirstPlan(Protocol):
    """A launcher that can serve before all its variants are built. Without this, a model waits for them all."""

    def first_plan(self, sessions: int, steps: int, sequences: bool) -> list[Launch]:
        """As `plan`, with the same few variants for every batch, and no groups that wait for each other.

        `sequences` says whether any of the model's batches can have several steps.
        """


@runtime_checkable
class Linkable(Protocol):
    def links(self, sessions: int, sequence: bool) -> list[Link]:
        """As `plan`, for one group that has the most warps and takes `sessions` sessions."""

    def team_link(self, sessions: int) -> Link | None:
        """One step of up to so many sessions, with at most one group of the most warps on each compute unit."""


def item_group_size(device: Device, values: int) -> int:
    """The group size of a kernel that uses EACH_ITEM, for items of this many values. It is a power of two."""
    family = device.family
    warps = min(family.max_warps, 8, divide_up(values, 128))
    return family.warp_size << (warps.bit_length() - 1)


def item_groups(device: Device, items: int, values: int) -> int:
    units = device.info.compute_units
    # On a CPU, waking another thread costs as much as tens of thousands of values.
    return min(items, divide_up(items * values, 1 << 15), units) if device.family.is_cpu else min(items, 32 * units)
