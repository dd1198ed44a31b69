"""Runs layers and models. Each class of layer registers its arithmetic with `compute`."""

from collections.abc import Mapping, Sequence
from functools import singledispatch

import numpy as np

from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import Array, Layer, Model
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT

State = dict[str, Array]
_WINDOW_STEPS = 1 << 14  # of all the windows that run at once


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
    fresh = _tiled(layer.fresh_state(), len(input))
    if state is None:
        return compute(layer, input, fresh)
    if _describe(state) != _describe(fresh):
        raise InvalidInput(f"the state is {_describe(state)}; expected {_describe(fresh)}")
    return compute(layer, input, dict(state))


def is_idle(state: State, step: int) -> Array | bool:
    """For each stream of an LSTM, as [B, 1], whether this step from `state` on only fills a look-ahead."""
    return step < state.get("idle_steps", 0)


def idle_steps_left(state: State, steps: int) -> State:
    return {"idle_steps": np.maximum(state["idle_steps"], steps) - steps} if "idle_steps" in state else {}


def run(model: Model, input: Array) -> Array:
    """Take `input` [B, T, I] (codes or real values) from a fresh state to the model's output [B, T, O]."""
    values, _ = advance(model, model.encode(input))
    return model.wiring.result.read(values, model.output.dtype)


def advance(model: Model, input: Array, states: Sequence[State] | None = None) -> tuple[list[Array], list[State]]:
    """Take encoded `input` [B, T, I] from each layer's state (None is fresh) to every source's values and new states.

    The model's wires read their values from that list.
    """
    if input.ndim != 3:
        raise InvalidInput(f"input has shape {list(input.shape)}; expected [B, T, {model.input.size}]")
    current = list(states or (_tiled(vectors, len(input)) for vectors in model.fresh_vectors()))
    if model.window:
        return _advance_window(model, model.window, input, current[0])
    values = {CONSTANT: input[..., :0], INPUT: input}
    for indices, is_loop in model.groups:
        if is_loop:
            values |= _run_loop(model, indices, values, current)
        else:
            _run_one(model, indices[0], values, current)
    return [values[source] for source in range(len(values))], current


def _advance_window(model: Model, window: int, input: Array, state: State) -> tuple[list[Array], list[State]]:
    """Each source's value is the one at the end of its step's window."""
    (streams, steps, size), inner = input.shape, model.with_window(None)
    history = np.concatenate([state["inputs"].reshape(streams, window - 1, size), input], axis=1)
    lengths = np.minimum(state["steps"] + np.arange(1, steps + 1), window)
    # A window that is not full starts with its first step, and what follows its last one is never looked at.
    places = np.arange(steps)[:, None] + np.minimum((window - lengths)[..., None] + np.arange(window), window - 1)
    parts, at_once = [], max(_WINDOW_STEPS // (streams * window), 1)
    for start in range(0, max(steps, 1), at_once):
        chosen, ends = places[:, start : start + at_once], lengths[:, start : start + at_once].ravel() - 1
        values, _ = advance(inner, history[np.arange(streams)[:, None, None], chosen].reshape(-1, window, size))
        parts.append([each[np.arange(len(ends)), ends].reshape(*chosen.shape[:2], each.shape[2]) for each in values])
    counted = np.minimum(state["steps"] + steps, window - 1).astype(np.int32)
    following = {"steps": counted, "inputs": history[:, steps:].reshape(streams, -1).copy()}
    return [np.concatenate(source, axis=1) for source in zip(*parts, strict=True)], [following]


def _run_one(model: Model, index: int, values: dict[int, Array], states: list[State]) -> None:
    """Adds a layer's output to `values`, and replaces its state."""
    layer = model.layers[index]
    input = model.wiring.reads[index].read(values, layer.input.dtype)
    values[FIRST_LAYER + index], states[index] = compute(layer, input, states[index])


def _run_loop(model: Model, indices: Sequence[int], values: dict[int, Array], states: list[State]) -> dict[int, Array]:
    """Runs the layers of a loop one step at a time, and gives their outputs by source."""
    wires, (streams, steps, _) = model.wiring.reads, values[INPUT].shape
    signals = {FIRST_LAYER + index: model.layers[index].output for index in indices}
    outputs = {source: np.empty((streams, steps, each.size), each.dtype) for source, each in signals.items()}
    outside = {INPUT}.union(*(wires[index].sources for index in indices)) - outputs.keys()
    closing = [index for index in indices if wires[index].sources[-1] >= FIRST_LAYER + index]
    order = [index for index in indices if index not in closing] + closing
    for step in range(steps):
        own = {source: values[source][:, step : step + 1] for source in outside}
        own |= {FIRST_LAYER + index: states[index]["value"][:, None] for index in closing}
        for index in order:
            _run_one(model, index, own, states)
        for source, output in outputs.items():
            output[:, step] = own[source][:, 0]
    return outputs


def _tiled(vectors: State, streams: int) -> State:
    return {name: np.tile(vector, (streams, 1)) for name, vector in vectors.items()}


def _describe(state: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {state[name].dtype} {list(state[name].shape)}" for name in sorted(state)) or "empty"
