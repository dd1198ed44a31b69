"""The kernels' sigmoid, tanh and layer norm on their own: the conformance vectors, and every int16 input."""

from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

from qlstm.engine.integer_lstm import integer_arithmetic
from qlstm.engine.source import program_source
from qlstm.model import fixedpoint
from random_models import random_integer_lstm
from vector_cases import array, load_cases

pytestmark = pytest.mark.exactness


def run_primitive(device, tensors, params):
    cell_scale = 2.0 ** (params.get("integer_bits", 3) - 15)
    layer = random_integer_lstm(np.random.default_rng(0), 1, 1, cell_scale=cell_scale)
    arithmetic = integer_arithmetic(device, layer)
    x = np.atleast_2d(tensors["x"])
    cells, stride = x.shape[1], x.shape[1] + -x.shape[1] % device.family.lanes
    defines = {
        **arithmetic.defines,
        **arithmetic.scaling,
        **device.family.tile_defines(slots=1, warps=1),
        **{"INPUT_GATE": 0, "FORGET_GATE": 1, "CELL_GATE": 2, "CIFG": False, "LAYER_NORM": True},
        **{"CELLS": cells, "STRIDE": stride, "PRIMITIVE": f"of_{params['op']}"},
    }
    if params["op"] == "layer_norm":
        defines["NORM_MULTIPLIERS"] = [fixedpoint.Multiplier(params["multiplier"], params["exponent"] + 12)] * 4
        defines["VARIANCE_FLOORS"] = [params["variance_floor"]] * 4
    source = program_source(["tile", "integer_math", "integer_curves", "integer_lstm_math"], defines)
    program = device.program(source + (Path(__file__).parents[1] / "support/primitives.cl").read_text())

    def padded(values):
        return np.pad(np.atleast_2d(values).astype(np.int32), [(0, 0), (0, stride - cells)])

    inputs = [arithmetic.tables, padded(x), *(padded(tensors.get(name, x[0])) for name in ("weights", "bias"))]
    buffers = [device.constant(values) for values in inputs]
    queue, result = device.queue(), padded(x)
    output = device.buffer(queue, result.nbytes)
    cl.Kernel(program, "primitives")(queue, (len(x),), (1,), *buffers, output)
    cl.enqueue_copy(queue, result, output)
    return result[:, :cells].reshape(tensors["x"].shape)


def test_primitive_vectors_on_the_kernels(shared, each_device):
    for case in load_cases(shared, "primitive"):
        tensors = {name: array(entry) for name, entry in case["tensors"].items()}
        output = run_primitive(each_device, tensors, case["params"])
        np.testing.assert_array_equal(output, array(case["expected"]["output"]), err_msg=case["name"])


@pytest.mark.parametrize(("op", "bits"), [("sigmoid", 3), *(("tanh", bits) for bits in range(7))])
def test_every_input_of_an_activation(each_device, op, bits):
    x = np.arange(-32768, 32768).reshape(256, 256)
    expected = fixedpoint.sigmoid(x) if op == "sigmoid" else fixedpoint.tanh(x, bits)
    np.testing.assert_array_equal(run_primitive(each_device, {"x": x}, {"op": op, "integer_bits": bits}), expected)
