"""Finds recurrent cells that a file spells out in products and elementwise operators, and makes each one layer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

from qlstm.convert.optimise.editor import Editor
from qlstm.convert.optimise.gates import Affine, cell_rows, read_affine, read_gate, stored
from qlstm.convert.optimise.idioms import fresh_tensors, lstm_tensors
from qlstm.convert.optimise.patterns import Sum, activation, either_way, expand, operands, uniform, unscaled
from qlstm.model import Array, FloatDense, FloatLstm, Map, Rnn, State, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import INPUT, element_of, labels_of, source_of


class _Lstm(NamedTuple):
    c: Array
    before: Array  # c of the step before
    sums: list[Sum]  # of the gates, in the order of `Rnn`
    options: dict[str, Any]


class _Row(NamedTuple):
    tensors: dict[str, Tensor]
    reads: Array


def recognise_cells(draft: Draft, check_time: Callable[[], None] = lambda: None) -> None:
    """Each cell becomes an `Rnn` that is given its state, from a `State` or from the model's input."""
    for source in draft.order():
        check_time()
        layer = draft.layers[source]
        h = labels_of(source, layer.output.size)
        if isinstance(layer, Map) and layer.function == "Mul":
            any(_place_lstm(draft, h, cell) for cell in _lstms(draft, h))
        elif isinstance(layer, Map) and layer.function in ("Add", "Sub"):
            any(_place_gru(draft, h, *blend) for blend in _blends(draft, h))
        elif isinstance(layer, Map):
            _place_plain(draft, h)
    draft.prune()


def _earlier(draft: Draft, labels: Array) -> Array | None:
    """The labels of a State that holds these values of the step before."""
    for source, layer in draft.layers.items():
        if isinstance(layer, State) and np.isin(labels, reads := draft.reads[source]).all():
            order = np.argsort(reads)
            return labels_of(source, len(reads))[order[np.searchsorted(reads, labels, sorter=order)]]
    return None


def _given(draft: Draft, columns: Array, cells: int, beside: Array) -> Array | None:
    """The columns that a step file takes as h: as many as there are cells, of the port most like that of `beside`."""
    ports = list(draft.inputs.items())
    home = next((index for index, (_, labels) in enumerate(ports) if beside[0] in labels), len(ports) - 1)
    found = {index: np.setdiff1d(np.intersect1d(columns, labels), beside) for index, (_, labels) in enumerate(ports)}
    fits = [index for index, labels in found.items() if len(labels) == cells]
    fits.sort(key=lambda n: (n != home, n == 0, ports[n][0].shape != ports[home][0].shape, abs(n - home), n))
    return found[fits[0]] if fits else None


def _place(draft: Draft, gives: Array, rows: Sequence[_Row | None], **fields: Any) -> bool:
    """Puts an `Rnn` in place of `gives`, if each of its rows was read, and with the same weights."""
    found = [row for row in rows if row]
    weights = {tuple((name, each.real().tobytes()) for name, each in row.tensors.items()) for row in found}
    if len(found) < len(rows) or len(weights) > 1:
        return False
    reads = np.concatenate([row.reads for row in found])
    draft.substitute(gives, draft.add(Rnn, reads, gives.size, carried=False, tensors=found[0].tensors, **fields))
    return True


def _lstms(draft: Draft, h: Array) -> Iterator[_Lstm]:
    """Each way to read the labels as `h = o * act(c)`, where `c = f * before + i * act(g)`."""
    for o, shown in either_way(draft, h, "Mul"):
        function, c = activation(draft, shown)
        for kept, added in either_way(draft, c, "Add") if function and len(np.unique(c)) == len(c) else ():
            for (f, before), (i, new) in product(either_way(draft, kept, "Mul"), either_way(draft, added, "Mul")):
                inner, g = activation(draft, new)
                gates = [gate for labels in (i, f, o) if (gate := read_gate(draft, labels, whole=c))]
                if inner == function and len(gates) == 3 and len({gate.slope for gate in gates}) == 1:
                    sums = [gates[0].sum, gates[1].sum, expand(draft, g), gates[2].sum]
                    yield _Lstm(c, before, sums, {"activation": function, "gate_slope": gates[0].slope})


