"""Finds recurrent cells that a file spells out in products and elementwise operators, and makes each an `Rnn`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qlstm.convert.core.patterns import Sum, activation, either_way, expand, maker, number, operands, uniform, unscaled
from qlstm.model import Array, Conv1d, FloatDense, Map, Rnn, State, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import INPUT, element_of, labels_of, source_of


class Gate(NamedTuple):
    sum: Sum
    slope: float  # 0 for a sigmoid


@dataclass
class Affine:
    """The gates' sums in one row of a cell, as `weights @ columns + bias`."""

    columns: Array
    weights: Array
    bias: Array
    steps: Array  # the scale of each weight that was int8, else 0

    def take(self, labels: Array) -> tuple[Array, Array]:
        """The weights and steps of these labels, which are columns no more. Those that were none have zeros."""
        order = np.argsort(self.columns)
        places = order[np.searchsorted(self.columns, labels, sorter=order).clip(max=len(order) - 1)]
        found = self.columns[places] == labels
        taken = self.weights[:, places] * found, self.steps[:, places] * found
        rest = ~np.isin(self.columns, labels)
        self.columns, self.weights, self.steps = self.columns[rest], self.weights[:, rest], self.steps[:, rest]
        return taken


def recognise_cells(draft: Draft) -> None:
    for source in draft.order():
        layer = draft.layers[source]
        if isinstance(layer, Map) and layer.function == "Mul":
            h = labels_of(source, layer.output.size)
            any(_place_lstm(draft, h, *found) for found in _lstms(draft, h))
    draft.prune()


def _lstms(draft: Draft, h: Array) -> Iterator[tuple[Array, Array, list[Sum], dict[str, Any]]]:
    """Each way to read `h = o * act(c)` and `c = f * before + i * act(g)`: c, before, the gates' sums and options."""
    for o, shown in either_way(draft, h, "Mul"):
        function, c = activation(draft, shown)
        for kept, added in either_way(draft, c, "Add") if function else ():
            for (f, before), (i, new) in product(either_way(draft, kept, "Mul"), either_way(draft, added, "Mul")):
                inner, g = activation(draft, new)
                gates = [gate for labels in (i, f, o) if inner == function and (gate := _gate(draft, labels))]
                if len(gates) == 3 and len({gate.slope for gate in gates}) == 1:
                    sums = [gates[0].sum, gates[1].sum, expand(draft, g), gates[2].sum]
                    yield c, before, sums, {"activation": function, "gate_slope": gates[0].slope}


def _gate(draft: Draft, labels: Array) -> Gate | None:
    """Reads a sigmoid, a hard one in any spelling, or 1 minus either, which is the gate of the negated sum."""
    labels, factors, shifts = unscaled(draft, labels)
    factor, shift = uniform(factors), uniform(shifts)
    if found := operands(draft, labels, "Sigmoid"):
        low, high, slope, offset = 0.0, 1.0, 0.0, 0.0
    elif found := operands(draft, labels, "HardSigmoid"):
        low, high, slope, offset = 0.0, 1.0, number(found[1]), number(found[2])
    elif found := operands(draft, labels, "Clip"):
        low, high, slope, offset = number(found[1]), number(found[2]), 1.0, 0.0
    else:
        return None
    ends = sorted([factor * low + shift, factor * high + shift])
    if not np.allclose(ends, [0, 1], rtol=0, atol=1e-6) or not low < high or not np.isfinite(slope + offset):
        return None
    if slope <= 0 and len(found) > 1:
        return None
    terms, total = expand(draft, found[0])
    total = total + ((factor * offset + shift - 0.5) / (factor * slope) if slope else 0)
    sign = np.sign(factor)
    return Gate(Sum([(x, sign * each) for x, each in terms], sign * total), float(np.float32(abs(factor) * slope)))


def _matrix(draft: Draft, labels: Array) -> FloatDense | Conv1d | None:
    """The layer that gives these labels, if it only multiplies each of its rows by a matrix."""
    layer = maker(draft, labels)
    if not isinstance(layer, FloatDense | Conv1d) or layer.activation != "none":
        return None
    weights = layer.tensors["weights"].values
    by_rows = isinstance(layer, FloatDense) or (weights.shape[1], layer.stride, layer.pad_before, layer.pad_after) == (
        1,
        1,
        0,
        0,
    )
    return layer if by_rows else None


def _rows(draft: Draft, sums: list[Sum]) -> Array | None:
    """The places [rows, cells] of the values that each row of a cell has, going by the first matrix."""
    for labels, _ in sums[0].terms:
        if layer := _matrix(draft, labels):
            row = element_of(labels) // len(layer.tensors["weights"].values)
            counts = np.unique(row, return_counts=True)[1]
            return np.argsort(row, kind="stable").reshape(len(counts), -1) if np.ptp(counts) == 0 else None
    return None


