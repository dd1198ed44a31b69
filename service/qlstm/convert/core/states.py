"""Finds the inputs and outputs through which a file passes its state, and makes that the session's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qlstm.convert.core.options import Options
from qlstm.convert.core.pairing import STATE_WORDS
from qlstm.errors import InvalidModel
from qlstm.model import Array, Port, Rnn, Signal, State, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import CONSTANT, INPUT, constant_of, element_of, labels_of, source_of

_NO_STATE = -1  # in place of a label


@dataclass
class States:
    pairs: dict[str, str | None] = field(default_factory=dict)  # each state input, and the output that returns it
    assumed: bool = False  # The file starts its cells afresh at each call, and the model carries them on.
    notes: list[str] = field(default_factory=list)


def close_states(
    draft: Draft,
    starts: dict[int, int],
    answers: set[str],
    options: Options,
    fresh: Mapping[str, Array],
    timed: Collection[str],
) -> States:
    """`starts` is `Roll`'s. `answers` names outputs that are surely no state, and `timed` inputs with a time axis."""
    one_step = not timed
    found, starts = States(), dict(starts)
    cells = {source: layer for source, layer in draft.layers.items() if isinstance(layer, Rnn) and not layer.carried}
    for source, layer in cells.items():
        initial, final = _ends(draft, source, layer)
        given = (source_of(initial) == INPUT) & one_step
        for label, end in zip(initial[given].tolist(), final[given].tolist(), strict=True):
            starts[label] = _NO_STATE if label in starts else end  # One value cannot follow two states.
    read = np.concatenate(
        [np.fromiter(starts, np.int64), *draft.reads.values(), *map(np.ravel, draft.outputs.values())]
    )
    read = np.unique(read[source_of(read) == INPUT])
    # Outputs that return a state go first, so that they explain no other input.
    for returned in (True, False):
        for port, labels in list(draft.inputs.items()):
            used = labels[np.isin(labels, read)]
            wired = np.array([starts.get(label, _NO_STATE) for label in used.tolist()], np.int64)
            name = options.states.get(port.name) or _returning(draft, port, wired, answers)
            if port.name in options.states:
                if name not in draft.outputs or draft.outputs[name].size != (port.size if one_step else len(wired)):
                    raise InvalidModel(f"--state names the output {name!r}; expected one of the size of {port.name!r}")
                if not one_step and not np.array_equal(draft.outputs[name].ravel(), wired):
                    raise InvalidModel(
                        f"{port.name!r} holds no single earlier step; expected --shape to fix the length"
                    )
                used, wired = labels if one_step else used, draft.outputs[name].ravel()
            elif not (name if returned else (wired >= 0).all() and not (len(used) and _look_alikes(draft, port))):
                continue
            del draft.inputs[port]
            found.pairs[port.name] = name
            if len(used):
                first = np.resize(fresh.get(port.name, 0), port.size)[used - labels[0]].astype(np.float32)
                tensors = {"fresh": Tensor(first)} if first.any() else {}
                draft.substitute(used, draft.add(State, wired, len(wired), tensors=tensors))
    returning = [name for name in draft.outputs if name in found.pairs.values()]
    paired = [draft.outputs[name].ravel() for name in returning]
    for name in returning[len(returning) == len(draft.outputs) :]:  # A bare cell's first state is its answer too.
        del draft.outputs[name]
    found.notes = [] if options.other_inputs_are_ports else _check_ports(draft, timed)
    found.assumed = one_step and not any(isinstance(layer, State) for layer in draft.layers.values())
    finals = [_carry(draft, source, layer, found.assumed) for source, layer in cells.items()]
    found.assumed &= any(len(final) for final in finals)
    _drop_final_states(draft, np.concatenate([read[:0], *finals]), np.concatenate([read[:0], *paired]), answers)
    return found


def _ends(draft: Draft, source: int, layer: Rnn) -> tuple[Array, Array]:
    """The labels of the state that a recurrence is given, and of that in which it ends."""
    initial = draft.reads[source].reshape(layer.rows, -1)[:, -layer.state_size :]
    return initial.ravel(), labels_of(source, layer.output.size)[layer.final_state].ravel()


