"""kernels/wide*.cl on the host: the kernels that multiply a large matrix with many rows, and their times."""

from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import Product, divide_up
from qlstm.engine.operation import Launch, Variant
from qlstm.engine.source import Defines

BLOCK = 64  # The rows that a warp multiplies, and so the fewest that a batch may have
FEWEST_WEIGHTS = 1 << 18  # A smaller matrix stays in a compute unit's cache, so the other kernels read it as cheaply.

_WARPS, _SLOTS = 4, 16
_LAID_TOGETHER, _LAYOUT_WARPS = 8, 8
# In microseconds, as are the tilings' times. They were measured on an H200.
_LAUNCH = 3.0
_LAYOUT_BYTES = 1e6  # of operands that are laid out in one
_FLOAT32_COST = 2.6  # A chunk takes three products.


class _Tiling(NamedTuple):
    """How a group's warps share its work, and the time of one chunk of the depth."""

    warp_tiles: int
    blocks: int
    splits: int
    alone: float  # if it is its compute unit's only group
    shared: float  # for each of several

    @property
    def tiles(self) -> int:
        return self.warp_tiles * _WARPS // (self.blocks * self.splits)


_LARGE, _MEDIUM, _DEEP = _Tiling(2, 2, 1, 0.45, 0.35), _Tiling(1, 1, 1, 0.25, 0.2), _Tiling(1, 1, 4, 0.27, 0.27)


def suits(product: Product, weights: int) -> bool:
    return product.family.name == "tensor-core" and weights >= FEWEST_WEIGHTS


class WideLayout:
    """The launch that lays out the operands. They lie in the spill memory, where the launches after it find them."""

    def __init__(self, device: Device, product: Product, defines: Defines, tables: cl.Buffer, depth: int) -> None:
        self.row_bytes = depth * product.operand_bytes
        self.defines = {**defines, **product.family.tile_defines(_SLOTS, _WARPS), "OPERAND_DEPTH": depth, "SPILL": True}
        files = product.files("gemm_input", "wide_layout", "wide_operands")
        own = {**self.defines, **product.family.tile_defines(_SLOTS, _LAYOUT_WARPS)}
        self.variants = [Variant(device, files, own, [tables], _LAID_TOGETHER * self.row_bytes)]

    def launch(self, rows: int) -> Launch:
        return Launch(self.variants[0], divide_up(rows, _LAID_TOGETHER))

    def microseconds(self, rows: int) -> float:
        return _LAUNCH + rows * self.row_bytes / _LAYOUT_BYTES


class WideProduct:
    """One kernel that calls `multiply_wide` on `tiles` tiles of this `depth`, in each tiling that may pay."""

    def __init__(
        self,
        layout: WideLayout,
        product: Product,
        files: Sequence[str],
        constants: Sequence[cl.Buffer],
        *,
        tiles: int,
        depth: int,
        may_split: bool = True,
    ) -> None:
        device, is_float32 = layout.variants[0].device, product.operand_bytes == 4
        self._tiles, self._units = tiles, device.info.compute_units
        self._chunks = depth * product.operand_bytes // product.family.chunk_bytes
        self._cost = _FLOAT32_COST if is_float32 else 1
        tilings = [_MEDIUM]
        tilings += [_LARGE] * (tiles >= _LARGE.tiles and not is_float32)  # Split values need those registers.
        tilings += [_DEEP] * (may_split and not self._chunks % _DEEP.splits and tiles < self._units // 4)
        files = product.files(*files[:-1], "wide_layout", "wide_loop", "wide", files[-1])
        self._variants = {}
        for each in tilings:
            own = {"WARP_TILES": each.warp_tiles, "WARP_BLOCKS": each.blocks, "DEPTH_SPLITS": each.splits}
            self._variants[each] = Variant(device, files, {**layout.defines, **own}, constants, 0)
        self.variants = list(self._variants.values())

    def launch(self, rows: int) -> Launch:
        tiling = min(self._variants, key=lambda each: self._microseconds(each, rows))
        return Launch(self._variants[tiling], *self._groups(tiling, rows))

    def microseconds(self, rows: int) -> float:
        return min(self._microseconds(each, rows) for each in self._variants)

    def _groups(self, tiling: _Tiling, rows: int) -> tuple[int, int]:
        return divide_up(self._tiles, tiling.tiles), divide_up(rows, BLOCK * tiling.blocks)

    def _microseconds(self, tiling: _Tiling, rows: int) -> float:
        across, down = self._groups(tiling, rows)
        chunk = max(tiling.alone, divide_up(across * down, self._units) * tiling.shared)
        return _LAUNCH + self._chunks / tiling.splits * chunk * self._cost
