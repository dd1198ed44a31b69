"""`convert_file` on .tflite files: what it carries over, and what it refuses."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.errors import InvalidModel
from qlstm.model import Model, Signal, Tensor, bundle_bytes
from random_models import random_codes, random_integer_dense, random_integer_lstm
from tflite_models import TfliteFile

BATCH, STEPS, INPUTS, CELLS = 2, 6, 5, 7
PROBABILITY = Signal(CELLS, "int8", 1 / 256, -128)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def lstm(rng):
    return random_integer_lstm(rng, INPUTS, CELLS)


@pytest.fixture
def file(lstm):
    return TfliteFile([BATCH, STEPS, INPUTS], lstm.input).lstm(lstm)


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b)


def convert_beside_litert(file, folder, rng, tolerance=0):
    model = convert_file(file.save(folder))
    input = random_codes(rng, file.graph.tensors[0].shape, model.input.dtype)
    assert difference(reference.run(model, input), file.run(input)).max() <= tolerance
    return model


@pytest.mark.parametrize("activation", ["none", "relu", "relu6"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_dense(tmp_path, rng, activation, per_channel, bias):
    layer = random_integer_dense(rng, Signal(33, "int8", 0.06, 9), 21, activation)
    tensors = {name: tensor for name, tensor in layer.tensors.items() if bias or name == "weights"}
    if not per_channel:
        tensors["weights"] = Tensor(tensors["weights"].values, 0.0015)
    layer = dataclasses.replace(layer, tensors=tensors, output=Signal(21, "int8", 0.07, -20))
    model = convert_beside_litert(TfliteFile([4, 30, 33], layer.input).dense(layer), tmp_path, rng, tolerance=1)
    assert bundle_bytes(model) == bundle_bytes(Model([layer]))


@pytest.mark.parametrize(
    ("name", "output", "options"),
    [
        ("RELU", Signal(CELLS, "int8", 0.03, -128), None),
        ("RELU6", Signal(CELLS, "int8", 0.03, -128), None),
        ("LOGISTIC", PROBABILITY, None),
        ("TANH", Signal(CELLS, "int8", 1 / 128, 0), None),
        ("QUANTIZE", Signal(CELLS, "uint8", 0.09, 100), None),
        ("SOFTMAX", PROBABILITY, schema.SoftmaxOptionsT(beta=0.5)),
    ],
)
def test_activations(tmp_path, rng, name, output, options):
    file = TfliteFile([4, 100, CELLS], Signal(CELLS, "int8", 0.06, -3)).elementwise(name, output, options)
    convert_beside_litert(file, tmp_path, rng, tolerance=1)


def test_float_ends_fall_away(tmp_path, rng, lstm):
    file = TfliteFile([BATCH, STEPS, INPUTS], Signal(INPUTS)).elementwise("QUANTIZE", lstm.input)
    model = convert_file(file.lstm(lstm).elementwise("DEQUANTIZE", Signal(CELLS)).save(tmp_path))
    assert [layer.kind for layer in model.layers] == ["lstm"]
    real = rng.normal(0, 0.6, (BATCH, STEPS, INPUTS)).astype(np.float32)
    np.testing.assert_allclose(model.decode(reference.run(model, real), real=True), file.run(real), atol=1e-6)


def test_uint8_ends_keep_their_type(tmp_path, rng, lstm):
    def unsigned(signal):
        return dataclasses.replace(signal, dtype="uint8", zero_point=signal.zero_point + 128)

    file = TfliteFile([BATCH, STEPS, INPUTS], unsigned(lstm.input)).elementwise("QUANTIZE", lstm.input)
    model = convert_beside_litert(file.lstm(lstm).elementwise("QUANTIZE", unsigned(lstm.output)), tmp_path, rng)
    assert (model.input.dtype, model.output.dtype) == ("uint8", "uint8")


def test_reshapes_and_transposes_that_keep_the_steps(tmp_path, rng, lstm, file):
    second = random_integer_lstm(rng, CELLS, 4, input=lstm.output)
    file.reshape([BATCH * STEPS, CELLS]).reshape([BATCH, STEPS, CELLS]).transpose([1, 0, 2])
    file.lstm(second, "time_major").transpose([1, 0, 2])
    assert len(convert_beside_litert(file, tmp_path, rng).layers) == 2


def test_values_stored_after_the_flatbuffer(tmp_path, lstm, file):
    buffer, offset = file.model.buffers[1], 1 << 14
    values = buffer.data.tobytes()
    buffer.data, buffer.offset, buffer.size = None, offset, len(values)
    (tmp_path / "model.tflite").write_bytes(file.to_bytes().ljust(offset, b"\0") + values)
    assert bundle_bytes(convert_file(tmp_path / "model.tflite")) == bundle_bytes(Model([lstm]))


def test_the_suffix_in_any_letter_case(tmp_path, lstm, file):
    assert bundle_bytes(convert_file(file.save(tmp_path, "MODEL.TFLite"))) == bundle_bytes(Model([lstm]))
    with pytest.raises(InvalidModel, match=r"model\.pt: found a \.pt file; expected .*\.tflite.*torch\.onnx\.export"):
        convert_file(file.save(tmp_path, "model.pt"))


def assert_refused(file, folder, message):
    with pytest.raises(InvalidModel, match=message):
        convert_file(file.save(folder))


def operator(file):
    return file.graph.operators[0]


def quantization(name):
    return lambda file: file.named(name).quantization


def tensor(name):
    return lambda file: file.named(name)


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (lambda f: f.model, "version", 2, "schema version is 2"),
        (lambda f: f.model.operatorCodes[0], "builtinCode", 9000, "unsupported operators: BuiltinOperator 9000"),
        (lambda f: f.model.buffers[1], "data", np.zeros(3, np.uint8), "has 3 bytes; expected 35"),
        (lambda f: f.graph, "inputs", [], "no input or no output"),
        (lambda f: f.model, "signatureDefs", [schema.SignatureDefT()] * 2, "2 signatures.*a file of its own"),
        (lambda f: f.graph, "outputs", [500], "damaged: it refers to tensor 500"),
        (lambda f: operator(f).builtinOptions, "fusedActivationFunction", 1, "is RELU; expected TANH"),
        (lambda f: operator(f).builtinOptions, "diagonalRecurrentTensors", True, "DiagonalRecurrentTensors"),
        (lambda f: operator(f).builtinOptions, "cellClip", -1, "cell_clip is -1"),
        (operator, "intermediates", [0] * 12, "12 intermediate tensors"),
        (operator, "builtinOptionsType", schema.BuiltinOptions.AddOptions, "damaged: the options"),
        (tensor("signal0"), "type", schema.TensorType.FLOAT32, "output state is .*int8.*expected float32"),
        (tensor("signal0"), "type", schema.TensorType.INT16, "int16.*expected int8"),
        (tensor("signal0"), "quantization", None, "0 scales"),
        (tensor("signal0"), "shape", [2, 0, 5], "expected sizes of 1 or more"),
        (tensor("cell_state"), "isVariable", False, "cell state.*expected a variable"),
        (tensor("cell_state"), "buffer", 1, "starts at zero"),
        (tensor("cell_bias"), "buffer", 0, "'cell_bias'.*expected a constant"),
        (tensor("input_to_cell_weights"), "sparsity", schema.SparsityParametersT(), "sparse"),
        (tensor("input_to_cell_weights"), "type", schema.TensorType.INT4, "stored as int4"),
        (quantization("input_to_cell_weights"), "zeroPoint", [3], "input_to_cell_weights.*zero point other than 0"),
        (quantization("input_to_cell_weights"), "scale", [0.1] * CELLS, "input_to_cell_weights has 7 scales"),
        (quantization("cell_state"), "scale", [0.0007], "expected a power of two"),
        (quantization("cell_state"), "zeroPoint", [1], "cell state has zero point 1"),
        (quantization("output_state"), "scale", [0.5], "expected the same as the output state"),
    ],
)
def test_refuses_a_field(tmp_path, file, part, field, value, message):
    setattr(part(file), field, value)
    assert_refused(file, tmp_path, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SVDF", r"unsupported operators: SVDF. .*saved as \.keras"),
        ("BIDIRECTIONAL_SEQUENCE_LSTM", "cannot be streamed"),
        ("REVERSE_V2", "cannot be streamed"),
        ("WHILE", "operator 1 .WHILE.: the file is damaged"),
        ("CUSTOM", "CUSTOM 'FlexErf'"),
    ],
)
def test_refuses_an_operator(tmp_path, lstm, file, name, message):
    file.elementwise(name, lstm.output).model.operatorCodes[-1].customCode = "FlexErf"
    assert_refused(file, tmp_path, message)


def test_refuses_a_layer_over_some_of_the_steps(tmp_path, rng, lstm, file):
    dense = random_integer_dense(rng, dataclasses.replace(lstm.output, size=2 * CELLS), 3)
    assert_refused(
        file.reshape([BATCH * STEPS // 2, 2 * CELLS]).dense(dense), tmp_path, "neither one result for each step"
    )


def test_refuses_softmax_over_time(tmp_path, file):
    file.transpose([0, 2, 1]).elementwise("SOFTMAX", PROBABILITY, schema.SoftmaxOptionsT(beta=1))
    assert_refused(file, tmp_path, "softmax layer on .* rows in one step")


def test_refuses_lstms_that_disagree_about_time(tmp_path, rng, lstm, file):
    file.reshape([STEPS, BATCH, CELLS]).lstm(random_integer_lstm(rng, CELLS, 4, input=lstm.output), "time_major")
    assert_refused(file, tmp_path, "operator 2 .*SEQUENCE_LSTM")


def test_refuses_shared_state(tmp_path, rng, lstm, file):
    file.lstm(random_integer_lstm(rng, CELLS, CELLS, input=lstm.output))
    file.graph.operators[1].inputs[19] = operator(file).inputs[19]
    assert_refused(file, tmp_path, "shares the state")


def test_refuses_a_state_that_is_passed_in(tmp_path, file):
    file.graph.inputs.append(operator(file).inputs[18])
    assert_refused(file, tmp_path, "shares the state .*output_state")


def test_a_fused_activation_that_no_layer_has(tmp_path, rng, lstm, file):
    file.dense(random_integer_dense(rng, lstm.output, 3))
    options = file.graph.operators[1].builtinOptions
    options.fusedActivationFunction = schema.ActivationFunctionType.RELU_N1_TO_1
    convert_beside_litert(file, tmp_path, rng, tolerance=1)
    options.fusedActivationFunction = schema.ActivationFunctionType.SIGN_BIT
    assert_refused(file, tmp_path, "is SIGN_BIT; expected NONE, RELU")


def test_a_cut_file_is_refused_unless_all_of_the_model_is_left(tmp_path, lstm, file):
    data, path, whole = file.to_bytes(), tmp_path / "cut.tflite", []
    for length in range(0, len(data), 11):
        path.write_bytes(data[:length])
        try:
            whole.append(bundle_bytes(convert_file(path)))
        except InvalidModel as error:
            assert "cut.tflite" in str(error)
    assert len(whole) <= 1
    assert set(whole) <= {bundle_bytes(Model([lstm]))}


@pytest.mark.slow
def test_random_damage_gives_no_other_error(tmp_path, rng, lstm, file):
    file.transpose([1, 0, 2]).reshape([BATCH * STEPS, CELLS]).dense(random_integer_dense(rng, lstm.output, CELLS))
    file.elementwise("SOFTMAX", PROBABILITY, schema.SoftmaxOptionsT(beta=1))
    data, path, refused = np.frombuffer(file.to_bytes(), np.uint8), tmp_path / "damaged.tflite", 0
    for _ in range(500):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.choice([0, 1, 255, rng.integers(256)], 2)
        path.write_bytes(damaged.tobytes())
        try:
            convert_file(path)
        except InvalidModel:
            refused += 1
    assert refused > 100  # the format has no checksum, so a changed weight cannot be seen


@pytest.fixture(scope="module")
def dtln(shared):
    folder = shared / "models" / "dtln_int8"
    return convert_file(folder / "dtln_noise_suppression.tflite"), dict(np.load(folder / "expected.npz"))


def assert_dtln_matches(dtln, run):
    model, expected = dtln
    np.testing.assert_array_equal(run(Model(model.layers[:2]), expected["x"][None])[0], expected["lstm_out"])
    error = difference(run(model, expected["x"][None])[0], expected["y"])
    assert error.max() <= 3
    assert (error == 0).mean() >= 0.99


def test_dtln_on_the_reference(dtln):
    assert [layer.kind for layer in dtln[0].layers] == ["lstm", "lstm", "dense", "activation"]
    assert_dtln_matches(dtln, reference.run)


@pytest.mark.exactness
def test_dtln_on_the_kernels(dtln, each_device):
    from qlstm.engine import Pipeline

    def run(model, input):
        with closing(Pipeline(each_device, model, rows=8, precompile=False)) as pipeline:
            return pipeline.infer(input)

    assert_dtln_matches(dtln, run)
