"""The general recurrence: any cell, across steps or along an axis within one."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.float_layers import FloatLayer
from qlstm.model.signal import MAX_SIGNAL_SIZE, Array, Tensor, checked_choice, checked_flag, checked_integer

# The blocks of each cell's matrices and bias, in order.
CELL_GATES = {
    "lstm": ("input", "forget", "cell", "output"),
    "gru": ("update", "reset", "candidate"),  # resets the recurrent product
    "gru_reset_before": ("update", "reset", "candidate"),  # resets the state that enters that product
    "plain": ("candidate",),
}
RNN_ACTIVATIONS = ("tanh", "relu", "relu6", "sigmoid", "identity")


@dataclass(frozen=True, eq=False, kw_only=True)
class Rnn(FloatLayer):
    """Runs a cell over the `length` positions of each row. docs/numerics.md defines the cells.

    A row reads [length, inputs] and then, unless `carried`, the state to start from: h, and for an LSTM c after it. It
    gives h as [length, cells], and for an LSTM the last c after it. If `carried`, each row starts from the state in
    which it ended the step before, at first `fresh` or zeros. If `masked`, each position has one more input, and a 0
    there leaves the state as it is. Gates are sigmoids or, with a `gate_slope`, `clip(gate_slope * x + 0.5, 0, 1)`.
    """

    kind: ClassVar = "rnn"
    leading_matrix: ClassVar = "input_weights"

    cell: str
    length: int = 1
    carried: bool = True
    reverse: bool = False
    masked: bool = False
    activation: str = "tanh"
    gate_slope: float = 0.0

    @property
    def cells(self) -> int:
        return int(self.tensors["recurrent_weights"].values.shape[1])

    @property
    def inputs(self) -> int:
        return int(self.tensors["input_weights"].values.shape[1])

    @property
    def state_size(self) -> int:
        """Of one row."""
        return self.cells * (2 if self.cell == "lstm" else 1)

    @property
    def row_input(self) -> int:
        return self.length * (self.inputs + self.masked) + (0 if self.carried else self.state_size)

    @property
    def row_output(self) -> int:
        return (self.length - 1) * self.cells + self.state_size

    @property
    def rows(self) -> int:
        return self.input.size // self.row_input

    @property
    def final_state(self) -> Array:
        """The elements of the output that hold each row's last state, [rows, state_size]."""
        last = np.arange(self.cells) + (0 if self.reverse else self.length - 1) * self.cells
        row = np.concatenate([last, np.arange(self.length * self.cells, self.row_output)])
        return row + self.row_output * np.arange(self.rows)[:, None]

    def fresh_state(self) -> dict[str, Array]:
        zeros = np.zeros(self.rows * self.state_size, np.float32)
        return {"state": self._fresh("fresh", zeros)} if self.carried else {}

    def _validate(self) -> None:
        checked_choice("cell", self.cell, tuple(CELL_GATES))
        checked_choice("activation", self.activation, RNN_ACTIVATIONS)
        self._set("length", checked_integer("length", self.length, 1, MAX_SIGNAL_SIZE))
        self._check_not_negative("gate_slope")
        for name in ("carried", "reverse", "masked"):
            checked_flag(name, getattr(self, name))
        matrices = ("input_weights", "recurrent_weights")
        for name in matrices:
            tensor = self.tensors.get(name)
            if not isinstance(tensor, Tensor) or tensor.values.ndim != 2 or not tensor.values.size:
                raise InvalidModel(f"{name} is missing or no matrix; expected a Tensor [gates x cells, inputs]")
        channels = len(CELL_GATES[self.cell]) * self.cells
        for name, width in zip(matrices, (self.inputs, self.cells), strict=True):
            self._expect_matrix(name, (channels, width))
        self._expect_rows(self.row_input, self.row_output)
        vectors = {"bias": channels}
        vectors |= {"recurrent_bias": self.cells} if self.cell == "gru" else {}  # the candidate's, inside the reset
        vectors |= {"peepholes": 3 * self.cells} if self.cell == "lstm" else {}  # input, forget and output
        vectors |= {"fresh": self.rows * self.state_size} if self.carried else {}
        self._expect_only([*matrices, *vectors])
        for name, size in vectors.items():
            self._expect_if_present(name, "float32", (size,))
