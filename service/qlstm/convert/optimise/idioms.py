"""Rules that put one special layer in place of general ones. Those have faster kernels, and most an integer form."""

from dataclasses import replace

import numpy as np

from qlstm.convert.optimise.editor import Editor
from qlstm.convert.optimise.patterns import activation, either_way, maker, number, operands, uniform, unscaled
from qlstm.model import (
    GATES,
    OPERATORS,
    Array,
    Conv1d,
    Conv2d,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatLstm,
    LayerNorm,
    Magnitude,
    Map,
    Reduce,
    Rnn,
    Signal,
    Tensor,
    gate_names,
)
from qlstm.model.draft import Draft
from qlstm.model.wiring import INPUT, constant_of, element_of, source_of

_MAX_GLUE = 6  # Maps between token ids and their embedding


def _squared(draft: Draft, labels: Array) -> Array | None:
    power, times = operands(draft, labels, "Pow"), operands(draft, labels, "Mul")
    return power[0] if power and number(power[1]) == 2 else times[0] if times and (times[0] == times[1]).all() else None


def _same_set(found: Array | None, labels: Array) -> bool:
    return found is not None and np.array_equal(np.sort(found), np.sort(labels))


def _quotient(draft: Draft, labels: Array) -> list[Array]:
    products = [[x, *operands(draft, y, "Reciprocal")] for x, y in either_way(draft, labels, "Mul")]
    return next((each for each in products if len(each) == 2), operands(draft, labels, "Div"))


def magnitude(editor: Editor, source: int, layer: Map) -> None:
    draft = editor.draft
    for total in operands(draft, editor.labels(source), "Sqrt"):
        total, factor, shift = unscaled(draft, total)
        parts = [x for each in operands(draft, total, "Add") if (x := _squared(draft, each)) is not None]
        if len(parts) == 2 and uniform(factor) == 1 and uniform(shift) >= 0:
            order = np.argsort(parts[0], kind="stable")
            gap = abs(uniform(parts[1] - parts[0]))
            channels = int(gap) if gap > 0 and len(order) % gap == 0 else len(order)
            reads = np.sort(parts, axis=0)[:, order].reshape(2, -1, channels).swapaxes(0, 1)
            editor.remove(source, draft.add(Magnitude, reads, len(order), channels=channels, epsilon=shift[0]), order)


def _mean(draft: Draft, labels: Array) -> tuple[Array | None, float]:
    """The row whose mean these labels are, and the constant that is added to it."""
    labels, factor, shift = unscaled(draft, labels)
    layer = maker(draft, labels)
    if not isinstance(layer, Reduce) or layer.function != "Add" or np.ptp(labels):
        return None, np.nan
    row = draft.reads[int(source_of(labels[0]))].reshape(-1, layer.length)[element_of(labels[0])]
    return row if abs(uniform(factor) * len(row) - 1) < 1e-6 else None, uniform(shift)


def _centred(draft: Draft, labels: Array | None) -> Array | None:
    """x, if the labels are `x - mean(x)`."""
    if labels is None or not (found := operands(draft, labels, "Sub")):
        return None
    row, shift = _mean(draft, found[1])
    return found[0] if shift == 0 and _same_set(row, found[0]) else None


def layer_norm(editor: Editor, source: int, layer: Map) -> None:
    draft = editor.draft
    if (found := _quotient(draft, editor.labels(source))) and (variance := operands(draft, found[1], "Sqrt")):
        x, (squares, epsilon) = _centred(draft, found[0]), _mean(draft, variance[0])
        if x is None or squares is None or not epsilon >= 0:
            return
        if _same_set(_centred(draft, _squared(draft, squares)), x):
            tensors = {"weights": Tensor(np.ones(len(x), np.float32)), "bias": Tensor(np.zeros(len(x), np.float32))}
            editor.remove(source, draft.add(LayerNorm, x, len(x), tensors=tensors, epsilon=epsilon))


def lone_activation(editor: Editor, source: int, layer: Map) -> None:
    function, x = activation(editor.draft, editor.labels(source))
    if function and maker(editor.draft, x) and np.array_equal(x, editor.labels(int(source_of(x[0])))):
        editor.remove(source, editor.draft.add(FloatActivation, x, len(x), function=function))


def line_convolution(editor: Editor, source: int, layer: Conv2d) -> None:
    """An ungrouped convolution that gives one line, or whose windows do not overlap, is a `Conv1d`."""
    tensor, (height, width, outputs) = layer.tensors["weights"], layer.output_shape
    grid, weights = editor.draft.reads[source].reshape(-1, *layer.size, layer.channels), tensor.values
    axes = zip((height, width), layer.stride, layer.dilation, weights.shape[1:3], strict=True)
    down, across = (stride * np.arange(size)[:, None] + gap * np.arange(taps) for size, stride, gap, taps in axes)
    if layer.groups > 1:
        return
    if all(len(np.unique(taps)) == taps.size for taps in (down, across)):
        reads, weights = grid[:, down[:, None, :, None], across[None, :, None, :]], weights.reshape(outputs, 1, -1)
        stride = dilation = 1
    elif len(grid) == 1 and 1 in (height, width):
        line = int(height == 1)  # the axis that it runs along
        reads = grid[0, down[0]].swapaxes(0, 1) if line else grid[0][:, across[0]]
        weights = (weights.swapaxes(1, 2) if line else weights).reshape(outputs, weights.shape[1 + line], -1)
        stride, dilation = layer.stride[line], layer.dilation[line]
    else:
        return
    tensors = {**layer.tensors, "weights": Tensor(weights, tensor.scale)}
    fields = {"tensors": tensors, "stride": stride, "dilation": dilation, "activation": layer.activation}
    editor.remove(source, editor.draft.add(Conv1d, reads, layer.output.size, **fields))