def _lstm_row(draft: Draft, cell: _Lstm, places: Array, state: Array | None) -> _Row | None:
    """`state` is what the row's gates read of the step before. With None, it is looked for among the inputs."""
    cells, before = len(places), cell.before[places]
    if (affine := read_affine(draft, cell.sums, places)) is None:
        return None
    state = _given(draft, affine.columns, cells, before) if state is None else state
    if state is None or not np.isin(state, affine.columns).all():
        return None
    old, new = (affine.take(labels)[0].reshape(4, cells, cells) for labels in (before, cell.c[places]))
    peepholes = np.stack([old[0], old[1], new[3]]).diagonal(axis1=1, axis2=2).ravel()
    matrices = {"recurrent_weights": affine.take(state), "input_weights": (affine.weights, affine.steps)}
    # What only the output gate reads may come from c, and the cell would then read itself.
    circular = (affine.weights[3 * cells :].any(axis=0) > affine.weights[: 3 * cells].any(axis=0)).any()
    if circular or not len(affine.columns) or np.count_nonzero(peepholes) != np.count_nonzero([old, new]):
        return None
    tensors = stored(matrices, bias=affine.bias, peepholes=peepholes)
    return _Row(tensors, np.concatenate([affine.columns, state, before]))


def _place_lstm(draft: Draft, h: Array, cell: _Lstm) -> bool:
    rows, past = cell_rows(draft, cell.sums), _earlier(draft, h)
    if rows is None or (past is None and (source_of(cell.before) != INPUT).any()):
        return False
    found = [_lstm_row(draft, cell, places, None if past is None else past[places]) for places in rows]
    return _place(draft, np.concatenate([h[rows], cell.c[rows]], axis=1), found, cell="lstm", **cell.options)


def projected_lstm(editor: Editor, source: int, layer: FloatDense) -> None:
    """A rule for a dense layer that is an LSTM's projection. No `Rnn` has one, so the states must be closed."""
    draft, h = editor.draft, editor.draft.reads[source]
    results = [editor.labels(each) for each in (source, *editor.readers(source)) if isinstance(each, int)]
    for cell, result in product(_lstms(draft, h) if layer.activation == "none" else (), results):
        (projected, factor, shift), past = unscaled(draft, result), _earlier(draft, result)
        kept = _earlier(draft, cell.c)
        if past is None or kept is None or not np.array_equal(kept, cell.before):
            continue
        if np.array_equal(projected, results[0]) and (row := _lstm_row(draft, cell, np.arange(len(h)), past)):
            weights, bias = layer.tensors["weights"], layer.values("bias")
            if weights.values.dtype != row.tensors["input_weights"].values.dtype or (factor != 1).any():
                row.tensors.update({name: Tensor(each.real()) for name, each in row.tensors.items()})
                weights = Tensor((weights.real() * factor[:, None]).astype(np.float32))
            tensors = lstm_tensors(row.tensors, len(h)) | fresh_tensors(_fresh(draft, past), _fresh(draft, kept))
            tensors |= {"projection_weights": weights}
            tensors |= stored({}, projection_bias=shift if bias is None else shift + factor * bias)
            x = row.reads[: -len(past) - len(h)]
            return draft.substitute(result, draft.add(FloatLstm, x, len(result), tensors=tensors, **cell.options))


def _fresh(draft: Draft, labels: Array) -> Array:
    return draft.layers[int(source_of(labels[0]))].fresh_state()["value"][element_of(labels)]


def _place_plain(draft: Draft, h: Array) -> None:
    """Only on a `State`: in a step file, nothing tells a plain cell from a dense layer with two inputs."""
    function, total = activation(draft, h)
    if not function or (past := _earlier(draft, h)) is None:
        return
    sums = [expand(draft, total)]
    if (rows := cell_rows(draft, sums)) is not None:
        found = [_plain_row(read_affine(draft, sums, places), past[places]) for places in rows]
        _place(draft, h[rows], found, cell="plain", activation=function)


def _plain_row(affine: Affine | None, state: Array) -> _Row | None:
    if affine is None or not np.isin(state, affine.columns).all() or len(affine.columns) == len(state):
        return None
    matrices = {"recurrent_weights": affine.take(state), "input_weights": (affine.weights, affine.steps)}
    return _Row(stored(matrices, bias=affine.bias), np.concatenate([affine.columns, state]))


