"""The activation functions that layers name, on real values."""

from collections.abc import Callable

import numpy as np

from qlstm.model.signal import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
}


def gate_function(slope: float) -> Callable[[Array], Array]:
    """A recurrent gate: the sigmoid or, with a slope, the hard sigmoid."""
    return (lambda x: np.clip(np.float32(slope) * x + 0.5, 0, 1)) if slope else ACTIVATIONS["sigmoid"]
