"""The three kernel families: the shape of their tiles, and the order in which each wants its weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import pyopencl as cl

from qlstm.engine import local_memory
from qlstm.engine.discovery import DeviceInfo
from qlstm.engine.source import Defines, kernel_text
from qlstm.errors import DeviceError
from qlstm.model import Array

FAMILIES = ("tensor-core", "cpu", "portable")
PLANES = 4
# Rows of state and of operands are padded to this many elements, which every family's tiles divide.
ROW_PADDING = 64
CHAIN_BYTES = 1024  # The local memory that a chain takes beside its links'


def divide_up(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return divide_up(value, step) * step


@dataclass(frozen=True)
class Family:
    """The host's half of kernels/tile.cl and of one kernels/product_*.cl."""

    name: str
    lanes: int  # cells in one work-item's value
    chunk_bytes: int  # One iteration of the product's loop reads this many operand bytes of a session.
    max_warps: int  # in one group
    slot_choices: tuple[int, ...]  # sessions that a work-item may hold sums for
    local_bytes: int
    defines: Defines = field(default_factory=dict)
    # Whether the device in practice runs one group on each compute unit at once, and keeps 64-bit stores whole.
    teams_can_wait: bool = False
    chains: bool = False  # whether a launch costs so much that a small model is quicker as one kernel
    warp_groups: bool = False  # whether it has Hopper's wgmma instructions, which wide products need
    build_options: tuple[str, ...] = ()

    @property
    def product_file(self) -> str:
        return f"product_{self.name.replace('-', '_')}"

    @property
    def is_cpu(self) -> bool:
        return self.lanes > 1

    @property
    def link_bytes(self) -> int:
        """The local memory for a chain's link that can choose. Any more is better left as the group's cache."""
        return min(96 << 10, self.local_bytes - CHAIN_BYTES)

    @property
    def warp_size(self) -> int:
        return 1 if self.is_cpu else 32

    @property
    def tile_rows(self) -> int:
        return self.lanes if self.is_cpu else 8

    @property
    def tile_channels(self) -> int:
        return PLANES * self.tile_rows

    def block(self, slots: int) -> int:
        """The sessions that one warp multiplies at a time."""
        return slots if self.is_cpu else 4 * slots

    def depth(self, size: int, operand_bytes: int) -> int:
        return round_up(size, max(16, self.chunk_bytes // operand_bytes))

    def stride(self, size: int, operand_bytes: int) -> int:
        """The distance between two sessions' rows, in operands. 16 extra bytes spread sessions over memory banks."""
        return round_up(size, ROW_PADDING) + 16 // operand_bytes

    def tile_defines(self, slots: int, warps: int) -> Defines:
        return {"LANES": self.lanes, "SLOTS": slots, "GROUP_SIZE": warps * self.warp_size, **self.defines}

    def pad_channels(self, values: Array) -> Array:
        return _pad(values, 0, round_up(len(values), self.tile_channels))

    def interleave_gates(self, gates: Array) -> Array:
        """Turn [gate, cell, ...] into [channel, ...], so that each gate becomes one plane of the tiles."""
        rest = gates.shape[2:]
        tiled = _pad(gates, 1, round_up(gates.shape[1], self.tile_rows)).reshape(PLANES, -1, self.tile_rows, *rest)
        return np.moveaxis(tiled, 0, 1 if self.is_cpu else 2).reshape(-1, *rest)

    def pack(self, weights: Array, operand_bytes: int) -> Array:
        """Turn [channel, input] into flat tiles in the product's own order."""
        depth, chunk = self.depth(weights.shape[1], operand_bytes), self.chunk_bytes // operand_bytes
        padded = _pad(self.pad_channels(weights), 1, depth)
        if self.is_cpu:
            return padded.reshape(-1, self.tile_channels, depth // chunk, chunk).transpose(0, 2, 1, 3).ravel()
        if self.name == "portable":
            return padded.reshape(-1, self.tile_rows, PLANES, depth // chunk, chunk).transpose(0, 3, 2, 1, 4).ravel()
        # From [tile, row, fragment, plane in it, chunk, lane % 4, mma, register pair, word]
        # to   [tile, chunk, mma, fragment, row, lane % 4, register pair, plane in it, word].
        split = padded.reshape(-1, self.tile_rows, 2, 2, depth // chunk, 4, 2, 2, chunk // 16)
        return split.transpose(0, 4, 6, 2, 1, 5, 7, 3, 8).ravel()


@dataclass(frozen=True)
class Product:
    """The number types with which a layer multiplies its matrices and its inputs."""

    family: Family
    number: str  # "integer" or "float", as the kernels' files are named
    operand_bytes: int
    defines: Defines

    def files(self, *more: str) -> list[str]:
        return ["tile", f"{self.number}_math", "bus", "staging", self.family.product_file, *more]


def _pad(values: Array, axis: int, size: int) -> Array:
    return np.pad(values, [(0, size - length if index == axis else 0) for index, length in enumerate(values.shape)])


def choose_family(info: DeviceInfo, name: str | None) -> Family:
    handle = info.handle
    major = 0
    if info.platform == local_memory.NVIDIA:
        major = cast(int, handle.get_info(cl.device_info.COMPUTE_CAPABILITY_MAJOR_NV))
    runnable = ["tensor-core"] * (major >= 8) + ["cpu"] * (info.kind == "cpu") + ["portable"]
    name = runnable[0] if name in (None, "auto") else name
    if name not in runnable:
        raise DeviceError(
            f"{info.name} cannot run {name!r} kernels; expected {' or '.join(runnable)}", code="no_device"
        )

    local_bytes = local_memory.reported_bytes(info)
    if name == "tensor-core":
        local_bytes = local_memory.probed_bytes(info, local_memory.LARGE_BYTES)
        defines = dict.fromkeys(("ASYNC_COPIES", "NATIVE_CURVES", "USES_BUS"), True)
        family = Family(name, 1, 64, 16, (1, 2, 4, 8), local_bytes, defines, teams_can_wait=True, chains=True)
        return replace(family, warp_groups=major == 9 and _has_warp_groups(handle))
    if name == "cpu":
        flags = _processor_flags()
        # The sums of a tile must fit the vector registers: 32 with AVX-512, else 16.
        lanes, slots = (16, 4) if "avx512bw" in flags else (8, 2)
        # Where other programs take the cores, a team member waits for a time slice in every step, and its waits add up.
        own: Defines = {"VNNI": "avx512_vnni" in flags, "PATIENCE": 1 << 22, "FORGIVEN": 1 << 12}
        return Family(name, lanes, 4, 1, (1, slots), local_bytes, own, teams_can_wait=True)
    if handle.max_work_group_size < 32:
        raise DeviceError(f"{info.name} runs groups of {handle.max_work_group_size} work-items; expected 32 or more")
    extensions = handle.extensions.split()
    dot_products = {
        "KHRONOS_DOT": "cl_khr_integer_dot_product" in extensions,
        "ARM_DOT": "cl_arm_integer_dot_product_int8" in extensions,
    }
    warps = min(4, handle.max_work_group_size // 32)
    # The compiler defines the Khronos extension's feature macros only for OpenCL C 3.0.
    standard = ("-cl-std=CL3.0",) * dot_products["KHRONOS_DOT"]
    return Family("portable", 1, 16, warps, (1, 4), min(local_bytes, 48 << 10), dot_products, build_options=standard)


def _has_warp_groups(handle: cl.Device) -> bool:
    try:
        cl.Program(cl.Context([handle]), kernel_text("probe_warp_groups")).build()
    except cl.Error:
        return False
    return True


def _processor_flags() -> set[str]:
    # A distribution's PoCL targets a whole class of processors, so its macros leave out newer instructions.
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
