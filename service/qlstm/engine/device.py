"""An opened device: its context, its kernel family, and the programs built for it."""

import copy
import ctypes
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import TypeVar

import numpy as np
import pyopencl as cl

from qlstm.engine.discovery import DeviceInfo, choose_device
from qlstm.engine.families import choose_family
from qlstm.engine.host_memory import kernels_can_use
from qlstm.engine.local_memory import NVIDIA
from qlstm.engine.source import kernel_text
from qlstm.errors import DeviceError
from qlstm.model import Array

log = logging.getLogger(__name__)

T = TypeVar("T")

# We log the compiler's output ourselves, so pyopencl's warning about it is not needed.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


@contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL failed while {doing}: {error}") from error


class GroupTooLarge(DeviceError):
    """A kernel needs so many registers, or so much else, that the device cannot run a whole work-group of it."""

    def __init__(self, device: str, kernel: str, size: int, limit: int) -> None:
        super().__init__(f"{device} runs the kernel {kernel!r} in groups of up to {limit} work-items; expected {size}")
        self.limit = limit


def largest_group(kernel: cl.Kernel, handle: cl.Device) -> int:
    # NVIDIA's driver reports 256 even for kernels that run with more. Its compiler makes a kernel fit
    # reqd_work_group_size.
    if handle.platform.name.strip() == NVIDIA:
        return handle.max_work_group_size
    return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, handle)


class Device:
    def __init__(self, info: DeviceInfo, kernels: str | None = None) -> None:
        self.info = info
        self.team_stalls = 0  # how often a team of groups gave up waiting, over all models
        with device_errors(f"opening {info.name}"):
            self.family = choose_family(info, kernels)
            self.context = info.new_context()
            self.program = lru_cache(maxsize=256)(self._build)
            # Whether kernels can use host memory, and whether that is as fast as the device's own.
            self.reaches_host = kernels_can_use(self.queue(), self.program(kernel_text("probe")))
            self.shares_memory = self.reaches_host and info.kind == "cpu"

    @property
    def kernels(self) -> str:
        return self.family.name

    @property
    def largest_buffer(self) -> int:
        return int(self.info.handle.max_mem_alloc_size)

    def queue(self, inline: bool = False) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.info.handle_for(inline))

    def kernel(self, source: str, name: str, group_size: int, inline: bool = False) -> cl.Kernel:
        """Raises GroupTooLarge."""
        kernel = cl.Kernel(self.program(source, inline), name)
        if group_size > (limit := largest_group(kernel, self.info.handle_for(inline))):
            raise GroupTooLarge(self.info.name, name, group_size, limit)
        return kernel

    @property
    def may_limit_groups(self) -> bool:
        """Whether a kernel's group size limit may be below the device's. That limit is known only once it is built."""
        return self.info.kind != "cpu" and self.info.platform != NVIDIA

    def fit_groups(self, load: Callable[["Device"], T]) -> T:
        """Calls `load` with this device, and then with copies that use smaller groups until its kernels fit."""
        try:
            return load(self)
        except GroupTooLarge as error:
            warps = error.limit // self.family.warp_size
            if not 0 < warps < self.family.max_warps:
                raise
            log.info("Building again with smaller groups: %s", error)
        narrower = copy.copy(self)
        narrower.family = replace(self.family, max_warps=1 << (warps.bit_length() - 1))
        return narrower.fit_groups(load)

    def _build(self, source: str, inline: bool = False) -> cl.Program:
        handle = self.info.handle_for(inline)
        with device_errors(f"building kernels for {self.info.name}"):
            program = cl.Program(self.context, source)
            program.build(list(self.family.build_options), [handle])
            said = program.get_build_info(handle, cl.program_build_info.LOG)  # type: ignore[no-untyped-call]
        if said.strip():
            log.debug("the compiler of %s said: %s", self.info.name, said)
        return program

    def pin(self, address: int, size: int) -> object:
        """Speeds up copies to and from this memory while the result lives. Drop the result before the memory.

        OpenCL has no call for that, but drivers pin the memory that a buffer is made on.
        """
        memory = (ctypes.c_byte * size).from_address(address)
        with suppress(cl.Error):  # Copies also work without pinning.
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
            cl.enqueue_copy(queue := self.queue(), self.buffer(queue, 1), buffer, byte_count=1).wait()
            return buffer
        return None

    def constant(self, values: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(values))

    def buffer(self, queue: cl.CommandQueue, size: int) -> cl.Buffer:
        """Zeroed memory. Filling it also makes a lazy driver allocate now, and not during a step."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR * self.shares_memory
        buffer = cl.Buffer(self.context, flags, max(size, 16))
        cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.uint8), 0, buffer.size)
        return buffer


@cache
def open_device(choice: str | None = None, kernels: str | None = None) -> Device:
    """Open "gpu", "cpu", an index or part of a name; by default the first GPU that works, else the CPU."""
    return Device(choose_device(choice), kernels)
