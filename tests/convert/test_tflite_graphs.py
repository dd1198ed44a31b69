"""Files that are more than a chain of layers, beside LiteRT. fixtures/tflite/make.py made the real exports."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.convert.formats.tflite_graph import SUPPORTED
from qlstm.errors import InvalidModel
from qlstm.model import Signal
from random_models import random_codes, random_float_lstm
from tflite_models import LAYOUTS, TfliteFile, input_shape, packed

EXPORTS = Path(__file__).parents[1] / "fixtures" / "tflite"
CODES = Signal(3, "int8", 0.02, -7)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def litert(path):
    """Calls the file's signature with its inputs by name. Variables last from call to call."""
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(str(path), experimental_op_resolver_type=plain).get_signature_runner()


def answer(run, x):
    (y,) = run(x=x).values()
    return y


def noise(rng, *shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def assert_close(found, expected, bound=1e-5):
    assert np.ptp(expected) > 4 * bound, "an output this flat would hide mistakes"
    np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=bound, atol=bound)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *((f"keras{version}_{kind}", 6) for version in (2, 3) for kind in ("lstm", "gru", "rnn")),
        *(("keras2_unrolled", 4), ("keras3_unrolled", 4), ("keras3_half", 6), ("keras3_causal", 6)),
        *(("keras2_open", 21), ("keras2_dilated", 21)),
    ],
)
def test_a_sequence_becomes_a_stream(rng, name, steps):
    path, x = EXPORTS / f"{name}.tflite", noise(rng, 1, steps, 3)
    model, expected = convert_file(path), answer(litert(path), x)
    found = reference.run(model, x)
    assert model.input.size == 3
    assert_close(found if expected.ndim == 3 else found[:, -1], expected)


@pytest.mark.parametrize(("name", "precision"), [("half", "fp16"), ("hybrid", "int8-weights"), ("unrolled", "fp32")])
def test_a_cell_is_found_again_with_its_stored_weights(name, precision):
    first = convert_file(EXPORTS / f"keras3_{name}.tflite").layers[0]
    assert (first.kind, first.precision) == ("lstm", precision)


def test_a_hybrid_loop(rng):
    path, x = EXPORTS / "keras3_hybrid.tflite", noise(rng, 1, 6, 16)
    assert_close(reference.run(convert_file(path), x), answer(litert(path), x), 0.01)  # LiteRT rounds activations too


def test_token_ids(rng):
    path, x = EXPORTS / "keras3_tokens.tflite", rng.integers(9, size=(1, 6), dtype=np.int32)
    model = convert_file(path)
    assert model.vocabulary == 9
    assert_close(reference.run(model, x[..., None]), answer(litert(path), x))


def test_a_loop_in_both_directions_takes_its_whole_sequence_as_a_step(rng):
    path, x = EXPORTS / "keras3_both_ways.tflite", noise(rng, 1, 6, 3)
    assert_close(reference.run(convert_file(path), x.reshape(1, 1, -1)), answer(litert(path), x))


@pytest.mark.parametrize(
    ("name", "rank", "bound"),
    [("stateful", 3, 1e-5), ("stateful_lstm", 3, 1e-5), ("streamed", 4, 1e-5), ("streamed_int8", 4, 1.01 / 256)],
)
def test_variables_become_the_sessions_state(rng, name, rank, bound):
    path, x = EXPORTS / f"keras2_{name}.tflite", noise(rng, 1, 200, 3)
    model, run = convert_file(path), litert(path)
    expected = np.stack([answer(run, step.reshape(*[1] * (rank - 1), 3)) for step in x[0]])
    assert_close(model.decode(reference.run(model, x), real=True), expected, bound)


def test_a_variable_starts_from_its_first_value(tmp_path, rng):
    file = schema.ModelT.InitFromPackedBuf((EXPORTS / "keras2_streamed.tflite").read_bytes())
    for tensor in file.subgraphs[1].tensors:
        if tensor.type == schema.TensorType.FLOAT32:
            file.buffers[tensor.buffer].data = noise(rng, *tensor.shape).ravel().view(np.uint8)
    path, x = tmp_path / "model.tflite", noise(rng, 1, 6, 3)
    path.write_bytes(packed(file))
    run = litert(path)
    expected = np.stack([answer(run, step.reshape(1, 1, 1, 3)) for step in x[0]])
    assert_close(reference.run(convert_file(path), x), expected)


