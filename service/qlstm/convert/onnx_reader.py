"""Builds a model from an ONNX file. onnx_trace.py explains the method."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from qlstm.convert.onnx_arithmetic import UNFINISHED
from qlstm.convert.onnx_chain import Chain
from qlstm.convert.onnx_check import check_against_graph
from qlstm.convert.onnx_file import load, opset
from qlstm.convert.onnx_inputs import Input, Layout, layouts, split_inputs
from qlstm.convert.onnx_trace import ZERO, Steps, Trace, Traced, WrongAxes, check_size
from qlstm.convert.onnx_walk import Walk
from qlstm.errors import InvalidModel
from qlstm.model import Array, Embedding, Layer, Lstm, Model, Tensor


@dataclass(frozen=True)
class _Reading:
    model: Model
    output: str
    steps: Steps


def read_onnx(source: str | os.PathLike[str] | bytes) -> Model:
    """Read a file, or the bytes of one that holds all its weights."""
    proto = load(source if isinstance(source, bytes) else Path(source))
    stream, states = split_inputs(proto.graph)
    failures: list[tuple[tuple[bool, int], InvalidModel]] = []
    for layout in layouts(stream):
        walks: list[Walk] = []
        try:
            # Where the length is open, a second one tells "the last step" from a fixed step that happens to be last.
            readings = [_read(proto, each, states, walks) for each in dict.fromkeys([layout.longer(), layout])]
        except InvalidModel as error:
            failures.append(((not isinstance(error, WrongAxes), sum(walk.nodes_done for walk in walks)), error))
            continue
        model, output, steps = readings[-1].model, readings[-1].output, readings[-1].steps
        check_against_graph(proto, model, layout, states, output, steps.rows, steps.places)
        return model
    if not failures:
        raise InvalidModel(
            f"the input {stream.name!r} has the shape {list(stream.sizes)}; expected only time and batch to be open"
        )
    # The reading of the axes that came furthest is the one that the model's maker meant.
    raise max(failures, key=lambda failure: failure[0])[1]


def _read(proto: ModelProto, layout: Layout, states: list[Input], walks: list[Walk]) -> _Reading:
    trace = Trace(layout.batch, layout.length, layout.open_length, has_state_inputs=bool(states))
    check_size(layout.batch * layout.length * layout.step_size)
    start = replace(Chain.of((), layout.step_size), integer=layout.input.dtype.kind != "f")
    stream = layout.arrange(trace.label(start, trace.grid[..., None], np.arange(start.size)))
    state_labels = {state.name: _label_state(trace, state.shape(layout.batch)) for state in states}
    inputs = {name: Traced(labels) for name, labels in {layout.input.name: stream, **state_labels}.items()}
    walks.append(Walk(trace, opset(proto), inputs))
    results = walks[-1].run(proto.graph)
    outputs = {
        info.name: _output_labels(info.name, value) for info, value in zip(proto.graph.output, results, strict=True)
    }

    name = _main_output(trace, outputs)
    _check_state_wiring(trace, state_labels, [labels for other, labels in outputs.items() if other != name])
    try:
        steps = trace.steps(outputs[name][..., None])
        layers = steps.chain.select(steps.elements[:, 0]).settled().layers
    except InvalidModel as error:
        raise InvalidModel(f"the output {name!r} {error}") from None
    if trace.takes_ids and not (layers and isinstance(layers[0], Embedding)):
        raise InvalidModel("compares its input with 0, or casts it to integers; expected that only before an embedding")
    if 2 * sum(isinstance(layer, Lstm) for layer in layers) != len(trace.states):
        raise InvalidModel(f"an LSTM does not lead to the output {name!r}; expected one chain of layers")
    return _Reading(Model([_in_half(layer) for layer in layers] if trace.half else layers), name, steps)


def _label_state(trace: Trace, shape: tuple[int, ...]) -> Array:
    check_size(math.prod(shape))
    return trace.label(None, np.zeros(1), np.arange(math.prod(shape))).reshape(shape)


def _output_labels(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray) or (isinstance(value, Traced) and not value.labels.size):
        raise InvalidModel(f"the output {name!r} is a constant; expected it to depend on the input")
    if not isinstance(value, Traced):
        raise InvalidModel(f"the output {name!r} {UNFINISHED}")
    return value.labels


def _main_output(trace: Trace, outputs: dict[str, Array]) -> str:
    """The output that is not just the LSTMs' final state or, if all are, the one that is the last LSTM's output."""
    if not trace.states:
        raise InvalidModel("no LSTM is on the path that the graph takes; expected at least one")
    final = np.concatenate([after.ravel() for _, after in trace.states])
    names = [name for name, labels in outputs.items() if not np.isin(labels, final).all()]
    names = names or [name for name, labels in outputs.items() if np.isin(labels, trace.states[-2][1]).all()][:1]
    if len(names) != 1:
        raise InvalidModel(
            f"has the outputs {names} besides its LSTMs' states; expected exactly one. "
            "Export the one to serve, or compute several with one dense layer"
        )
    return names[0]


def _check_state_wiring(trace: Trace, inputs: dict[str, Array], outputs: list[Array]) -> None:
    """Each value of a state input starts one value of one LSTM's state, and comes back in the same place."""
    before, after = (np.concatenate([state.ravel() for state in side]) for side in zip(*trace.states, strict=True))
    given = np.concatenate([np.empty(0, np.int64), *(labels.ravel() for labels in inputs.values())])
    if not np.array_equal(np.sort(before[before != ZERO]), given):
        raise InvalidModel(
            "an LSTM's initial state is computed, or shares or leaves out part of a state input; "
            "expected zeros, or its own part of a state input"
        )
    if inputs and (before == ZERO).any():
        raise InvalidModel(
            "only part of the LSTMs' state is an input, so the rest would be reset at each call; expected all or none"
        )
    order = np.argsort(before)
    for name, labels in inputs.items():
        returned = after[order[np.searchsorted(before[order], labels.ravel())]]
        holders = [output for output in outputs if output.size == returned.size and np.isin(output, returned).all()]
        if holders and not any(np.array_equal(output.ravel(), returned) for output in holders):
            raise InvalidModel(
                f"the state input {name!r} comes back in another order; expected an output to feed back as it is"
            )


def _in_half(layer: Layer) -> Layer:
    """Store matrices as float16 where that loses nothing."""
    matrices = {name: tensor.values for name, tensor in layer.tensors.items() if tensor.values.ndim > 1}
    with np.errstate(over="ignore"):
        halves = {name: Tensor(values.astype(np.float16)) for name, values in matrices.items()}
    exact = all(np.array_equal(halves[name].values, values) for name, values in matrices.items())
    return replace(layer, tensors={**layer.tensors, **halves}) if exact else layer
