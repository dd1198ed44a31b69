"""`convert_file` on Keras's files, beside Keras's own outputs. The scripts in fixtures/keras made both."""

import copy
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

from qlstm import reference
from qlstm.convert import Options, convert_file
from qlstm.convert.formats.keras import parse
from qlstm.engine import Pipeline
from qlstm.errors import InvalidModel
from qlstm.model import bundle_bytes

FIXTURES = Path(__file__).parents[1] / "fixtures" / "keras"
NAMES = ["one_layer", "no_bias", "three_layers", "embedding", "last_step", "stateful", "flatten", "convolution"]
FAMILIES = Path(os.environ.get("QLSTM_KERAS_FAMILIES", FIXTURES / "families"))


def load(name):
    model, expected = convert_file(FIXTURES / f"{name}.keras"), np.load(FIXTURES / "expected.npz")
    x = expected[f"{name}_x"]
    return model, model.encode(x.reshape(*x.shape[:2], -1)), expected[f"{name}_y"]


def assert_matches(output, expected):
    np.testing.assert_allclose(output[:, -expected.shape[1] :], expected, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_matches_keras_on_the_reference(name):
    model, x, expected = load(name)
    assert_matches(reference.run(model, x), expected)
    state, outputs = None, []
    for step in np.split(x, x.shape[1], axis=1):
        values, state = reference.advance(model, step, state)
        outputs.append(model.wiring.result.read(values, model.output.dtype))
    assert_matches(np.concatenate(outputs, axis=1), expected)


@pytest.mark.parametrize("name", sorted(path.stem for path in FAMILIES.glob("*.npz")))
def test_each_family_of_layers_matches_the_keras_that_saved_it(name):
    model, expected = convert_file(FAMILIES / name), np.load(FAMILIES / f"{name}.npz")
    x = np.concatenate([expected[f"x{index}"].reshape(2, -1, port.size) for index, port in enumerate(model.inputs)], 2)
    outputs = model.split_output(reference.run(model, x.astype(model.input.dtype)))
    returned_states = {"states": 3, "bare_cell": 2}.get(name.split("-")[0], 0)
    assert len(outputs) == sum(key.startswith("y") for key in expected) - returned_states
    for index, (port, y) in enumerate(zip(model.outputs, outputs.values(), strict=True)):
        assert_matches(y.reshape(2, -1, port.size), expected[f"y{index}"].reshape(2, -1, port.size))


@pytest.mark.parametrize(
    "name",
    [
        "models/rnnoise/rnnoise.keras",
        "cases/causal-conv1d/model.keras",
        "cases/keras-normalization/model.keras",
        "cases/keras-mask-zero/model.keras",
        "cases/keras2-h5/model.h5",
    ],
)
def test_matches_keras_on_the_shared_models(shared, name):
    model, expected = convert_file(shared / name), np.load((shared / name).with_name("expected.npz"))
    assert_matches(reference.run(model, model.encode(expected["x"][None])), np.atleast_2d(expected["y"])[None])


@pytest.mark.parametrize("name", ["nested-3.keras", "nested-2.h5"])
def test_inputs_and_outputs_keep_their_names(name):
    model = convert_file(FAMILIES / name)
    assert [port.name for port in (*model.inputs, *model.outputs[:2])] == ["left", "right", "head", "peak"]


def test_an_image_is_one_step():
    assert convert_file(FAMILIES / "image-3.keras").input.size == 7 * 6 * 2


def test_says_whether_a_layer_is_stateful():
    assert parse(FIXTURES / "stateful.keras").stateful
    assert not parse(FIXTURES / "one_layer.keras").stateful


@pytest.mark.exactness
@pytest.mark.parametrize("name", ["three_layers", "embedding", "stateful", "convolution"])
def test_matches_keras_on_the_kernels(name, device):
    model, x, expected = load(name)
    states = np.tile(model.fresh_state(), (len(x), 1))
    with closing(Pipeline(device, model, rows=8, precompile=False)) as pipeline:
        assert_matches(pipeline.infer(x), expected)
        outputs = [pipeline.infer(step, states) for step in np.split(x, x.shape[1], axis=1)]
    assert_matches(np.concatenate(outputs, axis=1), expected)


def test_no_framework_is_imported():
    code = "import sys, qlstm.convert as c; c.convert_file(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, FIXTURES / "one_layer.keras"], text=True).split()
    assert "h5py" in modules
    assert not {"keras", "tensorflow", "torch", "jax"} & set(modules)


class Archive:
    """A fixture, opened so that a test can change it."""

    def __init__(self, name, folder):
        with zipfile.ZipFile(FIXTURES / f"{name}.keras") as archive:
            self.members = {member: archive.read(member) for member in archive.namelist()}
        self.description = json.loads(self.members["config.json"])
        self.layers = self.description["config"]["layers"]
        self.weights = io.BytesIO(self.members["model.weights.h5"])
        self.path = folder / "changed.keras"

    def save(self, compression):
        changed = {"config.json": json.dumps(self.description), "model.weights.h5": self.weights.getvalue()}
        with zipfile.ZipFile(self.path, "w", compression) as archive:
            for name, data in (self.members | changed).items():
                archive.writestr(name, data)
        return self.path

    def convert(self, compression=zipfile.ZIP_DEFLATED, **options):
        return convert_file(self.save(compression), Options(**options))

    def assert_refused(self, message, **options):
        with pytest.raises(InvalidModel, match=message):
            self.convert(**options)


def entry(kind, module="keras.layers", **config):
    return {"module": module, "class_name": kind, "config": {"name": "added", **config}}


def test_layers_that_only_act_in_training_fall_away(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.layers.insert(1, entry("GaussianNoise", stddev=0.1, seed=None))
    archive.layers.append(entry("SpatialDropout1D", rate=0.5, seed=1))
    archive.layers.append(entry("ActivityRegularization", name="lstm", l1=0.1, l2=0))  # It names the output.
    assert bundle_bytes(archive.convert()) == bundle_bytes(load("one_layer")[0])


def test_an_activation_may_be_a_layer(tmp_path):
    archive, (plain, x, _) = Archive("one_layer", tmp_path), load("one_layer")
    archive.layers.append(entry("Activation", activation=entry("LeakyReLU", negative_slope=0.1, dtype="float32")))
    y = reference.run(plain, x)
    assert_matches(reference.run(archive.convert(), x), np.maximum(y, 0.1 * y))


def test_a_reshape_of_the_input_says_what_a_step_is(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.layers[0]["config"]["batch_shape"] = [None, 35]
    archive.layers.insert(1, entry("Reshape", target_shape=[-1, 5]))
    assert bundle_bytes(archive.convert()) == bundle_bytes(load("one_layer")[0])


def test_float16_weights_stay_float16(tmp_path):
    archive = Archive("one_layer", tmp_path)
    with h5py.File(archive.weights, "r+") as file:
        variables = file["layers/lstm/cell/vars"]
        for name in list(variables):
            variables[name] = variables.pop(name)[()].astype(np.float16)
    assert archive.convert().layers[0].precision == "fp16"


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (entry("ConvLSTM1D"), r"'added' \(ConvLSTM1D\).*not supported.*export the model to ONNX"),
        (entry("RNN", cell=entry("MyCell")), "its cell is a MyCell"),
        (entry("RNN", cell=entry("GRUCell", module="my_layers")), "its cell is a GRUCell"),
        (entry("Lambda"), r"\(Lambda\).*never run"),
        (entry("TimeDistributed", layer=entry("Lambda")), r"\(Lambda\)"),
        (entry("Dense", module="my_layers"), r"\(Dense\).*custom layer"),
        (entry("Attention"), r"'added' \(Attention\).*If the class is your own"),
        (entry("Flatten"), "fixed length"),
        (entry("Softmax", axis=1), "cannot run one step at a time"),
        (entry("Activation", activation="sparsemax"), "sparsemax; expected"),
        (entry("Activation", activation={"module": "mine", "class_name": "function", "config": "relu"}), "mine"),
        (entry("Mean", module="keras.src.ops.numpy", axis=None), "over the batch"),
    ],
)
def test_refuses_a_layer(tmp_path, added, message):
    archive = Archive("one_layer", tmp_path)
    archive.layers.append(added)
    archive.assert_refused(message)


@pytest.mark.parametrize(
    ("name", "index", "option", "value", "message"),
    [
        ("one_layer", 1, "go_backwards", True, "backwards.*--hop"),
        ("one_layer", 1, "time_major", True, "time_major is True"),
        ("one_layer", 1, "recurrent_activation", "relu", "relu; expected sigmoid"),
        ("one_layer", 1, "activation", "gelu", "gelu; expected tanh"),
        ("one_layer", 1, "peepholes", True, "unknown options peepholes"),
        ("one_layer", 1, "use_bias", False, "found 3 variables; expected 2"),
        ("one_layer", 1, "units", 7, r"expected floats of shape \(5, 28\)"),
        ("one_layer", 1, "dtype", "int8_from_float32", "Save the float model"),
        ("last_step", 1, "return_sequences", False, "does not run over steps"),
        ("convolution", 2, "target_shape", [9, 7, 2], r"expected floats of shape \(1, 10, 4\)"),
    ],
)
def test_refuses_an_option(tmp_path, name, index, option, value, message):
    archive = Archive(name, tmp_path)
    archive.layers[index]["config"][option] = value
    archive.assert_refused(message)


def test_a_layer_that_reads_backwards_runs_as_its_refusal_advises(tmp_path):
    archive, (forward, x, _) = Archive("one_layer", tmp_path), load("one_layer")
    archive.layers[1]["config"] |= {"go_backwards": True, "return_sequences": False}
    model = archive.convert(shapes={"input_layer": (1, 7, 5)}, hop=5)
    assert_matches(reference.run(model, x), reference.run(forward, x[:, ::-1])[:, -1:])


@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_that_reads_backwards_answers_on_the_steps_so_far_up_to_its_window(tmp_path, masked):
    archive, (forward, x, _) = Archive("one_layer", tmp_path), load("one_layer")
    archive.layers[0]["config"]["batch_shape"] = [None, 4, 5]
    archive.layers[1]["config"] |= {"go_backwards": True, "return_sequences": False}
    if masked:
        archive.layers.insert(1, entry("Masking"))
        x[:, 2] = 0
    found = reference.run(archive.convert(), x)
    for end in range(x.shape[1]):
        steps = [step for step in range(end, max(end - 4, -1), -1) if not (masked and step == 2)]
        np.testing.assert_allclose(found[:, end], reference.run(forward, x[:, steps])[:, -1], atol=1e-5)


def test_a_dilated_convolution_may_have_same_padding(tmp_path):
    archive, (plain, x, _) = Archive("one_layer", tmp_path), load("one_layer")
    archive.layers[0]["config"]["batch_shape"] = [None, 7, 5]
    window = {"kernel_size": [3], "strides": [1], "dilation_rate": [2], "padding": "same"}
    archive.layers.insert(1, entry("Conv1D", filters=5, use_bias=False, **window))
    with h5py.File(archive.weights, "r+") as file:
        file["layers/conv1d/vars/0"] = np.float32([np.zeros((5, 5)), np.zeros((5, 5)), np.eye(5)])
    ahead = np.pad(x[:, 2:7], ((0, 0), (0, 2), (0, 0)))
    whole = reference.run(archive.convert(window=7), x[:, :7])[:, -1]
    assert_matches(whole.reshape(2, 7, -1), reference.run(plain, ahead))


def test_refuses_a_call_in_training_mode_a_loop_and_a_subclass(tmp_path):
    archive = Archive("embedding", tmp_path)
    archive.layers[2]["inbound_nodes"][0]["kwargs"] = {"training": True}
    archive.assert_refused("training is True")

    archive.layers[2]["inbound_nodes"] = archive.layers[4]["inbound_nodes"]
    archive.assert_refused("reads a value that no layer gives")

    archive.description["class_name"] = "Tagger"
    archive.assert_refused("class Tagger; expected Sequential or Functional")


def test_refuses_too_many_layers(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.layers += [entry("Identity")] * 1024
    archive.assert_refused("more than 1024 calls")


@pytest.mark.parametrize("name", ["model.weights.h5", "weights.keras"])
def test_refuses_weights_alone(tmp_path, name):
    (tmp_path / name).write_bytes(Archive("one_layer", tmp_path).weights.getvalue())
    with pytest.raises(InvalidModel, match=r"weights alone.*model\.save\('model\.keras'\)"):
        convert_file(tmp_path / name)


def test_refuses_an_unknown_keras(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.members["metadata.json"] = '{"keras_version": "4.0.0"}'
    archive.assert_refused(r"Keras 4\.0\.0; expected 2 or 3")


def test_an_h5_file_of_an_early_keras_2_needs_no_input_layer_and_drops_no_variable(tmp_path):
    path = shutil.copy(FAMILIES / "image-2.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        start, *layers = json.loads(file.attrs["model_config"])["config"]["layers"]
        layers[0]["config"]["batch_input_shape"] = start["config"]["batch_input_shape"]
        file.attrs["model_config"] = np.bytes_(json.dumps({"class_name": "Sequential", "config": layers}))
        file.attrs["keras_version"] = np.bytes_("2.1.6")
    expected = np.load(FAMILIES / "image-2.h5.npz")
    assert_matches(reference.run(convert_file(path), expected["x0"].reshape(2, 1, -1)), expected["y0"][:, None])

    layers[0]["config"]["use_bias"] = False
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
    with pytest.raises(InvalidModel, match=r"bias.*expected no more"):
        convert_file(path)


def test_refuses_an_archive_that_unpacks_to_too_much(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.assert_refused("zip method 12", compression=zipfile.ZIP_BZIP2)
    archive.weights = io.BytesIO(bytes(33 << 20))
    archive.assert_refused(r"model\.weights\.h5 unpacks to 34603008 bytes")
    archive.description["padding"] = " " * (8 << 20)
    archive.assert_refused(r"config\.json unpacks to")


@pytest.mark.parametrize("storage", ["link", "external", "compressed"])
def test_refuses_weights_that_are_not_plainly_in_the_file(tmp_path, storage):
    archive, other = Archive("one_layer", tmp_path), str(tmp_path / "other.h5")
    with h5py.File(archive.weights, "r+") as file, h5py.File(other, "w") as outside:
        variables = file["layers/lstm/cell/vars"]
        outside["bias"] = bias = variables.pop("2")[()]
        if storage == "link":
            variables["2"] = h5py.ExternalLink(other, "bias")
        else:
            options = {"external": other} if storage == "external" else {"compression": "gzip"}
            variables.create_dataset("2", bias.shape, bias.dtype, **options)
    archive.assert_refused("does not hold" if storage == "link" else "expected a plain array")


def test_refuses_a_file_that_is_cut_or_changed(tmp_path):
    data, path = (FIXTURES / "one_layer.keras").read_bytes(), tmp_path / "damaged.keras"
    for damaged in (b"", data[:100], data[:-30], data[:8000] + b"changed" + data[8007:]):
        path.write_bytes(damaged)
        with pytest.raises(InvalidModel, match=r"not a whole \.keras archive"):
            convert_file(path)


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        if not str(key).endswith("initializer"):
            yield node, key
            yield from places(node[key])


@pytest.mark.parametrize("name", ["three_layers", "convolution"])
@pytest.mark.slow
def test_a_randomly_changed_description_gives_no_other_error(tmp_path, name):
    rng, archive, refused = np.random.default_rng(0), Archive(name, tmp_path), 0
    whole, values = archive.description, [None, -1, 0, 2**70, 1.5, "", [], {}, [None], True]
    for turn in range(150):
        archive.description = copy.deepcopy(whole)
        choices = list(places(archive.description))
        node, key = choices[rng.integers(len(choices))]
        node[key] = values[rng.integers(len(values))]
        try:
            # Most changes that parse give the same model, and converting that takes long.
            (parse if turn % 10 else convert_file)(archive.save(zipfile.ZIP_STORED))
        except InvalidModel:
            refused += 1
    assert refused > 30