@pytest.mark.parametrize("name", ["elementwise", "moves", "windows", "spectrum"])
def test_operators_within_a_step(rng, name):
    model, run = convert_file(EXPORTS / f"{name}.tflite"), litert(EXPORTS / f"{name}.tflite")
    inputs = {name: noise(rng, *details["shape"]) for name, details in run.get_input_details().items()}
    step = np.concatenate([inputs.get(port.name, inputs["x"]).ravel() for port in model.inputs])
    found, expected = model.split_output(reference.run(model, step[None, None])), run(**inputs)
    for name, values in expected.items():
        assert_close(found[name if len(expected) > 1 else "output"], values)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fused_rnn(tmp_path, rng, layout):
    file, tanh = TfliteFile(input_shape(layout, 2, 6, 3), Signal(3)), schema.ActivationFunctionType.TANH
    inputs = [file.constant("weights", noise(rng, *shape)) for shape in ((4, 3), (4, 4), (4,))]
    inputs.append(file.signal([2, 4], Signal(4), variable=True))
    name, options = "RNN", schema.RNNOptionsT(tanh)
    if layout != "single_step":
        name, options = "UNIDIRECTIONAL_SEQUENCE_RNN", schema.SequenceRNNOptionsT(layout == "time_major", tanh)
    file.operator(name, file.signal([*file.shape[:-1], 4], Signal(4)), inputs, options)
    x = noise(rng, 2, 6, 3)
    assert_close(reference.run(convert_file(file.save(tmp_path)), x), file.run(x, layout))


def test_a_residual_around_a_fused_lstm(tmp_path, rng):
    file, x = TfliteFile([2, 6, 3], Signal(3)).lstm(random_float_lstm(rng, 3, 3)), noise(rng, 2, 6, 3)
    file.operator("ADD", file.signal(file.shape, Signal(3)), file.graph.inputs, schema.AddOptionsT())
    assert_close(reference.run(convert_file(file.save(tmp_path)), x), file.run(x))


@pytest.mark.parametrize("shape", [[1, 18], [1, 6, 3, 1], [1, 1, 6, 3]])
def test_a_step_is_what_the_first_fused_layer_reads(tmp_path, rng, shape):
    file, x = TfliteFile(shape, Signal(3)).reshape([1, 6, 3]).lstm(random_float_lstm(rng, 3, 4)), noise(rng, 1, 6, 3)
    assert_close(reference.run(convert_file(file.save(tmp_path)), x), file.run(x.reshape(shape)))


def rare_operators(file, rng):
    """Adds those that the real exports do not happen to hold, each on the result of the one before."""

    def add(name, *inputs, shape=(4, 3), dtype="float32", options=None):
        first, *rest = (each if isinstance(each, int) else file.constant("constant", each) for each in inputs)
        file.end = first
        return file.operator(name, file.tensor(name, shape, dtype), rest, options).end

    x = add("PRELU", add("RELU_N1_TO_1", file.end), noise(rng, 3))
    x = add("DYNAMIC_UPDATE_SLICE", x, add("RELU_0_TO_1", x), np.int32([0, 0]))
    x = add("DYNAMIC_UPDATE_SLICE", x, noise(rng, 2, 1), np.int32([3, 1]))  # The start is moved back to fit.
    x = add("SELECT", np.array([True, False, True, True]), x, add("NEG", file.graph.inputs[0]))
    x = add("EXPAND_DIMS", x, np.int32([1]), shape=(4, 1, 3))
    x = add("SQUEEZE", x, options=schema.SqueezeOptionsT(squeezeDims=[1]))
    shape = add("SHAPE", x, shape=[2], dtype="int32", options=schema.ShapeOptionsT(schema.TensorType.INT32))
    ids = add("RANGE", *(np.array(bound, np.int32) for bound in (6, -1, -2)), shape=[4], dtype="int32")
    terms = add("FILL", shape, np.array(0.5, np.float32)), add("EMBEDDING_LOOKUP", ids, noise(rng, 7, 3))
    x = add("ADD_N", x, add("ZEROS_LIKE", x), *terms)
    add("FULLY_CONNECTED", x, x, noise(rng, 4), shape=(4, 4), options=schema.FullyConnectedOptionsT())
    return file


