"""Float, hybrid and mixed .tflite files, and heads that read the last step or all steps, beside LiteRT."""

import dataclasses
import itertools
from contextlib import closing

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.engine import Pipeline
from qlstm.errors import InvalidModel
from qlstm.model import FloatDense, Signal, Tensor
from random_models import (
    random_codes,
    random_float_lstm,
    random_integer_dense,
    random_integer_lstm,
    random_matrix,
    random_vector,
)
from tflite_models import LAYOUTS, TfliteFile, input_shape

BATCH, STEPS, INPUTS, CELLS = 2, 6, 5, 8


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.fixture
def x(rng):
    return rng.normal(0, 1, (BATCH, STEPS, INPUTS)).astype(np.float32)


def float_file(layout="batch_major"):
    return TfliteFile(input_shape(layout, BATCH, STEPS, INPUTS), Signal(INPUTS))


@pytest.fixture
def file(rng):
    return float_file().lstm(random_float_lstm(rng, INPUTS, CELLS))


def dense(rng, inputs, outputs, precision="fp32", **params):
    tensors = {"weights": random_matrix(rng, (outputs, inputs), precision), "bias": random_vector(rng, outputs)}
    return FloatDense(input=Signal(inputs), output=Signal(outputs), tensors=tensors, **params)


def assert_close(found, expected, bound=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound, strict=True)


def kinds(model):
    return [layer.kind for layer in model.layers]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_lstm_option(tmp_path, rng, x, layout, precision):
    for cifg, peephole, layer_norm, outputs in itertools.product(*[[False, True]] * 3, [None, 3]):
        options = {"cifg": cifg, "peephole": peephole, "layer_norm": layer_norm, "precision": precision}
        clips = {"cell_clip": rng.choice([0, 0.6]), "projection_clip": rng.choice([0, 0.4])}
        activation = str(rng.choice(["tanh", "relu", "relu6"]))
        layer = random_float_lstm(rng, INPUTS, CELLS, outputs, activation=activation, **options, **clips)
        file = float_file(layout).lstm(layer, layout)
        model = convert_file(file.save(tmp_path))
        assert model.layers[0].precision == precision
        assert_close(reference.run(model, x), file.run(x, layout))


def per_tensor(tensor):
    scale = np.abs(tensor.values).max() / 127
    return Tensor(np.rint(tensor.values / scale).astype(np.int8), scale)


@pytest.mark.parametrize("options", [{}, {"outputs": 3, "peephole": True, "layer_norm": True, "cifg": True}])
def test_a_hybrid_lstm_keeps_its_int8_weights(tmp_path, rng, x, options):
    layer = random_float_lstm(rng, INPUTS, CELLS, **options)
    stored = {name: per_tensor(t) if "_to_" in name or t.values.ndim == 2 else t for name, t in layer.tensors.items()}
    hybrid = dataclasses.replace(layer)
    object.__setattr__(hybrid, "tensors", stored)  # LiteRT's peepholes are int8 too, which no layer of ours is
    file = float_file().lstm(hybrid)
    model = convert_file(file.save(tmp_path))
    assert model.layers[0].precision == "int8-weights"
    output = reference.run(model, x)
    assert_close(output, file.run(x), 0.03)  # LiteRT also rounds the activations to int8
    same_weights = dataclasses.replace(layer, tensors={name: Tensor(t.real()) for name, t in stored.items()})
    assert_close(output, float_file().lstm(same_weights).run(x))


def test_matrices_of_several_types_become_float32(tmp_path, rng, x):
    layer = random_float_lstm(rng, INPUTS, CELLS)
    half = Tensor(layer.tensors["input_to_cell_weights"].values.astype(np.float16))
    object.__setattr__(layer, "tensors", {**layer.tensors, "input_to_cell_weights": half})
    file = float_file().lstm(layer)
    model = convert_file(file.save(tmp_path))
    assert model.layers[0].precision == "fp32"
    assert_close(reference.run(model, x), file.run(x))


@pytest.mark.parametrize(
    ("precision", "hybrid", "bound"),
    [("fp32", False, 1e-5), ("fp16", False, 1e-5), ("int8-weights", False, 1e-5), ("int8-weights", True, 0.03)],
)
def test_dense(tmp_path, rng, x, precision, hybrid, bound):
    file = float_file().dense(dense(rng, INPUTS, 4, precision, activation="relu"), hybrid)
    model = convert_file(file.save(tmp_path))
    assert model.layers[0].precision == precision
    assert_close(reference.run(model, x), file.run(x), bound)


@pytest.mark.parametrize("name", ["RELU", "RELU6", "LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX"])
def test_activations(tmp_path, x, name):
    options = schema.SoftmaxOptionsT(beta=0.5) if name == "SOFTMAX" else None
    file = float_file().elementwise(name, Signal(INPUTS), options)
    assert_close(reference.run(convert_file(file.save(tmp_path)), 4 * x), file.run(4 * x))


