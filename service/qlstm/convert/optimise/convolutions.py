"""Rewrites that make convolutions cheaper. A recipe asks for them, since they change a model's matrices and state."""

import numpy as np

from qlstm.convert.optimise.editor import Editor
from qlstm.convert.optimise.patterns import maker
from qlstm.model import Context, Conv1d, Conv2d, Model, OverlapAdd, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import element_of, source_of


def with_cheaper_convolutions(model: Model) -> Model:
    """Takes a model in fp32, and gives one that computes the same."""
    editor = Editor(Draft.of(model))
    for source, layer in list(editor.draft.layers.items()):
        if isinstance(layer, Conv1d):
            _merge_pointwise(editor, source, layer)
        elif isinstance(layer, Conv2d):
            _keep_partial_sums(editor, source, layer)
    return editor.draft.model(model.sample_rate, model.lag)


def _is_bare_product(layer: Conv2d) -> bool:
    return layer.activation == "none" and "bias" not in layer.tensors


def _merge_pointwise(editor: Editor, source: int, layer: Conv1d) -> None:
    """Merges a pointwise convolution into the one before it, if that takes fewer multiplications."""
    reads, mixing = editor.draft.reads[source], layer.tensors["weights"].values
    origin, first = int(source_of(reads[0])), maker(editor.draft, reads)
    if not isinstance(first, Conv2d) or not _is_bare_product(first) or list(editor.readers(origin)) != [source]:
        return
    weights = first.tensors["weights"].values
    is_pointwise = mixing.shape[1:] == (1, len(weights)) and layer.stride == 1
    if not is_pointwise or layer.pad_before or layer.pad_after or not np.array_equal(reads, editor.labels(origin)):
        return
    grouped = weights.reshape(first.groups, -1, *weights.shape[1:]).astype(np.float64)
    merged = np.einsum("ogm,gmyxc->oyxgc", mixing.reshape(len(mixing), first.groups, -1), grouped)
    if merged.size < weights.size + mixing.size:
        tensors = {**layer.tensors, "weights": Tensor(merged.reshape(*merged.shape[:3], -1).astype(np.float32))}
        fields = {"size": first.size, "stride": first.stride, "dilation": first.dilation}
        result = editor.draft.add(
            Conv2d,
            editor.draft.reads[origin],
            layer.output.size,
            tensors=tensors,
            activation=layer.activation,
            **fields,
        )
        editor.remove(source, result)


def _keep_partial_sums(editor: Editor, source: int, layer: Conv2d) -> None:
    """Turns a convolution over the latest steps into its transposed form, if that has less state.

    Each step's input then meets all taps at once, and the session keeps the sums of the coming steps, not the inputs.
    """
    draft, weights = editor.draft, layer.tensors["weights"].values
    reads, (outputs, taps, *rest) = draft.reads[source], weights.shape
    context = maker(draft, reads)
    if not isinstance(context, Context) or "fresh" in context.tensors or not _is_bare_product(layer):
        return
    step = context.input.size
    if layer.rows > 1 or layer.size[0] != taps or context.output.size != taps * step or layer.output.size >= step:
        return
    places = element_of(reads).reshape(taps, -1) - step * np.arange(taps)[:, None]
    if (places != places[0]).any():
        return
    products = draft.add(
        Conv2d,
        draft.reads[int(source_of(reads[0]))][places[0]],
        taps * layer.output.size,
        tensors={"weights": Tensor(weights.reshape(outputs * taps, 1, *rest))},
        size=(1, layer.size[1]),
        stride=layer.stride,
        dilation=layer.dilation,
        groups=layer.groups,
    )
    # The last tap belongs to this step's output, and the first to the output furthest ahead.
    editor.remove(source, draft.add(OverlapAdd, products.reshape(-1, taps).T[::-1], layer.output.size))
