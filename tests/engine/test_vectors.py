"""The conformance vectors, on the reference and on the kernels. The integer ones match to the bit."""

import numpy as np
import pytest

import qlstm
from qlstm import reference
from qlstm.model import fixedpoint
from qlstm.reference.layer_norm import layer_norm
from vector_cases import array, float_lstm, gemm_spec, integer_lstm, load_cases

# The largest error allowed in the output or the cell, by the type of the matrices. The float16 bound leaves room for
# tensor cores, which round the activations to float16 too.
FLOAT_BOUNDS = {"float32": 1e-5, "float16": 1e-3}


def assert_same(found, entry, case):
    np.testing.assert_array_equal(found, array(entry), err_msg=case["name"], strict=True)


def assert_lstm_results(case, output, cell_state):
    """`output` is [T, B, O]."""
    expected = {"output": case["canonical_output"]} if case.get("known_deviation") else case["expected"]
    assert_same(output, expected["output"], case)
    if "cell_state" in expected:
        assert_same(cell_state, expected["cell_state"], case)


def initial_state(case):
    return {name: array(entry) for name, entry in case["initial_state"].items()}


def test_lstm_vectors_on_the_reference(shared):
    for case in load_cases(shared, "qlstm"):
        output, state = reference.run_layer(
            integer_lstm(case), array(case["inputs"]).swapaxes(0, 1), initial_state(case)
        )
        assert_lstm_results(case, output.swapaxes(0, 1), state["cell_state"])


@pytest.mark.exactness
@pytest.mark.slow
def test_lstm_vectors_on_the_kernels(shared, each_device):
    for case in load_cases(shared, "qlstm"):
        state = initial_state(case)
        layer = qlstm.LstmLayer(integer_lstm(case), each_device)
        cell_state, output_state, output = layer(array(case["inputs"]), state["cell_state"], state["output_state"])
        assert_lstm_results(case, output, cell_state)
        np.testing.assert_array_equal(output_state, output[-1], err_msg=case["name"])


def assert_float_results(case, matrix_dtype, **results):
    for name, entry in case["expected"].items():
        bound = FLOAT_BOUNDS[matrix_dtype]
        np.testing.assert_allclose(results[name], array(entry), rtol=0, atol=bound, err_msg=case["name"], strict=True)


@pytest.mark.parametrize("matrix_dtype", FLOAT_BOUNDS)
def test_float_lstm_vectors_on_the_reference(shared, matrix_dtype):
    for case in load_cases(shared, "lstm_float"):
        layer = float_lstm(case, matrix_dtype)
        output, state = reference.run_layer(layer, array(case["inputs"]).swapaxes(0, 1), initial_state(case))
        assert_float_results(case, matrix_dtype, output=output.swapaxes(0, 1), cell_state=state["cell_state"])


@pytest.mark.exactness
@pytest.mark.parametrize("matrix_dtype", FLOAT_BOUNDS)
@pytest.mark.slow
def test_float_lstm_vectors_on_the_kernels(shared, each_device, matrix_dtype):
    for case in load_cases(shared, "lstm_float"):
        layer = qlstm.LstmLayer(float_lstm(case, matrix_dtype), each_device)
        cell_state, _, output = layer(array(case["inputs"]), **initial_state(case))
        assert_float_results(case, matrix_dtype, output=output, cell_state=cell_state)


def test_gemm_vectors_on_the_reference(shared):
    for case in load_cases(shared, "gemmlowp"):
        assert_same(reference.gemm(gemm_spec(case), array(case["tensors"]["a"])), case["expected"]["output"], case)


@pytest.mark.exactness
def test_gemm_vectors_on_the_kernels(shared, each_device):
    for case in load_cases(shared, "gemmlowp"):
        gemm = qlstm.Gemm(gemm_spec(case), each_device)
        assert_same(gemm(array(case["tensors"]["a"])), case["expected"]["output"], case)


def run_primitive(tensors, params):
    if params["op"] == "layer_norm":
        multiplier = fixedpoint.Multiplier(params["multiplier"], params["exponent"])
        return layer_norm(tensors["x"], tensors["weights"], tensors["bias"], multiplier, params["variance_floor"])
    if params["op"] == "tanh":
        return fixedpoint.tanh(tensors["x"], params["integer_bits"])
    assert params == {"op": "sigmoid", "integer_bits": 3}
    return fixedpoint.sigmoid(tensors["x"])


def test_primitive_vectors_on_the_reference(shared):
    for case in load_cases(shared, "primitive"):
        output = run_primitive({name: array(entry) for name, entry in case["tensors"].items()}, case["params"])
        assert_same(output.astype(np.int16), case["expected"]["output"], case)
