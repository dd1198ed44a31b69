"""kernels/wide_*.cl on the host: the kernels that multiply a large matrix with many rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import Product, divide_up
from qlstm.engine.operation import Launch, Variant
from qlstm.engine.source import Defines
from qlstm.model import Array

FEWEST_WEIGHTS = 1 << 19  # With fewer, a second copy of the weights and more kernels gain too little.

_STAGE_BYTES = 128  # of each row and channel
_LOCAL_BYTES = 96 << 10  # of the largest shape
_WARP_ROWS = 16
_BUSY_SHARE = 0.7  # of the compute units


class _Shape(NamedTuple):
    """A group's part of the product. A larger one reads less from the cache, whose speed is the limit."""

    rows: int
    channels: int


_SHAPES = _LARGEST, _, _ = _Shape(128, 256), _Shape(128, 128), _Shape(64, 64)


def suits(product: Product, weights: int) -> bool:
    family = product.family
    return family.warp_groups and family.local_bytes >= _LOCAL_BYTES and weights >= FEWEST_WEIGHTS


def _pack(matrices: Sequence[Array], tile_run: int) -> Array:
    """Joins [channel, input] matrices along their depth, in the order that kernels/wide_stage.cl describes."""
    stage, padding = _STAGE_BYTES // matrices[0].itemsize, -len(matrices[0]) % _LARGEST.channels
    joined = np.hstack([np.pad(matrix, [(0, padding), (0, -matrix.shape[1] % stage)]) for matrix in matrices])
    words = np.ascontiguousarray(joined).view(np.uint32)[None]
    if joined.dtype == np.float32:
        high = (words + 0x1000) & 0xFFFFE000
        words = np.vstack([high, (joined - high.view(np.float32)).view(np.uint32)])
    # From [part, runs, neighbour, tile in a run, pair of planes, plane in it, chunk, neighbour, quarter]
    # to   [runs, tile in a run, pair of planes, chunk, part, quarter, neighbour, plane in it, neighbour].
    split = words.reshape(len(words), -1, 4, tile_run, 2, 2, words.shape[2] // 16, 4, 4)
    return split.transpose(1, 3, 4, 6, 0, 8, 2, 5, 7).ravel()


class WideProduct:
    """A kernel that calls `multiply_wide`, in each shape that suits it. The last of `files` holds it."""

    def __init__(
        self,
        device: Device,
        product: Product,
        files: Sequence[str],
        defines: Defines,
        matrices: Sequence[Array],
        constants: Sequence[cl.Buffer],
        tile_run: int = 1,
    ) -> None:
        self._channels, self._compute_units = len(matrices[0]), device.info.compute_units
        self._has_windows = defines.get("WINDOWS", 1) != 1
        family, stages = product.family, sum(divide_up(matrix[0].nbytes, _STAGE_BYTES) for matrix in matrices)
        self._row_bytes = stages * _STAGE_BYTES
        files = product.files(*files[:-1], "wide_stage", "wide_wgmma", "wide_loop", files[-1])
        # SPILL makes the functions that store operands take global memory.
        defines = {**defines, "ALL_STAGES": stages, "TILE_RUN": tile_run, "SPILL": True}
        constants = [device.constant(_pack(matrices, tile_run)), *constants]
        # Integers and float32 need a second set of sums, for which the largest shape has no registers.
        takes_largest = product.operand_bytes == 2 and self._channels >= 8 * _LARGEST.channels
        self._by_shape: dict[_Shape, Variant] = {}
        for shape in _SHAPES[not takes_largest :]:
            own = {**family.tile_defines(2, shape.rows // _WARP_ROWS), "GROUP_CHANNELS": shape.channels}
            self._by_shape[shape] = Variant(device, files, {**defines, **own}, constants)
        self.variants = list(self._by_shape.values())

    def work(self, rows: int) -> float:
        """Each compute unit's share, in bytes of operands times channels."""
        return rows * self._row_bytes * self._channels / self._compute_units

    def launch(self, rows: int) -> Launch:
        """The largest shape that keeps most compute units busy."""
        for shape in self._by_shape:
            across, down = divide_up(self._channels, shape.channels), divide_up(rows, shape.rows)
            if across * down >= _BUSY_SHARE * self._compute_units:
                break
        row_steps = 0 if self._has_windows else shape.rows
        return Launch(self._by_shape[shape], across, down, input_reads=across, scatters=True, row_steps=row_steps)
