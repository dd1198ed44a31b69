"""Files that real exporters wrote give their frameworks' outputs."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

from qlstm import reference
from qlstm.convert import Options, convert_file
from qlstm.convert.core.importer import import_source
from qlstm.convert.formats.onnx import parse
from qlstm.engine import Pipeline
from qlstm.engine.pool import FRESH_ROW
from qlstm.errors import InvalidModel

FIXTURES = Path(__file__).parents[1] / "fixtures" / "onnx"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.onnx"))
EXTERNAL = FIXTURES / "torch_plain.dynamo.onnx"


@cache
def load(name):
    with np.load(FIXTURES / f"{name.split('.')[0]}.npz") as arrays:
        return convert_file(FIXTURES / f"{name}.onnx", Options(window="none")), arrays["x"], arrays["y"]


def read_onnx(source):
    return import_source(parse(source if isinstance(source, bytes) else Path(source)), Options()).model


def test_every_exporter_has_fixtures():
    assert {name.split(".")[1] for name in NAMES} == {"script", "dynamo", "tf2onnx"}


@pytest.mark.parametrize("name", NAMES)
def test_reference_matches_the_framework(name):
    model, x, y = load(name)
    np.testing.assert_allclose(reference.run(model, x), y, rtol=0, atol=1e-5)
    states = None
    for step in range(x.shape[1]):
        values, states = reference.advance(model, model.encode(x[:, step : step + 1]), states)
        np.testing.assert_allclose(model.wiring.result.read(values, "float32")[:, 0], y[:, step], rtol=0, atol=1e-5)


@pytest.mark.exactness
@pytest.mark.parametrize(
    "name", ["torch_tokens.dynamo", "torch_last_step.script", "torch_spectrum.dynamo", "keras_normalized.tf2onnx"]
)
def test_device_matches_the_framework(device, name):
    model, x, y = load(name)
    pipeline, x = Pipeline(device, model, rows=8, precompile=False), model.encode(x)
    fresh = np.full(len(x), FRESH_ROW)
    source, target, spare = fresh, np.arange(1, 4), np.arange(4, 7)
    np.testing.assert_allclose(pipeline.run(source, target, x)[0], y, rtol=0, atol=1e-5)
    for step in range(x.shape[1]):
        output, _ = pipeline.run(source, target, x[:, step : step + 1])
        np.testing.assert_allclose(output[:, 0], y[:, step], rtol=0, atol=1e-5)
        source, target, spare = target, spare, target


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("torch_last_step.script", "lstm lstm dense dense softmax"),
        ("torch_normalized.script", "map map lstm layer_norm dense map map"),
        ("torch_spectrum.dynamo", "conv1d magnitude conv2d lstm"),
        ("torch_flattened.dynamo", "lstm context dense"),
        ("keras_fused_norm.tf2onnx", "lstm layer_norm"),
    ],
)
def test_glue_leaves_no_layers(name, kinds):
    assert [layer.kind for layer in load(name)[0].layers] == kinds.split()


def test_external_weights_must_be_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    for source in (EXTERNAL.read_bytes(), shutil.copy(EXTERNAL, tmp_path)):
        with pytest.raises(InvalidModel, match=r"dynamo\.onnx\.data'; expected that file beside the model"):
            read_onnx(source)

    data = Path(shutil.copy(f"{EXTERNAL}.data", tmp_path))
    (tmp_path / "inner").mkdir()
    for location in (f"../{data.name}", str(data)):
        model = onnx.load(EXTERNAL, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(InvalidModel, match="beside the model"):
            read_onnx(tmp_path / "inner" / "model.onnx")

    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(InvalidModel, match="not valid ONNX"):
        read_onnx(tmp_path / EXTERNAL.name)


def test_damaged_files_are_read_or_refused():
    random, whole = np.random.default_rng(0), (FIXTURES / "torch_last_step.script.onnx").read_bytes()
    refused = 0
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        try:
            read_onnx(bytes(damaged))
        except InvalidModel:
            refused += 1
    assert refused > 20
    for data in (b"", b"not a model", whole[: len(whole) // 2]):
        with pytest.raises(InvalidModel, match="no ONNX graph"):
            read_onnx(data)
