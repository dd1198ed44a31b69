"""Rewrites a draft into fewer and cheaper layers that compute the same."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qlstm.convert.optimise import idioms
from qlstm.convert.optimise.cells import projected_lstm
from qlstm.convert.optimise.editor import Editor
from qlstm.convert.optimise.gates import stored
from qlstm.convert.optimise.patterns import activation, maker, scaling, unscaled
from qlstm.model import Array, Context, Conv1d, Conv2d, FloatDense, Layer, LayerNorm, Map, Reduce, Rnn, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import CONSTANT, INPUT, ZERO, constant_of, element_of, source_of

Product = FloatDense | Conv1d | Conv2d
Rule = Callable[[Editor, int, Any], None]


def simplify(draft: Draft, check_time: Callable[[], None] = lambda: None) -> None:
    idioms.token_ports(draft)
    editor = Editor(draft)
    for rules in _STAGES:
        before = None
        while before != editor.changes:
            before = editor.changes
            draft.prune()
            for source in draft.order():
                check_time()
                for kind, rule in rules:
                    if isinstance(layer := draft.layers.get(source), kind):
                        rule(editor, source, layer)
    draft.prune()


def _order_rows(editor: Editor, source: int, layer: Map | Reduce) -> None:
    """Keeps the rows that are read, in the order of the operand that has the most different values."""
    rows, used = editor.draft.reads[source].reshape(layer.output.size, -1), editor.used(source)
    if isinstance(layer, Map):
        widest = max(rows[used].T, key=lambda labels: len(np.unique(labels[source_of(labels) != CONSTANT])))
        used = used[np.argsort(widest, kind="stable")]
    if len(used) and not np.array_equal(used, np.arange(len(rows))):
        editor.change(source, rows[used], used)


def _trim_dense(editor: Editor, source: int, layer: FloatDense) -> None:
    """Keeps the rows that are read, and puts the columns in the order of their labels, without constants."""
    reads, used = editor.draft.reads[source], editor.used(source)
    columns = np.argsort(reads, kind="stable")
    fixed, columns = np.split(columns, [min(int((source_of(reads) == CONSTANT).sum()), len(reads) - 1)])
    if len(used) and (len(used) < layer.output.size or not np.array_equal(columns, np.arange(len(reads)))):
        weights = idioms.rows_of(layer.tensors["weights"], used)
        bias = _bias(layer)[used] + weights.real()[:, fixed] @ constant_of(reads[fixed])
        tensors = {"weights": Tensor(weights.values[:, columns], weights.scale)}
        editor.change(source, reads[columns], used, tensors=tensors | stored({}, bias=bias))


def _trim_convolution(editor: Editor, source: int, layer: Conv1d) -> None:
    """Keeps the span of positions that is read, and takes zeros at either end of the wire as padding."""
    outputs, kernel, channels = layer.tensors["weights"].values.shape
    reads, used = editor.draft.reads[source], editor.used(source) // outputs
    if not len(used):
        return
    line = np.pad(reads.reshape(-1, channels), ((layer.pad_before, layer.pad_after), (0, 0)))
    line = line[used[0] * layer.stride : used[-1] * layer.stride + layer.dilation * (kernel - 1) + 1]
    filled = np.flatnonzero((line != ZERO).any(axis=1))
    first, last = (int(filled[0]), int(filled[-1]) + 1) if len(filled) else (0, len(line))
    gives = np.arange(used[0] * outputs, (used[-1] + 1) * outputs)
    if len(gives) < layer.output.size or (last - first) * channels < len(reads):
        editor.change(source, line[first:last], gives, pad_before=first, pad_after=len(line) - last)


def _bias(layer: Layer, matrix: str = "weights") -> Array:
    return layer.tensors["bias"].values if "bias" in layer.tensors else np.zeros(len(layer.tensors[matrix].values))


def _by_channel(channels: Array, count: int, values: Array, default: float) -> Array | None:
    """One value for each channel, if all places of a channel agree."""
    found = np.full(count, default)
    found[channels] = values
    return found if np.array_equal(found[channels], values) else None


def _sole_feeder(editor: Editor, source: int, labels: Array) -> tuple[int, Layer | None]:
    """The layer that gives these labels, if it has no activation, and only `source` reads it."""
    origin, layer = int(source_of(labels[0])), maker(editor.draft, labels)
    linear = isinstance(layer, LayerNorm) or (isinstance(layer, Product) and layer.activation == "none")
    return origin, layer if linear and list(editor.readers(origin)) == [source] else None


def _ends_model(editor: Editor, source: int) -> bool:
    """Whether an output is this layer's, but for scaling."""
    return any(
        isinstance(reader, str) or (scaling(editor.draft, editor.labels(reader)) and _ends_model(editor, reader))
        for reader in editor.readers(source)
    )


