"""The least time that an int8 shape could take on a device, from limits measured on it in the same run."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyopencl as cl

from benchmarks.shapes import Layer, Load
from qlstm.engine import Device, host_memory
from qlstm.engine.gemm import integer_product
from qlstm.engine.source import program_source

_CHAINS, _TURNS = 8, 1 << 15
_COPIED_BYTES = 16 << 20


@dataclass(frozen=True)
class Limits:
    launch_us: float
    bus_bytes_per_us: float
    multiplications_per_us: float

    def floor_us(self, layer: Layer, load: Load) -> float:
        """One launch, and the larger of the bus's time (both directions at once) and the products' time."""
        steps = load.sessions * load.steps
        weights = 4 * layer.cells * (layer.inputs + layer.outputs) + layer.cells * layer.projection
        moving = steps * max(layer.inputs, layer.outputs) / self.bus_bytes_per_us
        return self.launch_us + max(moving, steps * weights / self.multiplications_per_us)


def measure_limits(device: Device) -> Limits:
    family, queue = device.family, device.queue()
    tensor_cores, warps = family.name == "tensor-core", min(family.max_warps, 8)
    defines = {**family.tile_defines(1, warps), "CHAINS": _CHAINS, "TENSOR_CORES": tensor_cores}
    source = program_source(integer_product(family, 0).files(), defines)
    source += Path(__file__).with_suffix(".cl").read_text()

    # The engine runs its smallest batches on the calling thread where it can.
    nothing, quick_queue = cl.Kernel(device.program(source, True), "nothing"), device.queue(inline=True)
    launch = _least(lambda: cl.enqueue_nd_range_kernel(quick_queue, nothing, (1,), (1,)), 200)

    host, target = host_memory.allocate(queue, _COPIED_BYTES), device.buffer(queue, _COPIED_BYTES)
    copy = _least(lambda: cl.enqueue_copy(queue, target, host.bytes), 5)

    group = warps * family.warp_size
    items = 4 * device.info.compute_units * group
    products, result = cl.Kernel(device.program(source), "products"), device.buffer(queue, 64 * (items + 2))
    busy = _least(lambda: products(queue, (items,), (group,), result, np.int32(_TURNS)), 5)
    # One work-item's share of an mma, or of a chunk.
    per_turn = _CHAINS // 2 * 16 * 8 * 32 // 32 if tensor_cores else 2 * _CHAINS * family.chunk_bytes * family.lanes
    return Limits(launch, _COPIED_BYTES / copy, items * _TURNS * per_turn / busy)


def _least(start: Callable[[], cl.Event], calls: int) -> float:
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        start().wait()
        times.append(time.perf_counter() - began)
    return min(times) * 1e6
