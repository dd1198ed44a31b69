"""kernels/lstm.cl on the host: its workspace, its variants, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qlstm.engine.device import Device
from qlstm.engine.families import PLANES, divide_up, round_up
from qlstm.engine.gemm import GemmOperation, Product
from qlstm.engine.operation import Launch, StatePlace, Variant
from qlstm.engine.source import Defines
from qlstm.errors import InvalidModel
from qlstm.model import GATES, Array, Lstm, gate_names

# A work-item keeps its share of a session's cells in private memory, which drivers limit.
MAX_CELLS = 1 << 15
_CPU_BLOCKS = 4


@dataclass(frozen=True)
class LstmArithmetic:
    """The part of an LSTM kernel that depends on its number type."""

    product: Product
    defines: Defines
    matrices: list[Array]  # input, recurrent and projection weights, each [channel, depth]
    channels: list[Array]  # the arrays of lstm_layout.cl's enum
    tables: Array
    input_product: GemmOperation  # the input term of every step at once


def gate_values(layer: Lstm, field: str, dtype: str, read: Callable[[str], Array | None] | None = None) -> Array:
    """One of GateNames' fields for all four gates, as [gate, cell, ...], with zeros where a gate has none."""
    found = [(read or layer.values)(getattr(gate_names(gate), field)) for gate in GATES]
    shape = next((values.shape for values in found if values is not None), (layer.cells,))
    return np.stack([np.zeros(shape, dtype) if values is None else values.astype(dtype) for values in found])


class LstmOperation:
    def __init__(self, device: Device, layer: Lstm, place: StatePlace, arithmetic: LstmArithmetic) -> None:
        if layer.cells > MAX_CELLS:
            raise InvalidModel(f"an lstm has {layer.cells} cells; the kernels take up to {MAX_CELLS}")
        family, operand_bytes = arithmetic.product.family, arithmetic.product.operand_bytes
        self._device, self._layer, self._arithmetic = device, layer, arithmetic
        self._constants = [
            device.constant(np.concatenate([family.pack(m, operand_bytes) for m in arithmetic.matrices])),
            device.constant(np.concatenate([family.pad_channels(values) for values in arithmetic.channels])),
            device.constant(arithmetic.tables),
        ]
        self._sizes = {"INPUT": layer.input.size, "STATE": layer.output.size, "HIDDEN": layer.cells}
        self._defines: Defines = {
            **arithmetic.product.defines,
            **arithmetic.defines,
            **{f"{name}_DEPTH": family.depth(size, operand_bytes) for name, size in self._sizes.items()},
            **{f"{name}_STRIDE": family.stride(size, operand_bytes) for name, size in self._sizes.items()},
            "INPUTS": layer.input.size,
            "CELLS": layer.cells,
            "OUTPUTS": layer.output.size,
            "CIFG": layer.cifg,
            "PEEPHOLE": layer.peephole,
            "LAYER_NORM": layer.layer_norm,
            "PROJECTION": layer.projection,
            "ROW_BYTES": place.row_bytes,
            "CELL_OFFSET": place.offsets["cell_state"],
            "STATE_OFFSET": place.offsets["output_state"],
        }
        self._step, self._sequence = self._variants(sequence=False), self._variants(sequence=True)
        own = [*self._step.values(), *self._sequence.values()]
        self.variants = [*own, *arithmetic.input_product.variants]
        spill = max(variant.spill_bytes or 0 for variant in own)
        self.bytes_per_step = max(arithmetic.input_product.bytes_per_step, layer.output.nbytes, spill)

    def plan(self, sessions: int, steps: int) -> list[Launch]:
        choices = self._step if steps == 1 else self._sequence
        units = self._device.info.compute_units
        if self._device.family.is_cpu:
            size = max((size for size in choices if size * units <= sessions), default=min(choices))
        else:
            # Every group reads all the weights, so take the fewest groups that still occupy the device.
            size = min((size for size in choices if size * units >= sessions), default=max(choices))
        hoisted = [] if steps == 1 else self._arithmetic.input_product.plan(sessions, steps)
        return [*hoisted, Launch(choices[size], divide_up(sessions, size))]

    def _variants(self, sequence: bool) -> dict[int, Variant]:
        """Variants by the sessions in a group. Only the smallest may spill."""
        family = self._arithmetic.product.family
        shapes = [(slots, 1) for slots in family.slot_choices]
        if family.is_cpu:
            shapes.append((family.slot_choices[-1], _CPU_BLOCKS))
        variants = {family.block(slots) * blocks: self._variant(sequence, slots, blocks) for slots, blocks in shapes}
        return {size: v for size, v in variants.items() if size == min(variants) or not v.spill_bytes}

    def _variant(self, sequence: bool, slots: int, blocks: int) -> Variant:
        product = self._arithmetic.product
        family, operand_bytes = product.family, product.operand_bytes
        sessions = family.block(slots) * blocks
        warps = min(family.max_warps, divide_up(self._layer.cells, family.tile_rows) * blocks)

        areas = {
            name: sessions * family.stride(size, operand_bytes) * operand_bytes for name, size in self._sizes.items()
        }
        if sequence:
            areas["INPUT"] = 0
        # lstm_norm.cl's norm_workspace: 16 bytes of statistics, and as much for each part of the sums.
        parts = warps * (family.tile_rows if family.name == "portable" else 1)
        areas["NORM"] = sessions * PLANES * 16 * (1 + parts) if self._layer.layer_norm else 0
        offsets, total = {}, 0
        for name, size in areas.items():
            offsets[f"{name}_AREA"] = total
            total += round_up(size, 64)
        spill = total > family.local_bytes

        defines = {**self._defines, **family.tile_defines(slots, warps), **offsets}
        defines |= {"SEQUENCE": sequence, "BLOCKS": blocks, "WORKSPACE_BYTES": total, "SPILL": spill}
        files = product.files("lstm_layout", f"{product.number}_lstm_math", "lstm_norm", "lstm")
        return Variant(self._device, files, defines, self._constants, spill_bytes=total if spill else 0)
