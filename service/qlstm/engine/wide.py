"""kernels/wide*.cl on the host: the kernels that multiply a large matrix with many rows."""

from collections.abc import Sequence

import pyopencl as cl

from qlstm.engine.device import Device
from qlstm.engine.families import Product, divide_up
from qlstm.engine.operation import Launch, Variant
from qlstm.engine.source import Defines

FEWEST_WEIGHTS = 1 << 19  # With fewer, laying the rows out takes longer than it gains.

_WARPS, _SLOTS, _GROUP_TILES, _GROUP_ROWS = 4, 16, 4, 128
_LAID_TOGETHER, _LAYOUT_WARPS = 8, 8


def suits(product: Product, weights: int, tiles: int) -> bool:
    """float32 takes three products, and is bound by them in any kernel."""
    is_large = weights >= FEWEST_WEIGHTS and tiles >= _GROUP_TILES
    return product.family.name == "tensor-core" and product.operand_bytes < 4 and is_large


class WideKernels:
    """A launch that lays out rows of `depth` operands in the spill memory, and the products that read them there."""

    def __init__(
        self, device: Device, product: Product, defines: Defines, tables: cl.Buffer, depth: int, *more_files: str
    ) -> None:
        self._device, self._product, self.row_bytes = device, product, depth * product.operand_bytes
        self._defines = {**defines, "OPERAND_DEPTH": depth, "SPILL": True}
        files = product.files(*more_files, "gemm_input", "wide_layout", "wide_operands")
        own = {**self._defines, **product.family.tile_defines(_SLOTS, _LAYOUT_WARPS)}
        self.variants = [Variant(device, files, own, [tables], _LAID_TOGETHER * self.row_bytes)]
        self._tiles: list[int] = []

    def add(self, files: Sequence[str], constants: Sequence[cl.Buffer], tiles: int) -> None:
        """Appends a kernel that calls `multiply_wide`."""
        files = self._product.files(*files[:-1], "wide_layout", "wide_loop", files[-1])
        defines = {**self._defines, **self._product.family.tile_defines(_SLOTS, _WARPS)}
        self.variants.append(Variant(self._device, files, defines, constants, 0))
        self._tiles.append(tiles)

    def plan(self, rows: int, fewest_bytes: float) -> list[Launch]:
        """No launches if each compute unit would multiply less than `fewest_bytes` of rows by a group's tiles."""
        down = divide_up(rows, _GROUP_ROWS)
        work = rows * self.row_bytes * divide_up(self._tiles[0], _GROUP_TILES) / self._device.info.compute_units
        if rows < _GROUP_ROWS or work < fewest_bytes:
            return []
        layout, *products = self.variants
        launches = [Launch(layout, divide_up(rows, _LAID_TOGETHER))]
        for variant, tiles in zip(products, self._tiles, strict=True):
            # Four outputs of float16 or more from each of eight work-items cross a bus at its full rate.
            writes_runs = self._product.number == "float" and variant.files[-1] != "wide_gates"
            launches.append(Launch(variant, divide_up(tiles, _GROUP_TILES), down, writes_runs=writes_runs))
        return launches