def one_position(editor: Editor, source: int, layer: Conv1d) -> None:
    if layer.positions == 1:
        tensor = layer.tensors["weights"]
        outputs, kernel, channels = tensor.values.shape
        line = np.pad(editor.draft.reads[source].reshape(-1, channels), ((layer.pad_before, layer.pad_after), (0, 0)))
        tensors = {**layer.tensors, "weights": Tensor(tensor.values.reshape(outputs, -1), tensor.scale)}
        reads = line[layer.dilation * np.arange(kernel)]
        editor.remove(
            source, editor.draft.add(FloatDense, reads, outputs, tensors=tensors, activation=layer.activation)
        )


def rows_of(tensor: Tensor, rows: Array) -> Tensor:
    per_row = tensor.scale is not None and len(tensor.scales) > 1
    return Tensor(tensor.values[rows], tensor.scales[rows] if per_row else tensor.scale)


def lstm_tensors(stacked: dict[str, Tensor], cells: int) -> dict[str, Tensor]:
    """An `Lstm`'s tensors, from an `Rnn`'s. There are none for an input gate that mirrors the forget gate."""
    stacked = {"bias": Tensor(np.zeros(4 * cells, np.float32)), **stacked}
    blocks, tensors = np.arange(4 * cells).reshape(4, -1), {}
    mirrors = all(np.array_equal(each.real()[blocks[0]], -each.real()[blocks[1]]) for each in stacked.values())
    for index, gate in list(enumerate(GATES))[mirrors:]:
        names = gate_names(gate)
        for name in ("input_weights", "recurrent_weights", "bias"):
            tensors[getattr(names, name)] = rows_of(stacked[name], blocks[index])
        if "peepholes" in stacked and gate != "cell":
            tensors[names.peephole] = rows_of(stacked["peepholes"], blocks[min(index, 2)])
    return tensors


def fresh_tensors(h: Array, c: Array) -> dict[str, Tensor]:
    return {f"fresh_{name}_state": Tensor(each) for name, each in (("output", h), ("cell", c)) if each.any()}


def plain_lstm(editor: Editor, source: int, layer: Rnn) -> None:
    if (layer.cell, layer.carried, layer.rows, layer.length, layer.masked) != ("lstm", True, 1, 1, False):
        return
    if layer.activation != "identity" and (editor.used(source) < layer.cells).all():
        tensors = lstm_tensors({name: each for name, each in layer.tensors.items() if name != "fresh"}, layer.cells)
        tensors |= fresh_tensors(*np.split(layer.fresh_state()["state"], 2))
        fields = {"tensors": tensors, "activation": layer.activation, "gate_slope": layer.gate_slope}
        h = editor.draft.add(FloatLstm, editor.draft.reads[source], layer.cells, **fields)
        editor.remove(source, h, np.arange(layer.cells))


def _on_ids(draft: Draft, label: int, ids: Array, inputs: set[int], depth: int = 0) -> Array:
    """A label's value if the inputs that it comes from, which are noted, hold `ids`."""
    labels = np.array([label])
    layer = maker(draft, labels)
    if isinstance(layer, Map) and depth < _MAX_GLUE:
        found = [_on_ids(draft, int(x[0]), ids, inputs, depth + 1) for x in operands(draft, labels, layer.function)]
        with np.errstate(all="ignore"):
            return np.asarray(OPERATORS[layer.function].function(*found), np.float32)
    if layer or source_of(labels) == INPUT:
        inputs.add(label)
        return ids
    return np.full_like(ids, constant_of(labels)[0])


def token_ports(draft: Draft) -> None:
    """Gives a vocabulary to each port that is all token ids, and drops the glue that changes no valid id."""
    direct: dict[int, Array] = {}
    limits: dict[int, int] = {}
    for source, layer in draft.layers.items():
        if isinstance(layer, Embedding):
            ids, direct[source] = np.arange(layer.vocabulary, dtype=np.float32), draft.reads[source].copy()
            for place, label in enumerate(draft.reads[source].tolist()):
                inputs: set[int] = set()
                if np.array_equal(_on_ids(draft, label, ids, inputs), ids) and len(inputs) == 1:
                    direct[source][place] = origin = inputs.pop()
                    limits[origin] = min(limits.get(origin, len(ids)), len(ids))
    ports, checked = {}, [np.zeros(0, np.int64)]
    for port, labels in draft.inputs.items():
        found = {limits.get(label) for label in labels.tolist()} if limits else {None}
        vocabulary = found.pop() if len(found) == 1 else None
        ports[replace(port, vocabulary=vocabulary or port.vocabulary)] = labels
        checked += [labels] * bool(vocabulary)
    draft.inputs = ports
    only_ids = len(checked) == 2 and len(ports) == 1
    draft.input_type = Signal(1, "int32") if only_ids else draft.input_type
    for source, labels in direct.items():
        valid = np.isin(labels, np.concatenate(checked))
        draft.reads[source] = np.where(valid, labels, draft.reads[source])
        if only_ids and valid.all():
            draft.layers[source] = replace(draft.layers[source], input=Signal(len(labels), "int32"))