def _returning(draft: Draft, port: Port, wired: Array, answers: set[str]) -> str | None:
    """The output that gives back, in their order, the values that a state input starts."""
    outputs = {name: labels.ravel() for name, labels in draft.outputs.items() if name not in answers}
    holders = [name for name, labels in outputs.items() if np.array_equal(np.sort(labels), np.sort(wired))]
    exact = [name for name in holders if np.array_equal(outputs[name], wired)]
    if holders and not exact:
        raise InvalidModel(
            f"the state input {port.name!r} comes back in another order; expected an output to feed back as it is. "
            f"If that is meant, add --state {port.name}={holders[-1]}"
        )
    # Of two that hold the same values, the other is the model's answer.
    return exact[-1] if exact else None


def _look_alikes(draft: Draft, port: Port) -> list[str]:
    """The outputs that could be this input's next value. The first is taken for the model's answer."""
    kept = [draft.reads[source] for source, layer in draft.layers.items() if isinstance(layer, State)]
    return [
        name
        for name, labels in list(draft.outputs.items())[1:]
        if labels.size == port.size
        and _depends(draft, labels, port)
        and not any(np.array_equal(labels.ravel(), each) for each in kept)
    ]


def _depends(draft: Draft, labels: Array, port: Port) -> bool:
    reads = [labels.ravel(), *(draft.reads[source] for source in draft.needs(labels.ravel()))]
    return bool(np.isin(draft.inputs[port], np.concatenate(reads)).any())


def _check_ports(draft: Draft, timed: Collection[str]) -> list[str]:
    """Refuses inputs that look much like state, and gives a note on those that only might be."""
    suspects: dict[str, list[str]] = {}  # each with the outputs that could return it
    likely = False
    for port in (port for port in list(draft.inputs)[1:] if port.name not in timed):
        if names := _look_alikes(draft, port):
            suspects[port.name] = [name for name, labels in draft.outputs.items() if labels.size == port.size]
            copied = any(np.isin(draft.outputs[name], draft.inputs[port]).any() for name in names)
            steers = _depends(draft, next(iter(draft.outputs.values())), port)
            likely |= bool(copied or steers or any(port.name in n for n in names) or STATE_WORDS.search(port.name))
    if not suspects:
        return []
    # A wrong pair would pass the self-check, so the advice never chooses between outputs.
    flags = " ".join(f"--state {name}={'|'.join(outputs)}" for name, outputs in suspects.items())
    if "|" in flags:
        flags += ", each with the one output that the model's own code feeds back to it"
    if likely:
        raise InvalidModel(
            f"the inputs {list(suspects)} look like state, but neither their wiring nor their names show it. "
            f"If they are, add {flags}. If a client is to send them at each step, add --state none"
        )
    return [f"Clients send {', '.join(suspects)} at each step. If that is state, convert again with {flags}"]


def _carry(draft: Draft, source: int, layer: Rnn, assumed: bool) -> Array:
    """Lets a recurrence keep its own state, if that is all that it starts from. Gives that state's labels, if so."""
    initial, final = _ends(draft, source, layer)
    fresh = constant_of(initial)
    for origin in np.unique(source_of(initial)).tolist():
        chosen, state = source_of(initial) == origin, draft.layers.get(origin)
        if isinstance(state, State) and np.array_equal(draft.reads[origin][element_of(initial[chosen])], final[chosen]):
            fresh[chosen] = state.fresh_state()["value"][element_of(initial[chosen])]
        elif not (origin == CONSTANT and assumed and layer.length == 1):
            return final[:0]
    draft.reads[source] = reads = draft.reads[source].reshape(layer.rows, -1)[:, : -layer.state_size].ravel()
    tensors = {**layer.tensors, **({"fresh": Tensor(fresh)} if fresh.any() else {})}
    draft.layers[source] = replace(layer, input=Signal(len(reads)), carried=True, tensors=tensors)
    return final


def _drop_final_states(draft: Draft, finals: Array, returned: Array, answers: set[str]) -> None:
    """Outputs that only show the last state are the session's too. If no other is left, the last cell's h is served."""
    shown = {
        name: labels
        for name, labels in draft.outputs.items()
        if name not in answers and np.isin(labels, finals).all() and not np.isin(labels, returned).any()
    }
    if len(shown) == len(draft.outputs) and shown:
        del shown[max(shown, key=lambda name: (source_of(shown[name]).min(), -shown[name].min()))]
    draft.outputs = {name: labels for name, labels in draft.outputs.items() if name not in shown}