def test_int8_and_float_layers_in_one_model(tmp_path, rng, x, file):
    integer = random_integer_lstm(rng, CELLS, CELLS)
    file.elementwise("QUANTIZE", integer.input).lstm(integer).elementwise("DEQUANTIZE", Signal(CELLS))
    model = convert_file(file.dense(dense(rng, CELLS, 3)).save(tmp_path))
    assert kinds(model) == ["lstm", "quantize", "lstm", "dequantize", "dense"]
    assert_close(reference.run(model, x), file.run(x))


@pytest.mark.parametrize("index", [-1, STEPS - 1])
@pytest.mark.parametrize("time_major", [False, True])
def test_a_head_on_the_last_step(tmp_path, rng, x, file, time_major, index):
    if time_major:
        file.transpose([1, 0, 2])
    model = convert_file(file.pick(0 if time_major else 1, index).dense(dense(rng, CELLS, 3)).save(tmp_path))
    assert kinds(model) == ["lstm", "dense"]
    assert_close(reference.run(model, x)[:, -1], file.run(x))


def test_a_float_head_on_all_steps(tmp_path, rng, x, file):
    file.reshape([BATCH, STEPS * CELLS]).dense(dense(rng, STEPS * CELLS, 3))
    model = convert_file(file.save(tmp_path))
    assert kinds(model) == ["lstm", "context", "dense"]
    assert_close(reference.run(model, x)[:, -1], file.run(x))


def test_an_int8_head_on_all_steps(tmp_path, rng):
    lstm = random_integer_lstm(rng, INPUTS, CELLS)
    head = random_integer_dense(rng, dataclasses.replace(lstm.output, size=STEPS * CELLS), 3)
    file = TfliteFile([BATCH, STEPS, INPUTS], lstm.input).lstm(lstm).reshape([BATCH, STEPS * CELLS]).dense(head)
    codes = random_codes(rng, (BATCH, STEPS, INPUTS))
    output = reference.run(convert_file(file.save(tmp_path)), codes)[:, -1]
    assert np.abs(output.astype(int) - file.run(codes)).max() <= 1


def assert_refused(file, folder, message):
    with pytest.raises(InvalidModel, match=message):
        convert_file(file.save(folder))


@pytest.mark.parametrize(("axis", "index"), [(1, 0), (1, -2), (0, -1)])
def test_refuses_any_other_slice(tmp_path, file, axis, index):
    assert_refused(file.pick(axis, index), tmp_path, "neither one result for each step|on 2 rows in one step")


def test_one_of_an_lstms_outputs(tmp_path, x, file):
    file.pick(2, -1)
    assert_close(reference.run(convert_file(file.save(tmp_path)), x)[..., 0], file.run(x))


def test_refuses_an_lstm_after_the_last_step(tmp_path, rng, file):
    file.pick(1, -1).lstm(random_float_lstm(rng, CELLS, 3), "single_step")
    assert_refused(file, tmp_path, "operator 2 .LSTM.*one position for each step")


def test_refuses_a_flatten_that_mixes_streams(tmp_path, rng, file):
    file.transpose([1, 0, 2]).reshape([BATCH, STEPS * CELLS]).dense(dense(rng, STEPS * CELLS, 3))
    assert_refused(file, tmp_path, "neither one result for each step")


def test_refuses_a_state_that_does_not_start_at_zero(tmp_path, rng):
    file = float_file().lstm(random_float_lstm(rng, INPUTS, CELLS, precision="fp16"))
    file.model.buffers[file.named("zeros").buffer].data = np.ones(BATCH * CELLS, np.float16).view(np.uint8)
    assert_refused(file, tmp_path, "output state")


@pytest.mark.slow
def test_random_damage_gives_no_other_error(tmp_path, rng):
    file = float_file().lstm(random_float_lstm(rng, INPUTS, 2, precision="fp16"))
    file.pick(1, -1).dense(dense(rng, 2, 3, "int8-weights"))
    data, path, refused = np.frombuffer(file.to_bytes(), np.uint8), tmp_path / "damaged.tflite", 0
    for _ in range(300):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.choice([0, 1, 255, rng.integers(256)], 2)
        path.write_bytes(damaged.tobytes())
        try:
            convert_file(path)
        except InvalidModel:
            refused += 1
    assert refused > 60


@pytest.fixture(scope="module", params=["trained_lstm", "trained_lstm_int8"])
def mnist(shared, request):
    folder = shared / "models" / "mnist"
    expected = np.load(folder / "expected.npz")
    return convert_file(folder / f"{request.param}.tflite"), *(expected[f"{request.param}_{v}"] for v in "xy")


def assert_reads_the_digits(output, expected):
    assert output[:, -1].argmax(axis=1).tolist() == list(range(10))
    assert np.abs(output[:, -1].astype(float) - expected).max() <= (1 if expected.dtype == np.int8 else 1e-5)


def test_mnist_on_the_reference(mnist):
    model, images, expected = mnist
    assert_reads_the_digits(reference.run(model, images), expected)


@pytest.mark.exactness
def test_mnist_on_the_kernels(mnist, device):
    model, images, expected = mnist
    with closing(Pipeline(device, model, rows=16, precompile=False)) as pipeline:
        assert_reads_the_digits(pipeline.infer(images), expected)
