"""The LSTM's tensors and options, whatever its number type."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.layer import Layer
from qlstm.model.signal import MAX_SIGNAL_SIZE, Array, Tensor, as_float32, checked_integer

GATES = ("input", "forget", "cell", "output")


class GateNames(NamedTuple):
    input_weights: str
    recurrent_weights: str
    peephole: str
    layer_norm: str
    bias: str


def gate_names(gate: str) -> GateNames:
    return GateNames(
        f"input_to_{gate}_weights",
        f"recurrent_to_{gate}_weights",
        f"cell_to_{gate}_weights",
        f"{gate}_layer_norm_weights",
        "cell_bias" if gate == "cell" else f"{gate}_gate_bias",
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(Layer):
    """The tensors that are present decide the options: CIFG, peephole, layer norm and projection.

    In a session's first `idle_steps`, which only fill a look-ahead, its state and its output stay zero.
    """

    kind: ClassVar[str] = "lstm"

    cell_clip: float = 0.0
    projection_clip: float = 0.0
    idle_steps: int = 0

    @property
    def params(self) -> dict[str, Any]:
        return {name: value for name, value in super().params.items() if name != "idle_steps" or value}

    @property
    def cells(self) -> int:
        return len(self.tensors["input_to_forget_weights"].values)

    @property
    def cifg(self) -> bool:
        names = gate_names("input")
        return not {names.input_weights, names.recurrent_weights, names.bias} & self.tensors.keys()

    @property
    def gates(self) -> tuple[str, ...]:
        return GATES[1:] if self.cifg else GATES

    @property
    def peephole(self) -> bool:
        return any(gate_names(gate).peephole in self.tensors for gate in GATES)

    @property
    def layer_norm(self) -> bool:
        return any(gate_names(gate).layer_norm in self.tensors for gate in GATES)

    @property
    def projection(self) -> bool:
        return "projection_weights" in self.tensors

    def fresh_state(self) -> dict[str, Array]:
        state = {name: self._fresh(f"fresh_{name}", zeros) for name, zeros in self._zero_state().items()}
        return state | ({"idle_steps": np.array([self.idle_steps], np.int32)} if self.idle_steps else {})

    def _zero_state(self) -> dict[str, Array]:
        raise NotImplementedError

    def real_cells(self, cell_state: Array) -> Array:
        """A session's `cell_state` as float32 real values."""
        return cell_state

    def _validate_tensor(self, name: str, role: str, shape: tuple[int, ...]) -> None:
        """Check one tensor whose role is "matrix", "vector" or "bias"."""
        raise NotImplementedError

    def _validate(self) -> None:
        for name in ("cell_clip", "projection_clip"):
            clip = as_float32(getattr(self, name))
            if not 0 <= clip < math.inf:
                raise InvalidModel(f"{name} is {getattr(self, name)!r}; expected a finite number, 0 (off) or more")
            self._set(name, clip)

        anchor = self.tensors.get("input_to_forget_weights")
        if not isinstance(anchor, Tensor) or anchor.values.ndim != 2 or not 1 <= self.cells <= MAX_SIGNAL_SIZE:
            found = f"of shape {list(anchor.values.shape)}" if isinstance(anchor, Tensor) else "missing"
            raise InvalidModel(f"input_to_forget_weights is {found}; expected a Tensor [cells, {self.input.size}]")
        if not self.projection and self.output.size != self.cells:
            raise InvalidModel(
                f"the output has {self.output.size} values and there is no projection_weights; "
                f"expected one for each of the {self.cells} cells"
            )
        expected = self._expected_tensors()
        zeros = self._zero_state()
        self._expect_only([*expected, *(f"fresh_{name}" for name in zeros)])
        for name, vector in zeros.items():
            self._expect_if_present(f"fresh_{name}", vector.dtype.name, vector.shape)
        for name, (role, shape) in expected.items():
            self._validate_tensor(name, role, shape)
        self._set("idle_steps", checked_integer("idle_steps", self.idle_steps, 0, MAX_SIGNAL_SIZE))
        if self.idle_steps and not self._rests_at_zero():
            raise InvalidModel("idle_steps is set; expected no fresh state, projection bias or sigmoid activation then")

    def _rests_at_zero(self) -> bool:
        """Whether a session starts at zero, and cells of zero give an output of zero."""
        bias = self.values("projection_bias")
        starts_elsewhere = any(name.startswith("fresh_") for name in self.tensors)
        return not (starts_elsewhere or (bias is not None and bias.any()) or self.params.get("activation") == "sigmoid")

    def _expected_tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        cells, outputs = self.cells, self.output.size
        expected: dict[str, tuple[str, tuple[int, ...]]] = {}
        for gate in self.gates:
            names = gate_names(gate)
            expected[names.input_weights] = ("matrix", (cells, self.input.size))
            expected[names.recurrent_weights] = ("matrix", (cells, outputs))
            expected[names.bias] = ("bias", (cells,))
            if self.peephole and gate != "cell":
                expected[names.peephole] = ("vector", (cells,))
            if self.layer_norm:
                expected[names.layer_norm] = ("vector", (cells,))
        if self.projection:
            expected["projection_weights"] = ("matrix", (outputs, cells))
            if "projection_bias" in self.tensors:
                expected["projection_bias"] = ("bias", (outputs,))
        return expected
