"""The arithmetic of docs/numerics.md in plain NumPy: the oracle that every device must match."""

# Importing a layer's module registers it with `compute`.
from qlstm.reference import float_layers, graph_layers, integer_layers, integer_lstm, moving_layers, rnn  # noqa: F401
from qlstm.reference.dispatch import State, advance, run, run_layer
from qlstm.reference.float_lstm import LstmStep, lstm_steps
from qlstm.reference.matrix import gemm
from qlstm.reference.moving_layers import count_clipped

__all__ = ["LstmStep", "State", "advance", "count_clipped", "gemm", "lstm_steps", "run", "run_layer"]
