"""kernels/fused.cl on the host: writes out a kernel's stages, and lays out its constants and its work memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qlstm.engine.activations import operator_macros
from qlstm.engine.arena import NarrowTypes, plan_places
from qlstm.engine.device import Device
from qlstm.engine.families import divide_up, round_up
from qlstm.engine.merging import merge_stages
from qlstm.engine.operation import Launch, Link, Variant, item_group_size, item_groups
from qlstm.engine.schedule import Argument, FunctionCall, Fused, Home, Value
from qlstm.engine.source import C_TYPES, Define, literal
from qlstm.model import Array

_FILES = ("tile", "float_math", "fused_points", "fused_ends", "fused_history", "fused_rows", "fused_fourier", "fused")
_VECTOR_BYTES = 64  # A load may reach this far past the end of a value.
_MAX_LOCAL_BYTES = 100 << 10  # With more, a GPU's compute unit would hold only one group.
_FEW_STAGES = 24
_SPILLING_GROUPS = 4  # for each compute unit


def _put_for(result: Value) -> str:
    """The macro that stores a value. Its home is settled only once the whole model is scheduled."""
    return {Home.OUTPUT: "PUT_OUTPUT", Home.STATE_AFTER: "PUT_STATE"}.get(result.home, "PUT")


def _group_size(device: Device, values: int, is_loop: bool) -> int:
    """A loop's steps wait for each other, so it gets a work-item for each value if the device allows."""
    if not is_loop:
        return item_group_size(device, values)
    family = device.family
    return family.warp_size * min(family.max_warps, divide_up(values, family.warp_size))


class FusedOperation:
    """`arena` holds the place of each value that passes between kernels.

    A step has `counters` counts of clipped values. If the kernel quantizes, `own_counter` says which is its own.
    """

    def __init__(
        self,
        device: Device,
        kernel: Fused,
        arena: Mapping[Value, int],
        row_bytes: int,
        narrow: NarrowTypes,
        counters: int,
        own_counter: int,
    ) -> None:
        self._device, self._kernel, self._arena = device, kernel, arena
        family = device.family
        # A CPU's compiler vectorises short loops best.
        merged = kernel if family.is_cpu else replace(kernel, stages=merge_stages(kernel.stages))
        turns = merged.values()
        values = {value for turn in turns for value in turn}
        sizes = {value: 4 * value.size for value in values if value.home is Home.WORK}
        self._work, work_bytes = plan_places([kernel.carried, *turns, kernel.carried], sizes)
        tally_place = work_bytes + _VECTOR_BYTES
        self._work_bytes = work_bytes = tally_place + _VECTOR_BYTES * kernel.quantizes
        spills = work_bytes > (family.local_bytes if family.is_cpu else min(family.local_bytes, _MAX_LOCAL_BYTES))
        self.bytes_per_step = work_bytes * spills

        self._constants: dict[bytes, int] = {}  # each one's offset
        self._constant_bytes = 0
        stages = ["; \\\n    ".join(map(self._text, stage)) for stage in merged.stages]
        defines: dict[str, Define] = {
            "STAGES": "; \\\n    NEXT_STAGE; \\\n    ".join(stages),
            "GROUP_SIZE": _group_size(device, max(value.size for value in values), kernel.is_loop),
            "LANES": family.lanes,
            "NATIVE_CURVES": family.defines.get("NATIVE_CURVES", False),
            "WORK_SIZE": work_bytes // 4,
            "UNROLL": len(kernel.stages) <= _FEW_STAGES,
            "HIDE_PLACE": device.info.kind == "cpu",
            "SPILL": spills,
            "IN_ORDER": kernel.in_order,
            "ROW_BYTES": row_bytes * any(v.home in (Home.STATE_BEFORE, Home.STATE_AFTER) for v in values),
        }
        if kernel.is_loop and device.info.kind == "gpu":
            defines["DEEP_LOADS"] = True
        if kernel.quantizes:
            defines |= {"COUNTERS": counters, "OWN_COUNTER": own_counter, "TALLY_PLACE": tally_place // 4}
        for home, dtype in zip((Home.INPUT, Home.OUTPUT), narrow, strict=True):
            if dtype and any(value.home is home for value in values):
                defines[f"NARROW_{home.name}_TYPE"] = C_TYPES[dtype]
        defines |= operator_macros(kernel.operators)
        constants = np.zeros(self._constant_bytes + _VECTOR_BYTES, np.uint8)
        for data, offset in self._constants.items():
            constants[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        buffers = [device.constant(constants)]
        self.variants = [
            Variant(device, _FILES, defines, buffers, self.bytes_per_step, uses_arena=True, cost=4 * kernel.cost)
        ]
        del self._constants

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        items, steps_each = (sessions, steps) if self._kernel.in_order else (sessions * steps, 1)
        groups = item_groups(self._device, items, steps_each * self._kernel.cost // 16 + 1)
        if self.bytes_per_step:
            groups = min(groups, _SPILLING_GROUPS * self._device.info.compute_units)
        return [Launch(self.variants[0], groups, input_reads=2)]

    def links(self, sessions: int, sequence: bool) -> list[Link]:
        return [self._link(sessions * (self._device.family.max_warps if sequence and not self._kernel.in_order else 1))]

    def team_link(self, sessions: int) -> Link:
        units = self._device.info.compute_units
        return self._link(divide_up(sessions, units))._replace(groups=min(sessions, units))

    def _link(self, items: int) -> Link:
        """A group that takes up to so many at once."""
        family, (variant,) = self._device.family, self.variants
        at_once = 1 << max(min(items, family.max_warps, family.link_bytes // self._work_bytes).bit_length() - 1, 0)
        sizes = {"ITEMS_AT_ONCE": at_once, "GROUP_SIZE": family.max_warps * family.warp_size // at_once, "SPILL": False}
        return Link(replace(variant, defines={**variant.defines, **sizes}), at_once * self._work_bytes)

    def _text(self, argument: Argument) -> str:
        if isinstance(argument, FunctionCall):
            name = _put_for(next(argument.values())) if argument.name == "PUT" else argument.name
            return f"{name}({', '.join(map(self._text, argument.arguments))})"
        if isinstance(argument, Value):
            return self._text(self._pointer(argument))
        if isinstance(argument, np.ndarray):
            return self._text(FunctionCall("CONSTANTS", C_TYPES[argument.dtype.name], self._offset(argument)))
        return literal(argument)

    def _pointer(self, value: Value) -> FunctionCall:
        kind = C_TYPES[value.dtype]
        match value.home:
            case Home.WORK:
                return FunctionCall("WORK", self._work[value] // 4)
            case Home.ARENA:
                return FunctionCall("ARENA", kind, value.size, self._arena[value])
            case Home.INPUT | Home.OUTPUT:
                return FunctionCall(f"MODEL_{value.home.name}", kind, value.size)
            case Home.STATE_BEFORE | Home.STATE_AFTER:
                return FunctionCall(value.home.name, kind, value.offset)

    def _offset(self, constant: Array) -> int:
        data = constant.tobytes()
        if data not in self._constants:
            self._constants[data] = self._constant_bytes
            self._constant_bytes += round_up(len(data), _VECTOR_BYTES) + _VECTOR_BYTES
        return self._constants[data]
