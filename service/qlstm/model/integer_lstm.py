"""The integer LSTM: its parameters, their validation, and the constants that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.fixedpoint import Multiplier, decompose
from qlstm.model.layer import check_accumulator
from qlstm.model.lstm import GATES, Lstm, gate_names
from qlstm.model.signal import Array, checked_integer, checked_scale

_ROLE_TYPES = {"matrix": "int8", "vector": "int16", "bias": "int32"}
_UNUSED = Multiplier(0, 0)


@dataclass(frozen=True)
class GateConstants:
    input: Multiplier  # MW
    recurrent: Multiplier  # MR
    peephole: Multiplier  # MP
    layer_norm: Multiplier  # dec(sL), before the 12 that the exponent gains
    variance_floor: int


@dataclass(frozen=True)
class LstmConstants:
    gates: dict[str, GateConstants]
    cell_shift: int  # cs
    hidden: Multiplier  # MH
    projection: Multiplier  # MV
    cell_clip: int  # qc; 0 is off
    projection_clip: int  # qp; 0 is off


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerLstm(Lstm):
    """int8 input, weights and output state, with an int16 cell. docs/numerics.md defines the step.

    The hidden state's scale and zero point default to the output's, which is right without a projection.
    """

    input_types: ClassVar = ("int8",)
    output_types: ClassVar = ("int8",)

    cell_scale: float = 2.0**-11
    hidden_state_scale: float | None = None
    hidden_state_zero_point: int | None = None
    input_intermediate_scale: float | None = None
    forget_intermediate_scale: float | None = None
    cell_intermediate_scale: float | None = None
    output_intermediate_scale: float | None = None

    def _zero_state(self) -> dict[str, Array]:
        return {
            "cell_state": np.zeros(self.cells, np.int16),
            "output_state": np.full(self.output.size, self.output.zero_point, np.int8),
        }

    def real_cells(self, cell_state: Array) -> Array:
        return cell_state * np.float32(self.cell_scale)

    @property
    def hidden_zero_point(self) -> int:
        assert self.hidden_state_zero_point is not None
        return self.hidden_state_zero_point

    @cached_property
    def constants(self) -> LstmConstants:
        assert self.hidden_state_scale is not None
        output_scale = self.output.step
        cell_shift = round(math.log2(self.cell_scale))
        projection = _UNUSED
        if self.projection:
            projection = decompose(
                self._scale("projection_weights") * np.float32(self.hidden_state_scale) / output_scale
            )
        return LstmConstants(
            gates={gate: self._gate_constants(gate, cell_shift) for gate in self.gates},
            cell_shift=cell_shift,
            hidden=decompose(2.0**-30 / self.hidden_state_scale),
            projection=projection,
            cell_clip=int(min(np.float32(self.cell_clip) / np.float32(self.cell_scale), np.float32(32767))),
            projection_clip=int(min(np.float32(self.projection_clip) / output_scale, np.float32(127))),
        )

    def _scale(self, name: str) -> np.float32:
        return np.float32(self.tensors[name].scales[0])

    def _gate_constants(self, gate: str, cell_shift: int) -> GateConstants:
        names = gate_names(gate)
        intermediate = np.float32(getattr(self, f"{gate}_intermediate_scale") if self.layer_norm else 2.0**-12)
        peephole, layer_norm, variance_floor = _UNUSED, _UNUSED, 1
        if names.peephole in self.tensors:
            peephole = decompose(2.0**cell_shift * float(self._scale(names.peephole)) / float(intermediate))
        if self.layer_norm:
            scale = self._scale(names.layer_norm)
            layer_norm = decompose(scale)
            variance_floor = max(1, int(min(float(np.float32(10000) * scale), 2**31 - 1)))
        return GateConstants(
            input=decompose(self._scale(names.input_weights) * self.input.step / intermediate),
            recurrent=decompose(self._scale(names.recurrent_weights) * self.output.step / intermediate),
            peephole=peephole,
            layer_norm=layer_norm,
            variance_floor=variance_floor,
        )

    def _validate_tensor(self, name: str, role: str, shape: tuple[int, ...]) -> None:
        self._expect(name, _ROLE_TYPES[role], shape, "none" if role == "bias" else "tensor")

    def _validate(self) -> None:
        super()._validate()
        self._validate_scales()
        if self.projection and self.projection_clip > 0 and self.output.zero_point != 0:
            raise InvalidModel(
                f"projection_clip is set and the output's zero point is {self.output.zero_point}; expected 0"
            )
        for gate in self.gates:
            names = gate_names(gate)
            bias = None if self.layer_norm else self.values(names.bias)
            check_accumulator(names.input_weights, self.tensors[names.input_weights].values, bias)
            check_accumulator(names.recurrent_weights, self.tensors[names.recurrent_weights].values)
        if self.projection:
            weights = self.tensors["projection_weights"].values
            check_accumulator("projection_weights", weights, self.values("projection_bias"))
        _ = self.constants  # refuses ratios of scales that overflow

    def _validate_scales(self) -> None:
        self._set("cell_scale", checked_scale("cell_scale", self.cell_scale))
        exponent = math.log2(self.cell_scale)
        if abs(exponent - round(exponent)) >= 0.001 or not -15 <= round(exponent) <= -9:
            raise InvalidModel(f"cell_scale is 2^{exponent:.4g}; expected a power of two from 2^-15 to 2^-9")

        scale, zero_point = self.hidden_state_scale, self.hidden_state_zero_point
        if not self.projection:
            scale = self.output.scale if scale is None else scale
            zero_point = self.output.zero_point if zero_point is None else zero_point
        self._set("hidden_state_scale", checked_scale("hidden_state_scale", scale))
        zero_point = 0 if zero_point is None else zero_point
        self._set("hidden_state_zero_point", checked_integer("hidden_state_zero_point", zero_point, -128, 128))

        for gate in GATES:
            name = f"{gate}_intermediate_scale"
            used = self.layer_norm and gate in self.gates
            self._set(name, checked_scale(name, getattr(self, name)) if used else None)