def test_rare_operators(tmp_path, rng):
    file, x = rare_operators(TfliteFile([4, 3], Signal(3)), rng), 2 * noise(rng, 4, 3)
    assert_close(reference.run(convert_file(file.save(tmp_path)), x.reshape(1, 1, -1)), file.run(x))


def int8_operands(file, rng, name):
    """The inputs after the first, the options, and the output's shape and type."""
    other, same = dataclasses.replace(CODES, scale=0.047, zero_point=11), file.shape
    if "CONV" in name:
        shape, scales = (3, 2, 3, 3) if name == "CONV_2D" else (1, 2, 3, 3), rng.uniform(0.002, 0.004, 3)
        weights = file.constant("weights", rng.integers(-127, 128, shape, np.int8), scales)
        file.named("weights").quantization.quantizedDimension = 0 if name == "CONV_2D" else 3
        bias = file.constant("bias", rng.integers(-999, 999, 3, np.int32), scales * CODES.scale)
        kind = schema.Conv2DOptionsT if name == "CONV_2D" else schema.DepthwiseConv2DOptionsT
        return [weights, bias], kind(strideW=1, strideH=1, fusedActivationFunction=1), same, other
    if "POOL" in name:
        return [], schema.Pool2DOptionsT(strideW=1, strideH=1, filterWidth=2, filterHeight=3), same, CODES
    if name == "MEAN":
        return [file.constant("axes", np.int32([2]))], schema.ReducerOptionsT(), [1, 8, 3], other
    options = {"ADD": schema.AddOptionsT(), "SUB": schema.SubOptionsT(), "MUL": schema.MulOptionsT()}
    if name in options:
        return [file.constant("other", random_codes(rng, same), 0.013)], options[name], same, other
    return [], schema.LeakyReluOptionsT(0.3) if name == "LEAKY_RELU" else None, same, other


@pytest.mark.parametrize(
    "name",
    [
        *("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN"),
        *("ADD", "SUB", "MUL", "LEAKY_RELU", "HARD_SWISH"),
    ],
)
def test_an_int8_operator_with_no_integer_layer_is_within_one_code(tmp_path, rng, name):
    file = TfliteFile([1, 8, 9, 3], CODES)
    inputs, options, shape, output = int8_operands(file, rng, name)
    model = convert_file(file.operator(name, file.signal(shape, output), inputs, options).save(tmp_path))
    x = random_codes(rng, (40, 1, 8, 9, 3))
    expected, found = np.stack([file.run(each) for each in x]), reference.run(model, x.reshape(40, 1, -1))
    assert found.dtype == np.int8 and len(np.unique(expected)) > 20
    assert np.abs(found.reshape(expected.shape).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("name", ["keras3_rnn", "keras2_streamed_int8"])
@pytest.mark.slow
def test_random_damage_gives_no_other_error(tmp_path, rng, name):
    data, path, refused = np.fromfile(EXPORTS / f"{name}.tflite", np.uint8), tmp_path / "damaged.tflite", 0
    for _ in range(50):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=3)] = rng.choice([0, 1, 255, rng.integers(256)], 3)
        damaged.tofile(path)
        try:
            convert_file(path)
        except InvalidModel:
            refused += 1
    assert refused > 10


def test_dtln_with_unrolled_cells_and_explicit_state(shared):
    folder = shared / "models" / "dtln"
    model, expected = convert_file(folder / "model_1.tflite"), np.load(folder / "expected.npz")
    assert [layer.kind for layer in model.layers[:2]] == ["lstm", "lstm"]
    assert np.abs(reference.run(model, expected["x"][None])[0] - expected["y"]).max() <= 1e-4


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    assert [name for name in sorted(SUPPORTED) if f"`{name}`" not in manual] == []
