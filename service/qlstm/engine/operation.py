"""What a layer becomes on the device: kernel variants, and a rule that picks among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import divide_up
from qlstm.engine.source import Defines, program_source

# The arguments in kernels/common.cl's BATCH_ARGUMENTS.
BATCH_ARGUMENT_COUNT = 5


@dataclass(frozen=True)
class StatePlace:
    """Where a layer's state lies in a pool row, in bytes."""

    row_bytes: int
    offsets: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Variant:
    """One specialisation of a kernel, with the constants that follow its batch arguments."""

    device: Device
    files: Sequence[str]  # the last one holds the kernel of the same name
    defines: Defines
    constants: Sequence[cl.Buffer]
    # The global memory that each group needs for itself, passed last; None if the kernel takes none.
    spill_bytes: int | None = None

    @cached_property
    def group_size(self) -> int:
        size = self.defines["GROUP_SIZE"]
        assert isinstance(size, int)
        return size

    def build(self) -> cl.Program:
        return self.device.program(program_source(self.files, self.defines))

    @cached_property
    def kernel(self) -> cl.Kernel:
        kernel = cl.Kernel(self.build(), self.files[-1])
        for index, constant in enumerate(self.constants, start=BATCH_ARGUMENT_COUNT):
            kernel.set_arg(index, constant)
        return kernel


class Launch(NamedTuple):
    variant: Variant
    groups: int
    group_rows: int = 1


class Operation(Protocol):
    @property
    def variants(self) -> Sequence[Variant]: ...

    @property
    def bytes_per_step(self) -> int:
        """The most that one of its launches writes, or spills, for one step of one session."""

    def plan(self, sessions: int, steps: int) -> list[Launch]:
        """The launches for a batch. Each reads what the one before wrote."""


def item_group_size(device: Device) -> int:
    """The group size of kernels that use EACH_ITEM."""
    return device.family.warp_size * min(device.family.max_warps, 8)


def item_groups(device: Device, items: int, cost: int = 1) -> int:
    if device.family.is_cpu:
        # Waking another thread costs as much as tens of thousands of simple items.
        return min(divide_up(items * cost, 1 << 15), device.info.compute_units)
    return min(divide_up(items, item_group_size(device)), 16 * device.info.compute_units)


class ItemOperation:
    """A kernel whose work is a number of independent items for each step."""

    def __init__(
        self,
        device: Device,
        files: Sequence[str],
        defines: Defines,
        constants: Sequence[cl.Buffer],
        *,
        items_per_step: int,
        bytes_per_step: int,
    ) -> None:
        self.variants = [Variant(device, files, {"GROUP_SIZE": item_group_size(device), **defines}, constants)]
        self.bytes_per_step = bytes_per_step
        self._device = device
        self._items_per_step = items_per_step

    def plan(self, sessions: int, steps: int) -> list[Launch]:
        cost = divide_up(self.bytes_per_step, self._items_per_step)
        return [Launch(self.variants[0], item_groups(self._device, sessions * steps * self._items_per_step, cost))]