def _starts_model(draft: Draft, labels: Array) -> bool:
    """Whether these labels are the model's input, now or earlier, but for scaling."""
    labels = unscaled(draft, labels)[0]
    if isinstance(maker(draft, labels), Context):
        return _starts_model(draft, draft.reads[int(source_of(labels[0]))])
    return bool((source_of(labels) == INPUT).any())


def _fold_back(editor: Editor, source: int, layer: Map) -> None:
    """Folds a scaling into the layer before it. One at the output stays, so that int8 never holds raw units."""
    if not (found := scaling(editor.draft, editor.labels(source))):
        return
    x, factors, shifts = found
    only_shifts = (factors == 1).all()
    if only_shifts and not shifts.any():
        return editor.remove(source, x)
    origin, feeder = _sole_feeder(editor, source, x)
    if feeder is None or not (only_shifts or feeder.precision == "fp32"):
        return
    if isinstance(feeder, Product) and not (only_shifts and not _bias(feeder).any()) and _ends_model(editor, source):
        return
    weights = feeder.tensors["weights"].values
    channels = element_of(x) % len(weights)
    factor, shift = _by_channel(channels, len(weights), factors, 1.0), _by_channel(channels, len(weights), shifts, 0.0)
    if factor is not None and shift is not None:
        tensors = {**feeder.tensors, "bias": Tensor((_bias(feeder) * factor + shift).astype(np.float32))}
        tensors |= {} if only_shifts else {"weights": Tensor((weights.T * factor).T.astype(np.float32))}
        editor.change(origin, tensors=tensors)
        editor.remove(source, x)


def _fold_forward(editor: Editor, source: int, layer: Product | Rnn) -> None:
    """Folds the scalings that a matrix reads into it. One at the input stays, so that int8 never holds raw units."""
    if layer.precision != "fp32" or (isinstance(layer, Rnn) and (layer.masked or not layer.carried)):
        return
    draft, name = editor.draft, layer.leading_matrix
    reads, weights = draft.reads[source].copy(), layer.tensors[name].values
    factors, shifts = np.ones(len(reads)), np.zeros(len(reads))
    for origin in np.unique(source_of(reads)).tolist():
        chosen = source_of(draft.reads[source]) == origin
        if (found := scaling(draft, reads[chosen])) and not _starts_model(draft, found[0]):
            reads[chosen], factors[chosen], shifts[chosen] = found
    if np.array_equal(reads, draft.reads[source]) or (isinstance(layer, Conv2d) and layer.groups > 1):
        return
    count, filled = weights.shape[-1], reads != ZERO
    channels = np.arange(len(reads)) % count
    factor, shift = (
        _by_channel(channels[filled], count, factors[filled], 1.0),
        _by_channel(channels, count, shifts, 0.0),
    )
    padded = isinstance(layer, Conv1d) and layer.pad_before + layer.pad_after
    if factor is not None and shift is not None and not (padded and shift.any()):
        bias = _bias(layer, name) + (weights @ shift).reshape(len(weights), -1).sum(axis=1)
        tensors = {name: Tensor((weights * factor).astype(np.float32)), "bias": Tensor(bias.astype(np.float32))}
        editor.change(source, reads, tensors={**layer.tensors, **tensors})


def _fuse_activation(editor: Editor, source: int, layer: Map) -> None:
    function, x = activation(editor.draft, editor.labels(source))
    origin, feeder = _sole_feeder(editor, source, x) if function else (0, None)
    if isinstance(feeder, Product):
        editor.change(origin, activation=function)
        editor.remove(source, x)


# Each stage runs until it changes nothing. A later one would hide what an earlier one looks for.
_STAGES: list[list[tuple[Any, Rule]]] = [
    [(Conv2d, idioms.line_convolution), (Conv1d, idioms.one_position), (FloatDense, projected_lstm)],
    [(Map | Reduce, _order_rows)],
    [(Map, idioms.magnitude), (Map, idioms.layer_norm)],
    [
        (Map, _fold_back),
        (Map, _fuse_activation),
        (Map | Reduce, _order_rows),
        (Conv1d, _trim_convolution),
        (Conv1d, idioms.one_position),
        (FloatDense, _trim_dense),
    ],
    [(Product | Rnn, _fold_forward)],
    [(Rnn, idioms.plain_lstm), (Map, idioms.lone_activation)],
]
