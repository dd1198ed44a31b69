"""kernels/gemm.cl on the host: its variants, and the constants of low-precision GEMM."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qlstm.engine import wide
from qlstm.engine.device import Device
from qlstm.engine.families import CHAIN_BYTES, ROW_PADDING, Family, Product, divide_up
from qlstm.engine.operation import Launch, Link, Variant
from qlstm.engine.source import C_TYPES, Defines
from qlstm.model import Array, FixedPointStage, FloatStage, GemmSpec, IntegerStage

_MAX_STAGED_BYTES = 200 << 10
_LINKED_STEPS = 4  # This many steps of a short sequence share one read of the weights.
_SPLIT_BYTES, _SPLIT_TILES = 1 << 18, 2  # From so many bytes of weights on, a group may take only so many tiles.
_WIDE_WORK = {1: 15e6, 2: 6e6, 4: 8e6}  # A wide product is quicker from this much on, by the bytes of an operand.
_LATENCY_BYTES = 100e3  # A group could read so much in the time that it waits for the first of a block's values.
_STREAMED_TILES = {1: 96, 2: 96, 4: 48}  # With up to so many, a product keeps up with an input that crosses the bus.
_STAGING_TURNS = 0.4  # The time that a group takes to stage its operands, in turns of its warps


class GemmOperation:
    """`weights` is [outputs, inputs], with any extra tiles after; `channels` holds the kernel's per-output arrays."""

    reads_input = False  # Whether it reads the model's input. The model's lowering sets it.

    def __init__(
        self,
        device: Device,
        product: Product,
        defines: Defines,
        weights: Array,
        channels: Sequence[Array],
        output_dtype: str,
        windows: int = 1,
    ) -> None:
        family, operand_bytes = product.family, product.operand_bytes
        self._windows, self._family, self._operand_bytes = windows, family, operand_bytes
        self._compute_units = device.info.compute_units
        inputs, outputs = weights.shape[1], len(channels[0])
        self.bytes_per_step = windows * outputs * np.dtype(output_dtype).itemsize
        self._tiles = tiles = divide_up(outputs, family.tile_channels)
        self._group_rows = divide_up(tiles, family.max_warps)
        # Warps beyond the tiles still help to stage the operands.
        warps = max(divide_up(tiles, self._group_rows), min(family.max_warps, 4))

        constants = [
            device.constant(family.pack(weights, operand_bytes)),
            device.constant(np.concatenate([family.pad_channels(values).view(np.int32) for values in channels])),
        ]
        parts = "gemm_input", f"{product.number}_gemm_stage", "planes", "gemm_output"
        files = product.files(*parts, "gemm")
        self._depth = depth = family.depth(inputs, operand_bytes)
        sizes: Defines = {"INPUTS": inputs, "DEPTH": depth, "OUTPUTS": outputs, "OUTPUT_TYPE": C_TYPES[output_dtype]}
        defines = {**product.defines, **sizes, **defines}
        self._by_block: dict[int, Variant] = {}
        self._staged_whole: set[int] = set()  # The blocks whose groups can take several turns
        # With no gates to hold, tensor cores have registers for twice the sessions.
        fewest, most = family.slot_choices[0], family.slot_choices[-1]
        for slots in (fewest, most, 2 * most) if family.name == "tensor-core" else (fewest, most):
            room = min(family.local_bytes, _MAX_STAGED_BYTES) // (family.block(slots) * operand_bytes)
            spans = divide_up(depth, (room - 16) // ROW_PADDING * ROW_PADDING)
            span = family.depth(divide_up(depth, spans), operand_bytes)
            tiling = {**family.tile_defines(slots, warps), "SPAN": span, "STRIDE": family.stride(span, operand_bytes)}
            self._staged_whole |= {family.block(slots)} if spans == 1 and not family.is_cpu else set()
            self._by_block[family.block(slots)] = Variant(device, files, {**defines, **tiling}, constants)
        self.variants = list(self._by_block.values())
        self._splits: dict[int, Variant] = {}
        self._wide = None
        if defines.get("WEIGHT_ZERO_POINT"):
            return
        if not family.is_cpu and family.max_warps >= 2 * _SPLIT_TILES and constants[0].size >= _SPLIT_BYTES:
            self._splits = self._split_variants()
            self.variants += self._splits.values()
        if wide.suits(product, inputs * outputs):
            self._wide = wide.WideProduct(device, product, [*parts, "wide_gemm"], defines, [weights], constants[1:])
            self.variants += self._wide.variants

    def _split(self, slots: int, warps: int, tiles: int) -> Link:
        """A group that stages the whole depth and has so many tiles. Its warps share each of them."""
        family, base = self._family, self.variants[0]
        stride, parts = family.stride(self._depth, self._operand_bytes), (warps - tiles) * family.tile_channels * 4
        own = {**family.tile_defines(slots, warps), "SPAN": self._depth, "STRIDE": stride, "SPLITS": warps // tiles}
        local_bytes = family.block(slots) * (stride * self._operand_bytes + parts)
        return Link(replace(base, defines={**base.defines, **own}), local_bytes)

    def _split_variants(self) -> dict[int, Variant]:
        """By their block: a narrow one, and the widest that fits."""
        family, fitting = self._family, {}
        for slots in family.slot_choices:
            split = self._split(slots, min(family.max_warps, 16 if slots == 1 else 8), _SPLIT_TILES)
            if split.local_bytes <= min(family.local_bytes, _MAX_STAGED_BYTES // 2):
                fitting[family.block(slots)] = split.variant
        return {block: fitting[block] for block in sorted(fitting) if block in (min(fitting), max(fitting))}

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        count = sessions * steps * self._windows
        launch = self._split_launch(count) or self._whole_launch(count)
        keeps_up = launch.streams and self.reads_input and self._tiles <= _STREAMED_TILES[self._operand_bytes]
        if self._wide and not keeps_up and self._wide.work(count) >= _WIDE_WORK[self._operand_bytes]:
            return [self._wide.launch(count)]
        return [launch]

    def _split_launch(self, count: int) -> Launch | None:
        """Groups that each take many tiles would leave most of the device idle."""
        units, rows = self._compute_units, divide_up(self._tiles, _SPLIT_TILES)
        if not self._splits or 2 * divide_up(count, list(self._by_block)[1]) * self._group_rows > units:
            return None
        block = min(self._splits) if divide_up(count, min(self._splits)) * rows <= units else max(self._splits)
        return Launch(self._splits[block], divide_up(count, block), rows, rows * self._windows, relays=True)

    def _whole_launch(self, count: int) -> Launch:
        narrow, *others = self._by_block
        # Narrower blocks read the weights more often, which pays only while it puts idle compute units to work.
        block = others[0] if divide_up(count, others[0]) <= self._compute_units else others[-1]
        if count <= narrow or divide_up(count, narrow) * self._group_rows <= 2 * self._compute_units:
            block = narrow
        groups, rows = divide_up(count, block), self._group_rows
        if block in self._staged_whole:
            rows = min((1, rows), key=lambda rows: self._turns(groups, rows))
        streams = block in self._staged_whole and rows == self._windows == 1 and "USES_BUS" in self._family.defines
        return Launch(self._by_block[block], groups, rows, rows * self._windows, streams=streams)

    def first_plan(self, sessions: int, steps: int, sequences: bool) -> list[Launch]:
        block, rows = list(self._by_block)[1], self._group_rows
        groups = divide_up(sessions * steps * self._windows, block)
        return [Launch(self._by_block[block], groups, rows, rows * self._windows)]

    def links(self, sessions: int, sequence: bool) -> list[Link]:
        family, depth, base = self._family, self._depth, self.variants[0]
        stride, count = family.stride(depth, self._operand_bytes), sessions * self._windows
        row_bytes, wanted = stride * self._operand_bytes, count * (_LINKED_STEPS if sequence else 1)
        fitting = [each for each in family.slot_choices if family.block(each) * row_bytes <= family.link_bytes]
        slots = max((each for each in fitting if family.block(each) <= wanted), default=family.slot_choices[0])
        defines = {**base.defines, **family.tile_defines(slots, family.max_warps), "SPAN": depth, "STRIDE": stride}
        weight_bytes = base.constants[0].size * count // family.block(slots)
        return [Link(replace(base, defines=defines), family.block(slots) * row_bytes, weight_bytes)]

    def team_link(self, sessions: int) -> Link | None:
        """The split in which a group reads the least."""
        family, warps, choices = self._family, self._family.max_warps, []
        for slots, power in itertools.product(family.slot_choices, range(warps.bit_length())):
            block, tiles = family.block(slots), 1 << power
            blocks, rows = divide_up(sessions * self._windows, block), divide_up(self._tiles, tiles)
            groups = min(blocks, self._compute_units // rows)
            link = self._split(slots, warps, tiles)._replace(groups=groups, group_rows=rows)
            if groups and link.local_bytes + CHAIN_BYTES <= family.local_bytes:
                read = (2 * block + tiles * family.tile_channels) * self._depth * self._operand_bytes
                choices.append((divide_up(blocks, groups) * (read + _LATENCY_BYTES), link))
        if not choices or self.variants[0].defines.get("WEIGHT_ZERO_POINT"):
            return None
        return min(choices, key=lambda choice: choice[0])[1]

    def _turns(self, groups: int, rows: int) -> float:
        return divide_up(groups * rows, self._compute_units) * (self._group_rows / rows + _STAGING_TURNS)


def operand_shift(family: Family, dtype: str) -> int:
    """What staging adds to a code, by flipping its top bit: VNNI wants uint8, and other products int8."""
    return 128 * (bool(family.defines.get("VNNI")) - (dtype == "uint8"))


def integer_product(family: Family, shift: int, *matrices: Array) -> Product:
    symmetric = family.is_cpu and all(matrix.min() > -128 for matrix in matrices)
    return Product(family, "integer", 1, {"OPERAND_FLIP": abs(shift), "SYMMETRIC_WEIGHTS": symmetric})


def fold_zero_point(weights: Array, zero_point: int, bias: Array | None) -> Array:
    """The bias that makes `weights @ x + it` equal `weights @ (x - zero_point) + bias`."""
    folded: Array = -zero_point * weights.sum(axis=-1, dtype=np.int64) + (0 if bias is None else bias)
    return folded.astype(np.int32)


def integer_gemm(device: Device, spec: GemmSpec) -> GemmOperation:
    family, stage = device.family, spec.stage
    inputs, outputs = spec.b.shape
    shift = operand_shift(family, spec.a_dtype)
    centred = spec.b.T.astype(np.int16) - spec.b_zero_point
    bias = fold_zero_point(centred, spec.a_zero_point + shift, spec.bias)

    # Weights that fit int8 without their zero point need no correction while running.
    weight_zero_point = 0
    if centred.min() < -128 or centred.max() > 127:
        weight_zero_point = spec.b_zero_point - (128 if spec.b.dtype == np.uint8 else 0)
    weights = (centred + weight_zero_point).astype(np.int8)
    if weight_zero_point:
        weights = np.concatenate([family.pad_channels(weights), np.ones((family.tile_channels, inputs), np.int8)])

    name, offset = "NO_STAGE", 0
    if isinstance(stage, FixedPointStage):
        name, offset = "FIXED_POINT_STAGE", stage.zero_point
    elif isinstance(stage, IntegerStage | FloatStage):
        name, offset = "INTEGER_STAGE" if isinstance(stage, IntegerStage) else "FLOAT_STAGE", stage.offset
    channels = [
        bias,
        *(stage.columns(outputs) if stage else [np.zeros(outputs, np.int32)] * 2),
        np.array([offset], np.int32),
    ]
    lowest, highest = stage.bounds if stage else (0, 0)
    defines: Defines = {
        "WEIGHT_ZERO_POINT": weight_zero_point,
        "STAGE": name,
        "ONLY_SHRINKS": bool((channels[2] < 0).all()),
        "SMALL_OFFSET": bool(abs(offset) < 1 << 16),
        "LOWEST": lowest,
        "HIGHEST": highest,
    }
    return GemmOperation(device, integer_product(family, shift, weights), defines, weights, channels, spec.output_dtype)
