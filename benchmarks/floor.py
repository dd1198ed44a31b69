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

_TURNS = 1 << 15
_COPIED_BYTES = 16 << 20
_SECONDS = 0.3  # For each limit. A shared machine is slow for moments.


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
    chains = 4 if family.is_cpu and family.lanes == 8 else 8  # Two sums each, which must fit the registers
    defines = {**family.tile_defines(1, warps), "CHAINS": chains, "TENSOR_CORES": tensor_cores}
    source = program_source(integer_product(family, 0).files(), defines)
    source += Path(__file__).with_suffix(".cl").read_text()

    # The engine runs its smallest batches on the calling thread where it can.
    nothing, quick_queue = cl.Kernel(device.program(source, True), "nothing"), device.queue(inline=True)
    launch = _least(lambda: cl.enqueue_nd_range_kernel(quick_queue, nothing, (1,), (1,)))

    host, target = host_memory.allocate(queue, _COPIED_BYTES), device.buffer(queue, _COPIED_BYTES)
    copy = _least(lambda: cl.enqueue_copy(queue, target, host.bytes))

    # A processor's threads are slow to wake, so one core is timed and stands for all.
    group, units = warps * family.warp_size, device.info.compute_units
    items, copies = (1, units) if family.is_cpu else (4 * units * group, 1)
    products, result = cl.Kernel(device.program(source, True), "products"), device.buffer(quick_queue, 64 * (items + 2))
    products.set_args(result, np.int32(_TURNS))
    busy = _least(lambda: cl.enqueue_nd_range_kernel(quick_queue, products, (items,), (group,)))
    # One work-item's share of an mma, or of a chunk.
    per_turn = chains // 2 * 16 * 8 * 32 // 32 if tensor_cores else 2 * chains * family.chunk_bytes * family.lanes
    return Limits(launch, _COPIED_BYTES / copy, copies * items * _TURNS * per_turn / (busy - launch))


def _least(start: Callable[[], cl.Event]) -> float:
    start().wait()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while time.perf_counter() < end or not times:
        began = time.perf_counter()
        start().wait()
        times.append(time.perf_counter() - began)
    return min(times) * 1e6
