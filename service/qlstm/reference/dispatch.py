"""Runs layers and models. Each class of layer registers its arithmetic with `compute`."""

from collections.abc import Mapping
from functools import singledispatch

import numpy as np

from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import Array, Layer, Model

State = dict[str, Array]


@singledispatch
def compute(layer: Layer, input: Array, state: State) -> tuple[Array, State]:
    """`run_layer` on arguments that have been checked. It changes neither of them."""
    raise InvalidModel(f"found a layer of class {type(layer).__name__}; the reference has no arithmetic for it")


def run_layer(layer: Layer, input: Array, state: Mapping[str, Array] | None = None) -> tuple[Array, State]:
    """Take `input` [B, T, I] from `state` (name to [B, size]; None is fresh) to the output [B, T, O] and new state."""
    if input.ndim != 3 or input.shape[2] != layer.input.size or input.dtype != layer.input.dtype:
        raise InvalidInput(
            f"input is {input.dtype} {list(input.shape)}; expected {layer.input.dtype} [B, T, {layer.input.size}]"
        )
    fresh = {name: np.tile(vector, (len(input), 1)) for name, vector in layer.fresh_state().items()}
    if state is None:
        return compute(layer, input, fresh)
    if _describe(state) != _describe(fresh):
        raise InvalidInput(f"the state is {_describe(state)}; expected {_describe(fresh)}")
    return compute(layer, input, dict(state))


def run(model: Model, input: Array) -> Array:
    """Take `input` [B, T, I] (codes or real values) from a fresh state to the last layer's output [B, T, O]."""
    values = model.encode(input)
    for layer in model.layers:
        values, _ = run_layer(layer, values)
    return values


def _describe(state: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {state[name].dtype} {list(state[name].shape)}" for name in sorted(state)) or "empty"