def _blends(draft: Draft, h: Array) -> Iterator[tuple[Array, Array, Sum, float]]:
    """Each way to read the labels as `z * before + (1 - z) * new`, multiplied out: before, new, z's sum and slope."""
    terms, shift = expand(draft, h)
    # The factor of each product of values, which are named by their labels' bytes
    factors = defaultdict[frozenset[bytes], float](float, {frozenset(): uniform(shift)})
    for labels, factor in terms:
        sides = [expand(draft, each) for each in operands(draft, labels, "Mul") or [labels]]
        parts = [[([x.tobytes()], each) for x, each in side.terms] + [([], side.shift)] for side in sides]
        for chosen in product(*parts):
            names = [name for each, _ in chosen for name in each]
            value = uniform(np.prod([factor, *(each for _, each in chosen)], axis=0))
            factors[frozenset(names)] += value if len(set(names)) == len(names) else np.nan
    found = {names: value for names, value in factors.items() if value}
    values = sorted(set[bytes]().union(*found))
    for z, before, new in permutations(values) if len(values) == 3 else ():
        times, plus = factors[frozenset([z, before])], factors[frozenset([before])]
        expected = {(z, before): times, (before,): plus, (z, new): -times, (new,): 1 - plus}
        if found == {frozenset(names): value for names, value in expected.items() if value} and (
            gate := read_gate(draft, np.frombuffer(z, np.int64), times, plus)
        ):
            yield np.frombuffer(before, np.int64), np.frombuffer(new, np.int64), *gate


def _resets(draft: Draft, before: Array, candidate: Sum) -> Iterator[tuple[Array, list[Sum], Array | None]]:
    """Each product that may be a GRU's reset: the gate, the candidate's sums, and the reset state if it is that.

    The sums are the candidate's alone, or its part outside the reset and the part that is reset.
    """
    for index, (labels, factor) in enumerate(candidate.terms):
        outside = Sum(candidate.terms[:index] + candidate.terms[index + 1 :], candidate.shift)
        for gate, inside in either_way(draft, labels, "Mul") if (factor == 1).all() else ():
            yield gate, [outside, expand(draft, inside)], None
    for source, layer in list(draft.layers.items()):
        labels = labels_of(source, len(before))
        for gate, state in either_way(draft, labels, "Mul") if layer.output.size == len(before) else ():
            if np.array_equal(state, before):
                yield gate, [candidate], labels


def _gru_row(affine: Affine | None, before: Array, reset: Array | None) -> _Row | None:
    if affine is None or not np.isin(before if reset is None else reset, affine.columns).all():
        return None
    gates, size = 2 * len(before), 3 * len(before)
    direct = np.array(affine.take(before))  # weights and steps
    inside = direct[:, size:] if reset is None else np.array(affine.take(reset))
    stray = direct[0, gates:size], affine.weights[size:], inside[0, : -len(before)]
    if any(each.any() for each in stray) or not len(affine.columns):
        return None
    weights, steps = np.concatenate([direct[:, :gates], inside[:, -len(before) :]], axis=1)
    matrices = {"recurrent_weights": (weights, steps), "input_weights": (affine.weights[:size], affine.steps[:size])}
    tensors = stored(matrices, bias=affine.bias[:size], recurrent_bias=affine.bias[size:])
    return _Row(tensors, np.concatenate([affine.columns, before]))


def _place_gru(draft: Draft, h: Array, before: Array, new: Array, update: Sum, slope: float) -> bool:
    (function, candidate), rows, past = activation(draft, new), cell_rows(draft, [update]), _earlier(draft, h)
    is_state = (source_of(before) == INPUT).all() if past is None else np.array_equal(past, before)
    if not function or rows is None or not is_state:
        return False
    for labels, sums, reset in _resets(draft, before, expand(draft, candidate)):
        if (gate := read_gate(draft, labels)) and gate.slope == slope:
            affines = [read_affine(draft, [update, gate.sum, *sums], places) for places in rows]
            found = [
                _gru_row(affine, before[places], None if reset is None else reset[places])
                for affine, places in zip(affines, rows, strict=True)
            ]
            cell = "gru" if reset is None else "gru_reset_before"
            if _place(draft, h[rows], found, cell=cell, activation=function, gate_slope=slope):
                return True
    return False
