"""The float LSTM."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qlstm.model.float_layers import FloatLayer
from qlstm.model.lstm import Lstm
from qlstm.model.signal import Array, checked_choice


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatLstm(Lstm, FloatLayer):
    """The state and the sums are float32 whatever the matrices' type. docs/numerics.md defines the step."""

    leading_matrix: ClassVar = "input_to_forget_weights"

    activation: str = "tanh"
    gate_slope: float = 0.0  # of hard sigmoids for the gates; 0 leaves them sigmoids

    def _zero_state(self) -> dict[str, Array]:
        return {"cell_state": np.zeros(self.cells, np.float32), "output_state": np.zeros(self.output.size, np.float32)}

    def _validate_tensor(self, name: str, role: str, shape: tuple[int, ...]) -> None:
        if role == "matrix":
            self._expect_matrix(name, shape)
        else:
            self._expect(name, "float32", shape)

    def _validate(self) -> None:
        checked_choice("activation", self.activation, ("tanh", "relu", "relu6", "sigmoid"))
        self._check_not_negative("gate_slope")
        super()._validate()
