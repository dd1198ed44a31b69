"""ONNX's LSTM operator as a float LSTM layer."""

import math

import numpy as np

from qlstm.convert.onnx_chain import tensors
from qlstm.convert.onnx_trace import ZERO, Call, Trace, Traced, WrongAxes
from qlstm.errors import InvalidModel
from qlstm.model import Array, FloatLstm, gate_names

_PACKED_GATES = ("input", "output", "forget", "cell")
BACKWARDS = "needs the end of a stream before its start, so it cannot be streamed. Train a forward LSTM"


def _activation(call: Call) -> str:
    names = [name.lower() for name in call.attributes.get("activations", ["Sigmoid", "Tanh", "Tanh"])]
    if names not in [["sigmoid", name, name] for name in ("tanh", "relu", "sigmoid")]:
        raise InvalidModel(
            f"activations is {call.attributes['activations']}; expected Sigmoid, then twice Tanh, Relu or Sigmoid"
        )
    return str(names[1])


def _check_options(trace: Trace, call: Call) -> None:
    if call.attributes.get("clip", math.inf) < np.finfo(np.float32).max:
        raise InvalidModel(
            f"clip is {call.attributes['clip']:g}; expected none, because ONNX clips the gates' inputs "
            "and the served layer can clip only the cell"
        )
    lengths = call.get(4)
    if lengths is not None and not (isinstance(lengths, np.ndarray) and (lengths == trace.length).all()):
        raise InvalidModel("sequence_lens cuts streams short; expected none. Export without packing or masking")


def _initial_state(call: Call, index: int, name: str, shape: tuple[int, int]) -> Array:
    value = call.get(index)
    if isinstance(value, Traced):
        return value.labels.reshape(shape)
    if call.constant(index, 0).any():
        raise InvalidModel(
            f"{name} is a constant that is not zero; expected zeros or a state input, because a session starts from "
            "zeros. Export it as an input, and give the session that state"
        )
    return np.full(shape, ZERO)


def lstm(trace: Trace, call: Call) -> list[Traced]:
    batch_first = call.attributes.get("layout", 0)
    labels = call.labels() if batch_first else call.labels().swapaxes(0, 1)
    _, rows, _ = trace.read(labels)
    if not np.array_equal(rows[:, :, 0], trace.grid):
        if np.array_equal(rows[:, ::-1, 0], trace.grid):
            raise InvalidModel(f"reads its steps in reverse, which {BACKWARDS}")
        raise WrongAxes(
            "does not read the input's steps one by one; expected its time and batch axes to be axes of the model's "
            "input. Cut the input into frames before the model, and export with an axis for them"
        )
    _check_options(trace, call)
    steps = trace.steps(labels)
    trace.half = call.constant(1).dtype == np.float16

    (recurrent,) = call.real(2)
    cells = recurrent.shape[1]
    bias = call.real(3, np.zeros(8 * cells)).reshape(2, 4 * cells).sum(axis=0)
    chain, weights, bias = steps.chain.absorb(steps.elements[0], call.real(1)[0], bias)
    peepholes = call.real(7, np.zeros(3 * cells)).reshape(3, cells)
    packed = {"input_weights": weights, "recurrent_weights": recurrent, "bias": bias}
    gates = {
        gate: {role: np.split(values, 4)[index] for role, values in packed.items()}
        | ({"peephole": peepholes[index]} if gate != "cell" and peepholes.any() else {})
        for index, gate in enumerate(_PACKED_GATES)
    }
    if call.attributes.get("input_forget", 0):
        # ONNX keeps the input gate and takes f = 1 - i. The layer keeps f, and 1 - sigmoid(a) = sigmoid(-a).
        gates["forget"] = {role: -values for role, values in gates.pop("input").items()}
    named = {getattr(gate_names(gate), role): values for gate in gates for role, values in gates[gate].items()}
    chain = chain.then(FloatLstm, cells, tensors=tensors(**named), activation=_activation(call))

    outputs = trace.emit(chain, steps)
    final = outputs[:, -1], trace.label(None, np.arange(trace.batch)[:, None], np.arange(cells))
    for index, name, state in zip((5, 6), ("initial_h", "initial_c"), final, strict=True):
        trace.states.append((_initial_state(call, index, name, state.shape), state))
    if batch_first:
        return [Traced(outputs[:, :, None]), *(Traced(state[:, None]) for state in final)]
    return [Traced(outputs.swapaxes(0, 1)[:, None]), *(Traced(state[None]) for state in final)]
