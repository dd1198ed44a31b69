"""The 8-bit layers without state."""

import numpy as np

from qlstm.model import Array, IntegerActivation, IntegerDense, IntegerSoftmax
from qlstm.model.fixedpoint import rescale
from qlstm.model.integer_layers import SOFTMAX_BITS
from qlstm.reference.dispatch import State, compute
from qlstm.reference.matrix import gemm


@compute.register
def _dense(layer: IntegerDense, input: Array, state: State) -> tuple[Array, State]:
    return gemm(layer.gemm, input), state


@compute.register
def _activation(layer: IntegerActivation, input: Array, state: State) -> tuple[Array, State]:
    return layer.table[input.view(np.uint8)], state


@compute.register
def _softmax(layer: IntegerSoftmax, input: Array, state: State) -> tuple[Array, State]:
    codes = input.astype(np.int64)
    exponentials = layer.table[codes.max(axis=-1, keepdims=True) - codes].astype(np.int64)
    total = exponentials.sum(axis=-1, keepdims=True)
    probabilities = ((exponentials << SOFTMAX_BITS) + total // 2) // total
    output = rescale(probabilities, *layer.multiplier) + layer.output.zero_point
    return np.clip(output, *layer.output.code_range).astype(layer.output.dtype), state
