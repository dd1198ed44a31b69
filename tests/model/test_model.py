"""Bundles, and the messages that a wrong layer, bundle or input gets."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from qlstm import reference
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import (
    FixedPointStage,
    FloatStage,
    GemmSpec,
    IntegerActivation,
    IntegerSoftmax,
    IntegerStage,
    Model,
    Signal,
    Tensor,
    bundle_bytes,
    parse_bundle,
    read_bundle,
    write_bundle,
)
from qlstm.model.bundle import pack_bundle
from random_models import random_codes, random_integer_dense, random_integer_lstm


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    full = random_integer_lstm(rng, 5, 7, 3, peephole=True, layer_norm=True, cell_clip=2.5)
    cifg = random_integer_lstm(rng, 3, 4, cifg=True, input=full.output)
    dense = random_integer_dense(rng, cifg.output, 6, "relu6")
    tanh = IntegerActivation(input=dense.output, output=Signal(6, "int8", 1 / 128), function="tanh")
    return Model(
        [full, cifg, dense, tanh, IntegerSoftmax(input=tanh.output, output=Signal(6, "uint8", 1 / 256), beta=3)]
    )


def refused(message, error=InvalidModel):
    return pytest.raises(error, match=re.escape(message))


def test_a_bundle_round_trips(tmp_path, model):
    written = write_bundle(model, tmp_path / "new" / "tiny.v2.safetensors")
    bundle = read_bundle(tmp_path / "new" / "tiny.v2.safetensors")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["tiny.v2.safetensors"]
    assert (bundle.name, bundle.version) == ("tiny.v2", written.version)
    assert bundle_bytes(bundle.model) == bundle.data
    assert json.loads(json.dumps(bundle.model.describe())) == model.describe()
    input = random_codes(np.random.default_rng(1), (2, 9, 5))
    np.testing.assert_array_equal(reference.run(bundle.model, input), reference.run(model, input))


def test_the_version_follows_the_content_and_not_the_name(model):
    changed = Model([dataclasses.replace(model.layers[0], cell_clip=2.0), *model.layers[1:]])
    version = parse_bundle("a", bundle_bytes(model)).version
    assert parse_bundle("b", bundle_bytes(model)).version == version
    assert parse_bundle("a", bundle_bytes(changed)).version != version


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell_bias": None}, "cell_bias is missing; expected int32 [7]"),
        ({"input_gate_bias": None}, "input_gate_bias is missing"),
        ({"cell_to_output_weights": None}, "cell_to_output_weights is missing"),
        ({"cell_layer_norm_weights": None}, "cell_layer_norm_weights is missing"),
        ({"input_to_forget_weights": None}, "input_to_forget_weights is missing"),
        ({"projection_weights": None}, "no projection_weights; expected one for each of the 7 cells"),
        ({"cell_to_cell_weights": Tensor(np.ones(7, np.int16), 1)}, "found a tensor 'cell_to_cell_weights'"),
        ({"cell_bias": np.ones(7, np.int32)}, "cell_bias is a ndarray, not a Tensor"),
        ({"cell_bias": Tensor(np.ones(7, np.int64))}, "cell_bias is int64 [7]; expected int32 [7]"),
        ({"projection_weights": Tensor(np.ones((7, 3), np.int8), 1)}, "is int8 [7, 3]; expected int8 [3, 7]"),
        ({"projection_weights": Tensor(np.ones((3, 7), np.int8))}, "the scale of projection_weights is None"),
        ({"projection_weights": Tensor(np.ones((3, 7), np.int8), np.nan)}, "the scale of projection_weights is nan"),
        ({"projection_weights": Tensor(np.ones((3, 7), np.int8), np.ones(3))}, "has 3 scales; expected one"),
        ({"projection_bias": Tensor(np.full(3, 2**31 - 1, np.int32))}, "of projection_weights has 255 * sum|weights|"),
    ],
)
def test_a_wrong_lstm_tensor_is_named(model, changes, message):
    layer = model.layers[0]
    tensors = {name: tensor for name, tensor in (dict(layer.tensors) | changes).items() if tensor is not None}
    with refused(message):
        dataclasses.replace(layer, tensors=tensors)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (0, {"cell_scale": 2.0**-8}, "cell_scale is 2^-8; expected a power of two from 2^-15 to 2^-9"),
        (0, {"cell_scale": 2.0**-16}, "cell_scale is 2^-16"),
        (0, {"cell_scale": 0.0007}, "cell_scale is 2^-10.48"),
        (0, {"cell_clip": np.inf}, "cell_clip is inf"),
        (0, {"projection_clip": -1}, "projection_clip is -1"),
        (0, {"projection_clip": 1, "output": Signal(3, "int8", 0.01, 4)}, "zero point is 4; expected 0"),
        (0, {"hidden_state_scale": None}, "hidden_state_scale is None"),
        (0, {"hidden_state_zero_point": 129}, "expected an integer from -128 to 128"),
        (0, {"forget_intermediate_scale": 0}, "forget_intermediate_scale is 0"),
        (0, {"forget_intermediate_scale": 1e-45}, "a ratio of scales is inf"),
        (0, {"input": Signal(5, "uint8", 1)}, "lstm: the input is uint8; expected int8"),
        (2, {"activation": "gelu"}, "activation is 'gelu'; expected one of none, relu, relu6"),
        (2, {"input": Signal(9, "int8", 1)}, "weights is int8 [6, 4]; expected int8 [6, 9]"),
        (3, {"output": Signal(5, "int8", 1)}, "the output has 5 values; expected 6"),
        (4, {"beta": 0}, "beta is 0"),
    ],
)
def test_a_wrong_parameter_is_named(model, index, changes, message):
    with refused(message):
        dataclasses.replace(model.layers[index], **changes)


def test_cifg_refuses_a_stray_input_gate_tensor(model):
    layer = model.layers[1]
    with refused("found a tensor 'cell_to_input_weights'"):
        dataclasses.replace(layer, tensors={**layer.tensors, "cell_to_input_weights": Tensor(np.ones(4, np.int16), 1)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": np.ones((3, 2))}, "b is float64 [3, 2]; expected int8 or uint8"),
        ({"a_zero_point": 128}, "a_zero_point is 128"),
        ({"a_dtype": "uint8", "b_zero_point": 1}, "or int8 with zero point 0"),
        ({"bias": np.ones(3, np.int32)}, "bias has shape [3]; expected [2]"),
        ({"stage": FixedPointStage(multiplier=[1, 2, 3], exponent=0)}, "one for each of 2 columns"),
        ({"stage": IntegerStage(multiplier=1, right_shift=0, dtype="int16")}, "dtype is 'int16'"),
        ({"stage": IntegerStage(multiplier=1, right_shift=0, min=5, max=4)}, "max is 4"),
        ({"stage": FloatStage(multiplier=np.nan)}, "multiplier holds NaN"),
    ],
)
def test_a_wrong_gemm_is_named(arguments, message):
    with refused(message):
        GemmSpec(**{"b": np.ones((3, 2), np.int8), **arguments})


def test_layers_must_join(model):
    with refused("layer 1 (dense) takes int8[4]"):
        Model([model.layers[0], model.layers[2]])
    with refused("the model has 0 layers"):
        Model([])


def edited_bundle(model, edit):
    data = bundle_bytes(model)
    arrays = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    manifest = json.loads(header["__metadata__"]["qlstm"])
    edit(manifest, arrays)
    return pack_bundle(manifest, arrays)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest, arrays: manifest.update(format=4), "has format 4; expected 1 to 3"),
        (lambda manifest, arrays: manifest.update(format=1), "does not match its checksum"),
        (lambda manifest, arrays: manifest.update(layers=7), "the manifest is malformed"),
        (lambda manifest, arrays: manifest["layers"][1].update(kind="gru"), "layer 1: found a layer of kind 'gru'"),
        (lambda manifest, arrays: manifest["layers"][2]["params"].update(dropout=1), "dropout"),
        (lambda manifest, arrays: manifest["layers"][0]["input"].update(scale="1"), "signal is '1'"),
        (lambda manifest, arrays: arrays.pop("1.cell_bias"), "layer 1: lstm: cell_bias is missing"),
        (lambda manifest, arrays: arrays.pop("2.weights.scale"), "the scale of weights is None"),
        (lambda manifest, arrays: arrays.update(extra=np.ones(1)), "found a tensor 'extra'"),
    ],
)
def test_a_wrong_bundle_is_named(model, edit, message):
    with refused(message):
        parse_bundle("tiny", edited_bundle(model, edit))


def test_a_copy_that_has_its_size_but_not_yet_its_weights_is_refused(model):
    data = bundle_bytes(model)
    with refused("checksum"):
        parse_bundle("half", data[:-8] + bytes(8))


def test_a_bundle_with_any_one_bit_flipped_is_refused():
    rng = np.random.default_rng(2)
    data = bundle_bytes(Model([random_integer_dense(rng, Signal(3, "int8", 0.0123, 5), 2)], sample_rate=8000))
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(InvalidModel):
            parse_bundle("damaged", bytes(damaged))


def test_format_1_keeps_its_version_and_its_check_of_the_tensors():
    data = (Path(__file__).parents[1] / "fixtures/stored/1/models/small.safetensors").read_bytes()
    assert parse_bundle("old", data).version == hashlib.sha256(data).hexdigest()[:16]
    with refused("checksum"):
        parse_bundle("half", data[:-8] + bytes(8))


def test_files_that_are_not_bundles(tmp_path, model):
    data, path = bundle_bytes(model), tmp_path / "bad.safetensors"
    for content in (b"", data[:7], data[:100], data[:-1], data + b"\0"):
        path.write_bytes(content)
        with refused("bad.safetensors: not a whole safetensors file"):
            read_bundle(path)
    with refused("no qlstm manifest"):
        parse_bundle("other", safetensors.numpy.save({"weight": np.ones(2)}))


def test_the_state_splits_into_each_layers_vectors(model):
    assert model.state_bytes == (2 * 7 + 3) + (2 * 4 + 4)
    for layer, state in zip(model.layers, model.split_state(model.fresh_state()[None]), strict=True):
        np.testing.assert_equal({name: rows[0] for name, rows in state.items()}, layer.fresh_state())
    with refused("the state has 3 bytes; expected 29", InvalidInput):
        model.check_state(np.zeros((1, 3), np.uint8))


def test_real_values_round_away_from_zero_and_saturate():
    real = np.array([-1e38, -0.75, -0.25, 0.2499999, 0.25, 0.75, 1e38], np.float32)
    assert Signal(7, "int8", 0.5, 10).quantize(real).tolist() == [-128, 8, 9, 10, 11, 12, 127]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros(4), "input has shape [4]; expected 5 values for each step"),
        (np.zeros(5, np.int32), "input is int32; expected real values (float32) or int8 codes"),
        (np.full(5, np.nan), "NaN or infinity"),
        (np.full(5, 1e300), "NaN or infinity"),
    ],
)
def test_wrong_input_is_named(model, values, message):
    with refused(message, InvalidInput):
        model.encode(values)
