"""`convert_file` on .keras files, beside Keras's own outputs. fixtures/keras/make_fixtures.py made both."""

import copy
import io
import json
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.engine import Pipeline
from qlstm.errors import InvalidModel
from qlstm.model import bundle_bytes

FIXTURES = Path(__file__).parent / "fixtures" / "keras"
NAMES = ["one_layer", "no_bias", "three_layers", "embedding", "last_step", "stateful", "flatten", "convolution"]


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
    states, outputs = [None] * len(model.layers), []
    for values in np.split(x, x.shape[1], axis=1):
        for index, layer in enumerate(model.layers):
            values, states[index] = reference.run_layer(layer, values, states[index])
        outputs.append(values)
    assert_matches(np.concatenate(outputs, axis=1), expected)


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

    def convert(self, compression=zipfile.ZIP_DEFLATED):
        changed = {"config.json": json.dumps(self.description), "model.weights.h5": self.weights.getvalue()}
        with zipfile.ZipFile(self.path, "w", compression) as archive:
            for name, data in (self.members | changed).items():
                archive.writestr(name, data)
        return convert_file(self.path)

    def assert_refused(self, message, **options):
        with pytest.raises(InvalidModel, match=message):
            self.convert(**options)


def entry(kind, module="keras.layers", **config):
    return {"module": module, "class_name": kind, "config": {"name": "added", **config}}


def test_layers_that_only_act_in_training_fall_away(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.layers.insert(1, entry("GaussianNoise", stddev=0.1, seed=None))
    archive.layers += [entry("SpatialDropout1D", rate=0.5, seed=1), entry("ActivityRegularization", l1=0.1, l2=0)]
    assert bundle_bytes(archive.convert()) == bundle_bytes(load("one_layer")[0])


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
        (entry("Bidirectional"), r"'added' \(Bidirectional\).*cannot be streamed"),
        (entry("GRU"), r"\(GRU\).*is the LSTM"),
        (entry("RNN", cell=entry("GRUCell")), "RNN of GRUCell"),
        (entry("Lambda"), r"\(Lambda\).*never run"),
        (entry("Masking"), r"\(Masking\).*only the real steps"),
        (entry("MaxPooling1D"), r"\(MaxPooling1D\).*Expected only LSTM"),
        (entry("TimeDistributed", layer=entry("Lambda")), r"\(Lambda\)"),
        (entry("Dense", module="my_layers"), "custom layer, Dense"),
        (entry("Flatten"), "fixed length"),
        (entry("Softmax", axis=1), "axis is 1"),
        (entry("ReLU", negative_slope=0.1), "negative_slope is 0.1"),
        (entry("ZeroPadding1D", padding=[1, 0]), "across time"),
        (entry("Conv1D", filters=1, kernel_size=[3], strides=[1], dilation_rate=[1]), r"\(Conv1D\).*across time"),
        (entry("Embedding", input_dim=3, output_dim=2), "only as the first"),
    ],
)
def test_refuses_a_layer(tmp_path, added, message):
    archive = Archive("one_layer", tmp_path)
    archive.layers.append(added)
    archive.assert_refused(message)


@pytest.mark.parametrize(
    ("name", "index", "option", "value", "message"),
    [
        ("one_layer", 1, "go_backwards", True, "go_backwards is True.*cannot be streamed"),
        ("one_layer", 1, "return_state", True, "return_state"),
        ("one_layer", 1, "recurrent_activation", "hard_sigmoid", "hard_sigmoid; expected sigmoid"),
        ("one_layer", 1, "activation", "gelu", "gelu; expected tanh"),
        ("one_layer", 1, "peepholes", True, "unknown options peepholes"),
        ("one_layer", 1, "use_bias", False, "found 3 variables; expected 2"),
        ("one_layer", 1, "units", 7, r"expected floats of shape \(5, 28\)"),
        ("one_layer", 1, "dtype", "int8_from_float32", "Save the float model"),
        ("embedding", 1, "mask_zero", True, "mask_zero=False"),
        ("last_step", 1, "return_sequences", False, "does not run over the steps"),
        ("convolution", 2, "target_shape", [9, 7, 2], "regroups the steps"),
    ],
)
def test_refuses_an_option(tmp_path, name, index, option, value, message):
    archive = Archive(name, tmp_path)
    archive.layers[index]["config"][option] = value
    archive.assert_refused(message)


def test_refuses_what_is_not_one_chain(tmp_path):
    archive = Archive("embedding", tmp_path)
    archive.layers[3]["inbound_nodes"] = archive.layers[2]["inbound_nodes"]
    archive.assert_refused("one chain of layers")

    archive = Archive("embedding", tmp_path)
    archive.layers[2]["inbound_nodes"][0]["kwargs"] = {"training": True}
    archive.assert_refused("the argument training")

    archive = Archive("embedding", tmp_path)
    archive.description["config"]["output_layers"] = [[layer["name"], 0, 0] for layer in archive.layers[-2:]]
    archive.assert_refused("model outputs 'dense.*expected one")

    archive.description["class_name"] = "Tagger"
    archive.assert_refused("class Tagger; expected Sequential or Functional")


@pytest.mark.parametrize("name", ["old.h5", "old.keras"])
def test_refuses_the_older_format(tmp_path, name):
    h5py.File(tmp_path / name, "w").close()
    with pytest.raises(InvalidModel, match=r"Keras 3.*load_weights.*model\.save\('model\.keras'\)"):
        convert_file(tmp_path / name)


def test_refuses_keras_2(tmp_path):
    archive = Archive("one_layer", tmp_path)
    archive.members["metadata.json"] = '{"keras_version": "2.15.0"}'
    archive.assert_refused(r"Keras 2\.15\.0; expected Keras 3")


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
def test_a_randomly_changed_description_gives_no_other_error(tmp_path, name):
    rng, archive, refused = np.random.default_rng(0), Archive(name, tmp_path), 0
    whole, values = archive.description, [None, -1, 0, 2**70, 1.5, "", [], {}, [None], True]
    for _ in range(150):
        archive.description = copy.deepcopy(whole)
        choices = list(places(archive.description))
        node, key = choices[rng.integers(len(choices))]
        node[key] = values[rng.integers(len(values))]
        try:
            archive.convert(zipfile.ZIP_STORED)
        except InvalidModel:
            refused += 1
    assert refused > 30
