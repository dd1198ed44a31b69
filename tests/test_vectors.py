"""The conformance vectors, on the reference and on the kernels, to the bit."""

import numpy as np
import pytest

import qlstm
from qlstm import reference
from qlstm.model import fixedpoint
from qlstm.reference.layer_norm import layer_norm
from vector_cases import array, gemm_spec, integer_lstm, load_cases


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
def test_lstm_vectors_on_the_kernels(shared, each_device):
    for case in load_cases(shared, "qlstm"):
        state = initial_state(case)
        layer = qlstm.LstmLayer(integer_lstm(case), each_device)
        cell_state, output_state, output = layer(array(case["inputs"]), state["cell_state"], state["output_state"])
        assert_lstm_results(case, output, cell_state)
        np.testing.assert_array_equal(output_state, output[-1], err_msg=case["name"])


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
