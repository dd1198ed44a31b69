"""Finds the layers after a product that only apply a function to each of its results, such as x * sigmoid(x - 1).

The product's kernel can apply that itself, which saves a launch and a pass through memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qlstm.engine.source import Define, Defines, literal
from qlstm.model import OPERATORS, Array, FloatActivation, Layer, Map, Model
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, constant_of, labels_of, source_of

_MOST_LAYERS = 6  # An operand's text is repeated for each use, so the function's text grows quickly.
_FUSED_ONLY = {"ExactInteger", "RoundToHalf"}  # These call functions of kernels/fused_points.cl.


class Activation(NamedTuple):
    last: int  # The index of its last layer. It takes the place of all from the product on.
    defines: Defines


def operator_macros(names: Iterable[str]) -> dict[str, Define]:
    return {f"APPLY_{name}({', '.join(OPERATORS[name].operands)})": f"({OPERATORS[name].expression})" for name in names}


def _operator(layer: Layer) -> str | None:
    if isinstance(layer, FloatActivation) and layer.function in ("sigmoid", "tanh", "relu"):
        return layer.function.capitalize()
    return layer.function if isinstance(layer, Map) and layer.function not in _FUSED_ONLY else None


def activation_after(model: Model, product: int) -> Activation | None:
    """The most layers that follow this one, if nothing else needs what they pass to each other."""
    size, wires = model.layers[product].output.size, model.wiring.reads
    texts, operators, found = {FIRST_LAYER + product: "(x)"}, set(), None

    def text_of(labels: Array) -> str | None:
        source = int(source_of(labels[0]))
        if source == CONSTANT:
            is_one_number = labels.min() == labels.max() and np.isfinite(constant_of(labels[:1])[0])
            return literal(float(constant_of(labels[:1])[0])) if is_one_number else None
        return texts.get(source) if np.array_equal(labels, labels_of(source, size)) else None

    for index, layer in enumerate(model.layers[product + 1 : product + 1 + _MOST_LAYERS], product + 1):
        name = _operator(layer)
        if not name or layer.output.size != size:
            break
        operands = [text for labels in wires[index].labels.reshape(size, -1).T if (text := text_of(labels))]
        if len(operands) * size != wires[index].size:
            break
        others = [*wires[: product + 1], *wires[index + 1 :], model.wiring.result]
        is_closed = not any(source in texts for wire in others for source in wire.sources)
        texts[FIRST_LAYER + index] = text = f"APPLY_{name}({', '.join(operands)})"
        operators.add(name)
        if is_closed:
            found = Activation(index, {**operator_macros(operators), "THEN_APPLY(x)": text})
    return found
