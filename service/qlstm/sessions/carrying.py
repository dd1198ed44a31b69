"""What a session takes along to another version of its model: past inputs, and nothing that weights have shaped."""

import numpy as np
from numpy.typing import NDArray

from qlstm.model import Array, Model
from qlstm.sessions.errors import Conflict


def takes_same_input(old: Model, new: Model) -> bool:
    """Whether a step's values mean the same to both. Names count only where they tell ports apart."""

    def form(model: Model) -> object:
        names = [port.name for port in model.inputs] if len(model.inputs) > 1 else None
        return names, [(port.size, port.vocabulary) for port in model.inputs], model.sample_rate

    return form(old) == form(new)


def check_same_codes(old: Model, new: Model) -> None:
    """The server cannot tell which scale a client's codes were made for, so it would give wrong answers unnoticed."""
    if old.input.quantized and new.input.quantized and (old.input, old.output) != (new.input, new.output):
        message = "the versions give their codes other meanings, so a client that sends codes would go wrong unnoticed"
        raise Conflict(
            f"{message}; if all send real values, say so with real_values (--real-values)", code="scales_differ"
        )


def check_same_tokens(old: Model, new: Model) -> None:
    """A client keeps the list of tokens that it has read, so it would spell other words unnoticed."""
    if old.tokens != new.tokens:
        message = "the versions give their token ids other meanings; expected the same tokens. Open new sessions"
        raise Conflict(message, code="model_mismatch")


def carried_inputs(old: Model, new: Model, values: Array) -> Array:
    """Each version has its own scale, so codes go through their real values."""
    if old.input == new.input:
        return values
    real = old.input.dequantize(values) if old.input.quantized else values
    return new.input.quantize(real) if new.input.quantized else real.astype(new.input.dtype)


def carried_windows(old: Model, new: Model, states: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The states of `new` that hold as many of the latest inputs as its window takes. Both must have a window."""
    assert old.window and new.window
    (before,), (after,) = old.split_state(states), new.split_state(np.tile(new.fresh_state(), (len(states), 1)))
    steps = min(old.window, new.window) - 1
    if values := steps * new.input.size:
        after["inputs"][:, -values:] = carried_inputs(old, new, before["inputs"][:, -values:])
    after["steps"][:] = np.minimum(before["steps"], steps)
    return np.concatenate([vectors.view(np.uint8) for vectors in after.values()], axis=1)
