"""`qlstm pull` and `serve --demo`. The makers' wheel comes through pip, so PIP_FIND_LINKS serves without a network."""

import zipfile

import numpy as np
import pytest
import soundfile

from qlstm.cli import main
from qlstm.convert.recipe import Recipe
from qlstm.model import read_bundle
from serving import serve

RECIPE = Recipe.named("silero-vad")
BUNDLE = "silero-vad.safetensors"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A server started with --demo on a folder that did not exist, and that folder."""
    folder = tmp_path_factory.mktemp("demo") / "models"
    with serve(folder, "--demo", "--max-sessions", 64) as server:
        yield server, folder


@pytest.fixture
def only_source(tmp_path, monkeypatch):
    """An empty folder, and the only place where pip looks."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


def test_pull_builds_the_bundle_that_the_demo_serves(demo, tmp_path):
    assert main(["pull", "silero-vad", "-o", str(tmp_path)]) == 0
    bundle = read_bundle(tmp_path / BUNDLE)
    model = bundle.model
    assert (model.input.size, model.output.size, model.sample_rate) == (512, 1, 16000)
    assert [layer.precision for layer in model.layers if layer.kind == "lstm"] == ["int8"]
    assert model.layers[0].fresh_state()["context"].size == 64
    assert demo[0].http.get("/v1/models/silero-vad").json()["version"] == bundle.version


@pytest.mark.exactness
def test_it_decides_as_onnx_runtime_on_speech_kept_out_of_calibration(shared, demo, tmp_path):
    server, folder = demo
    recording = shared / "models/speech/speech_16k.wav"
    expected = np.load(shared / "models/speech/expected.npz")["prob"].ravel()
    assert main(["run", str(folder / BUNDLE), str(recording), "-o", str(tmp_path / "speech.npy")]) == 0
    from_file = np.load(tmp_path / "speech.npy")
    pcm = soundfile.read(recording, dtype="int16")[0].reshape(-1, 512)
    session = server.open("silero-vad")
    served = np.array([server.call("POST", f"{session}/step", input=step)["output"] for step in pcm])
    for output in (from_file, served):
        same = (output.ravel() > 0.5) == (expected > 0.5)
        assert same[len(same) // 2 :].mean() >= 0.995


def test_the_demo_pulls_only_once(only_source, tmp_path):
    (tmp_path / BUNDLE).write_text("the user's own")
    with serve(tmp_path, env={"QLSTM_DEMO": "1"}) as server:
        assert "Downloading" not in server.log
    assert (tmp_path / BUNDLE).read_text() == "the user's own"


def test_a_failed_download_names_the_way_out(only_source, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("QLSTM_DEMO", "true")
    assert main(["serve", str(tmp_path / "models"), "--port", "0"]) == 1
    assert "PIP_FIND_LINKS" in capsys.readouterr().err
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(("member", "message"), [(RECIPE.member, f"expected {RECIPE.sha256}"), ("x", "no readable")])
def test_another_file_than_the_makers_is_refused(only_source, tmp_path, capsys, member, message):
    with zipfile.ZipFile(only_source / "silero_vad-6.3-py3-none-any.whl", "w") as wheel:
        wheel.writestr(member, "other weights")
        wheel.writestr("silero_vad-6.3.dist-info/METADATA", "Metadata-Version: 2.1\nName: silero-vad\nVersion: 6.3\n")
        wheel.writestr("silero_vad-6.3.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    assert main(["pull", "silero-vad", "-o", str(tmp_path / "models")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "models").exists()


def test_an_unknown_name_lists_the_known(capsys):
    assert main(["pull", "../silero"]) == 1
    assert "expected silero-vad" in capsys.readouterr().err
