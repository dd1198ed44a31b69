"""LSTM, GRU and RNN."""

from collections.abc import Iterator, Sequence
from functools import partialmethod
from typing import Any

import numpy as np

from qlstm.convert.core.operators.base import Labels, Operators, expect, tensors
from qlstm.convert.core.tape import Misfit
from qlstm.errors import InvalidModel
from qlstm.model import Array, Rnn, Signal
from qlstm.model.wiring import ZERO, constant_labels

_DEFAULT_ACTIVATIONS = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"], "plain": ["Tanh"]}


class Recurrent(Operators):
    def _recur(
        self,
        cell: str,
        x: Labels,
        weights: Array,
        recurrent: Array,
        biases: Array | None = None,
        lengths: Labels | None = None,
        h: Labels | None = None,
        c: Labels | None = None,
        peepholes: Array | None = None,
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        input_forget: int = 0,
        linear_before_reset: int = 0,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
    ) -> list[Array]:
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        x, cells, count = x if layout else x.swapaxes(0, 1), recurrent.shape[2], len(_DEFAULT_ACTIVATIONS[cell])
        if c is not None and h is not None and c.shape[2] > h.shape[2]:
            raise InvalidModel(
                "has lost its projection, as PyTorch's proj_size does in a plain export. Export it with "
                "torch.onnx.export(torch.export.export(model, example).run_decompositions(), (), 'model.onnx')"
            )
        zeros = np.full((len(backwards), len(x), cells), ZERO)
        starts = [zeros if each is None else each.swapaxes(0, 1) if layout else each for each in (h, c)]
        if x.shape[2] != weights.shape[2]:
            raise Misfit(f"reads {x.shape[2]} values a step; expected {weights.shape[2]}")
        if wrong := [list(start.shape) for start in starts if start.shape != zeros.shape]:
            raise Misfit(f"starts from a state of {wrong[0]}; expected {list(zeros.shape)}")
        mask = None
        if lengths is not None and (lengths != constant_labels(x.shape[1])).any():
            mask = self.map("Less", np.arange(x.shape[1], dtype=np.float32)[:, None], lengths[:, None, None])
            x = np.concatenate([x, mask], axis=2)
        names, numbers = activations or _DEFAULT_ACTIVATIONS[cell] * 2, (iter(activation_alpha), iter(activation_beta))
        results = []
        for side, reverse in enumerate(backwards):
            fields = _functions(names[side * count :][:count], *numbers)
            bias, inner = (
                np.zeros((2, weights.shape[1])) if biases is None else biases[side].reshape(2, -1).astype(float)
            )
            values = {"input_weights": weights[side], "recurrent_weights": recurrent[side], "bias": bias + inner}
            if linear_before_reset:
                values["bias"][-cells:], values["recurrent_bias"] = bias[-cells:], inner[-cells:]
            if cell == "lstm":
                values |= {} if peepholes is None else {"peepholes": peepholes[side]}
                values = {name: _in_our_order(each, cells, input_forget) for name, each in values.items()}
            fields |= {"cell": "gru_reset_before" if cell == "gru" and not linear_before_reset else cell}
            state = np.concatenate([start[side] for start in starts[: 1 + (cell == "lstm")]], axis=1)
            fields |= {"input": Signal(x.shape[2] + state.shape[1]), "output": Signal(state.shape[1])}
            layer = Rnn(tensors=tensors(**values), carried=False, reverse=reverse, masked=mask is not None, **fields)
            y, last = self.tape.recur(layer, x, state)
            results.append((y if mask is None else self.map("Where", mask, y, 0), last[:, :cells], last[:, cells:]))
        y, *states = (np.stack(parts, axis=1) for parts in zip(*results, strict=True))
        if layout:
            return [y.swapaxes(1, 2), *states]
        return [y.transpose(2, 1, 0, 3), *(state.swapaxes(0, 1) for state in states)]

    LSTM, GRU, RNN = partialmethod(_recur, "lstm"), partialmethod(_recur, "gru"), partialmethod(_recur, "plain")


def _in_our_order(values: Array, cells: int, coupled: int) -> Array:
    """ONNX has input, output, forget, cell. A coupled forget gate is 1 - gate(x), which is gate(-x)."""
    admit, show, forget, *update = np.split(values, len(values) // cells)
    return np.concatenate([admit, -admit if coupled else forget, *update, show])


def _functions(names: Sequence[str], alphas: Iterator[float], betas: Iterator[float]) -> dict[str, Any]:
    """Only the functions that have an alpha and a beta take one from the lists."""
    gate, *others = [name.lower() for name in (names if len(names) > 1 else ["Sigmoid", *names])]
    expect("the gate function", gate, "sigmoid", "hardsigmoid")
    slope, middle = (next(alphas, 0.2), next(betas, 0.5)) if gate == "hardsigmoid" else (0.0, 0.5)
    expect("the gates' beta", middle, 0.5)
    others = ["identity" if n == "affine" and (next(alphas, 1), next(betas, 0)) == (1, 0) else n for n in others]
    expect("the activation", others[0], "tanh", "relu", "sigmoid", "identity")
    if len(set(others)) > 1:
        raise InvalidModel(f"has the activations {list(names)}; expected the same one for the cell and the output")
    return {"gate_slope": slope, "activation": others[0]}
