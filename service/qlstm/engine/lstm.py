"""kernels/lstm.cl on the host: its constants and its variants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from qlstm.engine import wide
from qlstm.engine.device import Device
from qlstm.engine.families import Product
from qlstm.engine.gemm import GemmOperation
from qlstm.engine.lstm_shapes import Shape, ShapeChooser
from qlstm.engine.operation import Launch, Link, StatePlace, Variant
from qlstm.engine.source import C_TYPES, Defines, as_settings
from qlstm.errors import InvalidModel
from qlstm.model import GATES, Array, Lstm, gate_names

# A work-item keeps its share of a session's cells in private memory, which drivers limit.
MAX_CELLS = 1 << 15
_CELL_RUN = 4  # kernels/wide_gates.cl moves this many cells at a time.
# The wide kernels are quicker from this much on, by the bytes of an operand. Integer cells take long in any kernel.
_WIDE_WORK = {1: 190e6, 2: 48e6, 4: 36e6}


@dataclass(frozen=True)
class LstmArithmetic:
    """The part of an LSTM kernel that depends on its number type."""

    product: Product
    cell_files: tuple[str, ...]
    defines: Defines
    scaling: Defines  # more macros: the integers in which layers of one shape differ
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
    """A layer that `has_twin` of the same shape shares its programs with that one."""

    def __init__(
        self, device: Device, layer: Lstm, place: StatePlace, arithmetic: LstmArithmetic, has_twin: bool = False
    ) -> None:
        if layer.cells > MAX_CELLS:
            raise InvalidModel(f"an lstm has {layer.cells} cells; the kernels take up to {MAX_CELLS}")
        family, operand_bytes = arithmetic.product.family, arithmetic.product.operand_bytes
        self._device, self._arithmetic = device, arithmetic
        self._files = "waiting", "team", "lstm_layout", "lstm_sums", *arithmetic.cell_files
        offsets = {"CELL_OFFSET": "cell_state", "STATE_OFFSET": "output_state", "IDLE_OFFSET": "idle_steps"}
        own = {macro: place.offsets[name] for macro, name in offsets.items() if name in place.offsets}
        settings: Defines = {**arithmetic.scaling, **own}
        numbers: list[int] = []
        if has_twin:
            settings, numbers = as_settings(settings, arithmetic.tables.nbytes // 4)
        self._constants = [
            device.constant(np.concatenate([family.pack(m, operand_bytes) for m in arithmetic.matrices])),
            device.constant(np.concatenate([family.pad_channels(values) for values in arithmetic.channels])),
            device.constant(np.append(arithmetic.tables.view(np.int32), np.array(numbers, np.int32))),
        ]
        sizes = {"INPUT": layer.input.size, "STATE": layer.output.size, "HIDDEN": layer.cells}
        self._defines: Defines = {
            **arithmetic.product.defines,
            **arithmetic.defines,
            **{f"{name}_DEPTH": family.depth(size, operand_bytes) for name, size in sizes.items()},
            **{f"{name}_STRIDE": family.stride(size, operand_bytes) for name, size in sizes.items()},
            "INPUTS": layer.input.size,
            "CELLS": layer.cells,
            "OUTPUTS": layer.output.size,
            "CIFG": layer.cifg,
            "PEEPHOLE": layer.peephole,
            "LAYER_NORM": layer.layer_norm,
            "PROJECTION": layer.projection,
            "ROW_BYTES": place.row_bytes,
            **settings,
        }
        self._chooser = chooser = ShapeChooser(layer, family, operand_bytes, device.info.compute_units)
        built = {sequence: chooser.worth_building(sequence) for sequence in (False, True)}
        self._best_shape = cache(lambda sequence, sessions, waiting: chooser.best(built[sequence], sessions, waiting))
        self._can_stream = cache(chooser.can_stream)
        self._by_shape = {shape: self._variant(shape) for shapes in built.values() for shape in shapes}
        self._wide = self._wide_products(layer)
        self.input_product = arithmetic.input_product
        self.variants = [*self._by_shape.values(), *arithmetic.input_product.variants]
        spill = max(variant.spill_bytes or 0 for variant in self.variants)
        self.bytes_per_step = max(arithmetic.input_product.bytes_per_step, layer.output.nbytes, spill)
        self.variants += [variant for product in self._wide for variant in product.variants]

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        shape = self._best_shape(steps > 1, self._chooser.bucket(sessions), waiting)
        if steps == 1 and self._wide and self._is_wide_quicker(shape, sessions):
            return [product.launch(sessions) for product in self._wide]
        hoisted = self.input_product.plan(sessions, steps, waiting) if shape.sequence else []
        long_runs = shape.sequence or shape.team == 1
        variant, streams = self._by_shape[shape], self._can_stream(shape)
        launch = Launch(variant, shape.groups(sessions), input_reads=shape.team, writes_runs=long_runs, streams=streams)
        return [*hoisted, launch._replace(relays=variant.marks_end and not shape.sequence)]

    def _is_wide_quicker(self, shape: Shape, sessions: int) -> bool:
        operand_bytes = self._arithmetic.product.operand_bytes
        keeps_up = self.input_product.reads_input and self._can_stream(shape) and operand_bytes < 4
        return not keeps_up and self._wide[0].work(sessions) >= _WIDE_WORK[operand_bytes]

    def first_plan(self, sessions: int, steps: int, sequences: bool) -> list[Launch]:
        # A sequence's kernel runs single steps too. The shape suits a few sessions on each compute unit.
        shape = self._best_shape(sequences or steps > 1, 4 * self._device.info.compute_units, False)
        hoisted = self.input_product.first_plan(sessions, steps, sequences) if shape.sequence else []
        return [*hoisted, Launch(self._by_shape[shape], shape.groups(sessions), input_reads=shape.team)]

    def links(self, sessions: int, sequence: bool) -> list[Link]:
        own = self._link(self._chooser.lone_shape(sequence, sessions))
        return [*(self.input_product.links(sessions, sequence) if sequence else []), own]

    def team_link(self, sessions: int) -> Link | None:
        shape = replace(self._best_shape(False, sessions, True), warps=self._device.family.max_warps)
        groups = shape.groups(sessions)
        return self._link(shape)._replace(groups=groups) if groups <= self._device.info.compute_units else None

    def _link(self, shape: Shape) -> Link:
        local_bytes = self._chooser.workspace(shape)["WORKSPACE_BYTES"]
        return Link(self._variant(shape), local_bytes, self._chooser.weight_bytes(shape))

    def _wide_products(self, layer: Lstm) -> list[wide.WideProduct]:
        """A step for many sessions. Layer norm needs all cells in one group, and a GRU has other sums."""
        product, matrices = self._arithmetic.product, self._arithmetic.matrices
        is_plain = not layer.layer_norm and not {"CELL_KIND", "GATES_OFFSET"} & self._defines.keys()
        if not (is_plain and wide.suits(product, sum(each.size for each in matrices))):
            return []
        files = *self._files, "gemm_input", "planes"
        defines = {**self._defines, "OUTPUT_TYPE": C_TYPES[layer.output.dtype]}
        kernels = [("wide_gates", matrices[:2], _CELL_RUN), ("wide_projection", matrices[2:], 1)]
        return [
            wide.WideProduct(self._device, product, [*files, name], defines, own, self._constants[1:], run)
            for name, own, run in kernels
            if own
        ]

    def _variant(self, shape: Shape) -> Variant:
        product, chooser = self._arithmetic.product, self._chooser
        workspace, spills = chooser.workspace(shape), chooser.spills(shape)
        defines = {**self._defines, **product.family.tile_defines(shape.slots, shape.warps), **workspace}
        defines |= {"SEQUENCE": shape.sequence, "BLOCKS": shape.blocks, "RESIDENT": shape.resident, "SPILL": spills}
        defines |= {"TEAM": shape.team, "SPLITS": chooser.splits(shape), "MAILBOX_WORDS": chooser.mailbox_words(shape)}
        defines["GATE_SPLITS"] = chooser.gate_splits(shape)
        files = product.files(*self._files, "lstm_norm", "lstm")
        spill_bytes = workspace["WORKSPACE_BYTES"] * spills
        variant = Variant(self._device, files, defines, self._constants, spill_bytes, chooser.mail_bytes(shape))
        return replace(variant, single_steps=not shape.sequence)