def _affine(draft: Draft, sums: list[Sum], places: Array) -> Affine | None:
    """Follows each term down to its first matrix. None if one of those is read at several of its rows."""
    blocks, bias = [], np.concatenate([each.shift[places] for each in sums])
    for index, each in enumerate(sums):
        rows = np.arange(len(places)) + index * len(places)
        for labels, factor in ((labels[places], factor[places, None]) for labels, factor in each.terms):
            if (layer := _matrix(draft, labels)) is None:
                blocks.append((rows, labels, np.diag(factor[:, 0]), np.zeros_like(factor)))
                continue
            tensor = layer.tensors["weights"]
            outputs, scales = len(tensor.values), 0 if tensor.scale is None else tensor.scales
            row, channel = np.divmod(element_of(labels), outputs)
            if np.ptp(row):
                return None
            reads = draft.reads[int(source_of(labels[0]))].reshape(-1, tensor.values[0].size)[row[0]]
            steps = np.broadcast_to(scales, outputs)[channel, None] * np.abs(factor)
            blocks.append((rows, reads, tensor.real().reshape(outputs, -1)[channel] * factor, steps))
            bias[rows] += layer.tensors["bias"].values[channel] * factor[:, 0] if "bias" in layer.tensors else 0
    columns = np.unique(np.concatenate([block[1] for block in blocks]))
    weights, steps = np.zeros((2, len(bias), len(columns)))
    for rows, reads, values, step in blocks:
        where = rows[:, None], np.searchsorted(columns, reads)
        np.add.at(weights, where, values)
        steps[where] = step
    return Affine(columns, weights, bias, steps)


def earlier(draft: Draft, labels: Array) -> Array | None:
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


def _stored(matrices: dict[str, tuple[Array, Array]]) -> dict[str, Tensor]:
    """Matrices from their weights and steps: as int8 if all were, with one scale in each row."""
    codes = {}
    for name, (weights, steps) in matrices.items():
        scale = steps.max(axis=1, keepdims=True)
        if scale.all() and np.abs(values := weights / scale).max() < 127.5 and np.allclose(values, np.rint(values)):
            codes[name] = Tensor(np.rint(values).astype(np.int8), scale[:, 0].astype(np.float32))
    floats = {name: Tensor(weights.astype(np.float32)) for name, (weights, _) in matrices.items()}
    return codes if len(codes) == len(floats) else floats


def _same(tensors: list[dict[str, Tensor]]) -> bool:
    first = tensors[0]
    return all(
        each.keys() == first.keys() and all(np.array_equal(each[name].real(), first[name].real()) for name in first)
        for each in tensors[1:]
    )


def _place_lstm(draft: Draft, h: Array, c: Array, before: Array, sums: list[Sum], options: dict[str, Any]) -> bool:
    rows, past, given = _rows(draft, sums), earlier(draft, h), (source_of(before) == INPUT).all()
    if rows is None or len(np.unique(c)) < len(c) or (past is None and not given):
        return False
    reads, tensors, cells = [], [], rows.shape[1]
    for places in rows:
        if (affine := _affine(draft, sums, places)) is None:
            return False
        state = _given(draft, affine.columns, cells, before[places]) if past is None else past[places]
        if state is None or not np.isin(state, affine.columns).all():
            return False
        old, new = (affine.take(labels[places])[0].reshape(4, cells, cells) for labels in (before, c))
        peepholes = np.stack([old[0], old[1], new[3]]).diagonal(axis1=1, axis2=2).ravel()
        if np.count_nonzero(peepholes) != np.count_nonzero([old, new]) or not len(affine.columns) > cells:
            return False
        matrices = {"recurrent_weights": affine.take(state), "input_weights": (affine.weights, affine.steps)}
        # What only the output gate reads may come from c, and the cell would then read itself.
        if (affine.weights[3 * cells :].any(axis=0) > affine.weights[: 3 * cells].any(axis=0)).any():
            return False
        vectors = {"bias": affine.bias} | ({"peepholes": peepholes} if peepholes.any() else {})
        tensors.append(_stored(matrices) | {name: Tensor(each.astype(np.float32)) for name, each in vectors.items()})
        reads.append(np.concatenate([affine.columns, state, before[places]]))
    if not _same(tensors):
        return False
    fields = {"cell": "lstm", "carried": False, "tensors": tensors[0], **options}
    gives = draft.add(Rnn, np.concatenate(reads), 2 * len(h), **fields)
    draft.substitute(np.concatenate([h[rows], c[rows]], axis=1), gives)
    return True
