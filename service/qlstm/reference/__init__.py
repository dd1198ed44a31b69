"""The arithmetic of docs/numerics.md in plain NumPy: the oracle that every device must match."""

# Importing a layer's module registers it with `compute`.
from qlstm.reference import integer_layers, integer_lstm  # noqa: F401
from qlstm.reference.dispatch import State, run, run_layer
from qlstm.reference.matrix import gemm

__all__ = ["State", "gemm", "run", "run_layer"]
