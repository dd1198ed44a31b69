"""A file's integer arithmetic is exact, or its step fails."""

import numpy as np
import pytest

from onnx_graphs import graph
from qlstm import reference
from qlstm.convert import Options
from qlstm.convert.core.importer import import_source
from qlstm.convert.formats.onnx import parse
from qlstm.engine import Pipeline
from qlstm.errors import InvalidInput, InvalidModel

LIMIT = 2**24


def read(body, inputs, outputs="y", states=None, **constants):
    return import_source(parse(graph(body, inputs, outputs, **constants)), Options(states=states or {}))


@pytest.mark.exactness
def test_a_counter_is_exact_until_its_step_fails(each_device):
    body = "next = Add(count, hop) rest = Mod(next, rate) real = Cast<to = 1>(rest) y = Add(x, real)"
    inputs, hop = "float[1, 1] x, int64[1, 1] count", 100_001
    data = parse(graph(body, inputs, "y, next", hop=[hop], rate=[44100]))
    data.proto.graph.output[1].type.tensor_type.elem_type = data.proto.graph.input[1].type.tensor_type.elem_type
    model, notes = import_source(data, Options(states={"count": "next"}))
    assert "2^24" in notes[-1]
    steps = LIMIT // hop
    pipeline, states = Pipeline(each_device, model, 4, precompile=False), model.fresh_state()[None].copy()
    output = pipeline.infer(np.zeros((1, steps, 1), np.float32), states)
    assert output.ravel().tolist() == (hop * np.arange(1, steps + 1) % 44100).tolist()
    with pytest.raises(InvalidInput, match=r"2\^24"):
        pipeline.infer(np.zeros((1, 1, 1), np.float32), states)


@pytest.mark.exactness
def test_a_comparison_does_not_hide_an_integer_that_is_too_large(device):
    body = "square = Mul(x, x) rest = Mod(square, two) odd = Equal(rest, one) y = Cast<to = 1>(odd)"
    pipeline = Pipeline(device, read(body, "int64[1, 1] x", two=[2], one=[1]).model, 4, precompile=False)
    assert pipeline.infer(np.float32([[[4095], [-4094]]])).ravel().tolist() == [1, 0]
    with pytest.raises(InvalidInput, match=r"2\^24"):
        pipeline.infer(np.float32([[[-4097]]]))


@pytest.mark.parametrize(
    ("node", "large"),
    [
        ("Mod(x, two)", LIMIT + 1),
        ("ReduceSum(x)", LIMIT // 2),
        ("ReduceProd(x)", 4097),
        ("MatMul(x, column)", LIMIT // 4),
    ],
)
def test_large_inputs_and_results_give_no_number(node, large):
    model = read(f"n = {node} y = Cast<to = 1>(n)", "int64[1, 2] x", two=[2], column=[[3], [1]]).model
    output = reference.run(model, np.float32([[[5, 6], [large, large]]]))[0]
    assert np.isfinite(output[0]).all() and np.isnan(output[1]).all()


def test_a_running_sum_over_time_is_checked():
    body = "n = Cast<to = 7>(x) total = CumSum(n, axis) y = Cast<to = 1>(total)"
    model = read(body, "float[T, 1, 1] x", axis=0).model
    output = reference.run(model, np.float32([[[LIMIT - 2], [1], [1]]]))
    np.testing.assert_array_equal(output.ravel(), [LIMIT - 2, LIMIT - 1, np.nan])


@pytest.mark.parametrize(("constant", "message"), [(LIMIT + 1, "the integer 16777217"), (2 * LIMIT, r"2\^24 or more")])
def test_a_file_that_starts_beyond_the_limit_is_refused(constant, message):
    with pytest.raises(InvalidModel, match=message):
        read("n = Add(x, large) y = Cast<to = 1>(n)", "int64[1, 2] x", large=[constant])


def test_float_arithmetic_gets_no_check_and_no_note():
    model, notes = read("y = Add(x, x)", "float[1, 2] x")
    assert (len(model.layers), notes) == (1, [])
