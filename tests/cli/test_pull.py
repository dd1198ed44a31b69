"""`qlstm pull` and `serve --demo`. The makers' wheel comes through pip, so PIP_FIND_LINKS serves without a network.

No test reaches GitHub: a loopback server stands in for it, with small models of our own under the makers' names.
"""

import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import soxr

from deepfilternet_files import STAND_IN_NETWORKS
from qlstm import reference
from qlstm.cli import main
from qlstm.convert import downloads
from qlstm.convert.recipe import RECIPES, Recipe
from qlstm.model import read_bundle
from serving import reserved_port, serve

(SILERO,) = Recipe.named("silero-vad").files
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
    assert [layer.precision for layer in model.layers if layer.kind == "lstm"] == ["int8-weights"]
    assert model.layers[0].fresh_state()["context"].size == 64
    assert demo[0].http.get("/v1/models/silero-vad").json()["version"] == bundle.version


@pytest.mark.exactness
def test_it_decides_as_onnx_runtime_on_speech(shared, demo, tmp_path):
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
        assert same.mean() >= 0.995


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


@pytest.mark.parametrize(("member", "message"), [(SILERO.path, f"expected {SILERO.sha256}"), ("x", "no readable")])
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
    assert "expected silero-vad, silero-vad-8k, dtln, gtcrn, deepfilternet3" in capsys.readouterr().err


@pytest.fixture(scope="module")
def silero_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    for name in ("silero-vad", "silero-vad-8k"):
        for file, data in Recipe.named(name).download().items():
            (folder / file).write_bytes(data)
    return folder


def test_silero_hears_loud_quiet_offset_and_telephone_speech(silero_files):
    speech, rate = soundfile.read(Path(__file__).parents[1] / "fixtures/noisy_speech.flac", dtype="float32")
    telephone = soxr.resample(soxr.resample(speech, rate, 8000), 8000, rate)
    forms = [speech * gain for gain in (0.01, 0.1, 1, 3, 10, 30)] + [speech - speech.mean(), speech + 0.3, telephone]
    steps = np.clip([form[: 250 * 512].reshape(-1, 512) for form in forms], -1, 1)
    recipe = Recipe.named("silero-vad")
    files = recipe.read_from(silero_files)
    ours, right = (reference.run(recipe.build(files, precision), steps) > 0.5 for precision in (None, "fp32"))
    assert right.any() and (ours == right).mean(axis=(1, 2)).min() >= 0.97


@pytest.mark.exactness
def test_silero_in_fp32_matches_onnx_runtime(shared, silero_files, only_source, tmp_path):
    assert main(["pull", "silero-vad", "--from", str(silero_files), "--precision", "fp32", "-o", str(tmp_path)]) == 0
    recording = shared / "models/speech/speech_16k.wav"
    expected = np.load(shared / "models/speech/expected.npz")["prob"].reshape(-1, 1)
    assert main(["run", str(tmp_path / BUNDLE), str(recording), "-o", str(tmp_path / "speech.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "speech.npy"), expected, atol=1e-4, rtol=0)
    steps = soundfile.read(recording, dtype="float32")[0].reshape(1, -1, 512)
    in_numpy = reference.run(read_bundle(tmp_path / BUNDLE).model, steps)[0]
    np.testing.assert_allclose(in_numpy, expected, atol=1e-4, rtol=0)


@pytest.mark.exactness
def test_silero_at_8_khz_matches_onnx_runtime(shared, silero_files, tmp_path):
    assert main(["pull", "silero-vad-8k", "--from", str(silero_files), "-o", str(tmp_path)]) == 0
    recording = shared / "models/speech/speech_16k.wav"
    assert (
        main(["run", str(tmp_path / "silero-vad-8k.safetensors"), str(recording), "-o", str(tmp_path / "p.npy")]) == 0
    )
    samples = np.pad(soxr.resample(soundfile.read(recording, dtype="float32")[0], 16000, 8000), (32, 0))
    session = onnxruntime.InferenceSession(silero_files / "silero_vad.onnx")
    state, expected = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(samples) - 32, 256):
        speech, state = session.run(
            None, {"input": samples[None, start : start + 288], "state": state, "sr": np.array(8000)}
        )
        expected.append(speech[0])
    assert 0.1 < np.mean(np.array(expected) > 0.5) < 0.9
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), expected, atol=1e-4, rtol=0)


def stand_in(shape, source, result, states, body):
    """An ONNX file with the makers' inputs and outputs. Each state counts the steps, and `body` may read `one`."""
    ports = [
        ", ".join([f"float{list(shape)} {name}", *(f"float[1] {state}" for state in names)])
        for name, names in ((source, states), (result, states.values()))
    ]
    counts = " ".join(f"{after} = Add({before}, one)" for before, after in states.items())
    head = '<ir_version: 8, opset_import: ["": 17]>'
    text = f"{head} g ({ports[0]}) => ({ports[1]}) <float one = {{1}}> {{{counts} {body}}}"
    return onnx.parser.parse_model(text).SerializeToString()


CACHES = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}
STAND_INS = {
    # A mask of ones, and then a quarter of each block, of which four overlap
    "model_1.onnx": (
        [1, 1, 257],
        "x",
        "y",
        {"input_3": "tf_op_layer_stack_2"},
        "more = Add(x, one) y = Min(more, one)",
    ),
    "model_2.onnx": (
        [1, 1, 512],
        "x",
        "y",
        {"input_5": "tf_op_layer_stack_5"},
        "four = Constant<value_float = 4.0>() y = Div(x, four)",
    ),
    "gtcrn_simple.onnx": ([1, 257, 1, 2], "x", "y", CACHES, "y = Mul(x, one)"),
}


@pytest.fixture
def github(tmp_path, monkeypatch):
    """The paths on a loopback server of files that pass audio on unchanged, by name. The recipes expect these."""
    root, paths = tmp_path / "github", {}
    for name in ("dtln", "gtcrn"):
        files = []
        for file in RECIPES[name].files:
            paths[file.name] = path = root / file.repository / file.commit / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stand_in(*STAND_INS[file.name]))
            files.append(replace(file, sha256=hashlib.sha256(path.read_bytes()).hexdigest()))
        monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], files=tuple(files)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        monkeypatch.setattr(downloads, "GITHUB_FILES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield paths
        server.shutdown()


def write_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"tmp/export/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


@pytest.fixture
def archive(github, tmp_path, monkeypatch):
    """The path on the loopback server of an archive in place of DeepFilterNet3's, whose files the recipe expects."""
    recipe = RECIPES["deepfilternet3"]
    files = [replace(file, sha256=hashlib.sha256(STAND_IN_NETWORKS[file.name]).hexdigest()) for file in recipe.files]
    monkeypatch.setitem(RECIPES, "deepfilternet3", replace(recipe, files=tuple(files)))
    path = tmp_path / "github" / files[0].repository / files[0].commit / files[0].archive
    path.parent.mkdir(parents=True)
    write_archive(path, {"config.ini": b"", **STAND_IN_NETWORKS})
    return path


def test_an_archive_is_downloaded_once_or_read_from_a_folder_packed_or_not(archive, tmp_path, capsys):
    for name, data in STAND_IN_NETWORKS.items():
        (tmp_path / name).write_bytes(data)
    bundles = []
    for source in ([], ["--from", str(archive.parent)], ["--from", str(tmp_path)]):
        assert main(["pull", "deepfilternet3", *source, "-o", str(tmp_path)]) == 0
        bundles.append(read_bundle(tmp_path / "deepfilternet3.safetensors"))
    assert capsys.readouterr().err.count('"GET ') == 1  # The server logs each request.
    assert len({bundle.version for bundle in bundles}) == 1
    model = bundles[0].model
    assert (model.sample_rate, model.input.size, model.output.size, model.lag) == (48000, 480, 480, 1440)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text("<html>"), "has no readable tmp/export/enc.onnx"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "has no readable tmp/export/enc.onnx"),
        (lambda path: write_archive(path, {"other.onnx": b""}), "has no readable tmp/export/enc.onnx"),
        (lambda path: write_archive(path, {"large": bytes(1 << 20), **STAND_IN_NETWORKS}), "has no readable"),
        (lambda path: write_archive(path, STAND_IN_NETWORKS | {"df_dec.onnx": b"other"}), "has the SHA-256"),
    ],
)
def test_a_bad_archive_is_refused(archive, tmp_path, monkeypatch, capsys, damage, message):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 1 << 16)
    damage(archive)
    for source in ([], ["--from", str(archive.parent)]):
        assert main(["pull", "deepfilternet3", *source, "-o", str(tmp_path / "models")]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(("name", "hop", "lag"), [("dtln", 128, 384), ("gtcrn", 256, 256)])
def test_a_denoiser_is_downloaded_or_read_from_a_folder_and_lags_as_it_says(github, tmp_path, name, hop, lag):
    assert main(["pull", name, "-o", str(tmp_path / "downloaded")]) == 0
    for file, path in github.items():
        path.rename(tmp_path / file)
    assert main(["pull", name, "--from", str(tmp_path), "-o", str(tmp_path / "read")]) == 0
    bundle, other = (read_bundle(tmp_path / folder / f"{name}.safetensors") for folder in ("downloaded", "read"))
    model = bundle.model
    assert (bundle.version, model.sample_rate, model.input.size, model.lag) == (other.version, 16000, hop, lag)
    samples = np.random.default_rng(0).uniform(-1, 1, (1, 10, hop)).astype(np.float32)
    np.testing.assert_allclose(reference.run(model, samples).ravel()[lag:], samples.ravel()[:-lag], atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "could not download model_2.onnx (status 404)"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "model_2.onnx has the SHA-256"),
        (lambda path: path.write_bytes(bytes(5000)), "more than 4096 bytes"),
    ],
)
def test_a_bad_download_leaves_the_old_bundle(github, tmp_path, monkeypatch, capsys, damage, message):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 4096)
    damage(github["model_2.onnx"])
    (tmp_path / "dtln.safetensors").write_text("kept")
    assert main(["pull", "dtln", "-o", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "dtln.safetensors").read_text() == "kept"


def test_a_failed_download_lists_every_file_to_fetch(github, tmp_path, capsys):
    github["model_1.onnx"].unlink()
    assert main(["pull", "dtln", "-o", str(tmp_path)]) == 1
    addresses = capsys.readouterr().err.partition("--from FOLDER:")[2].split()
    assert [address.rpartition("/")[2] for address in addresses] == ["model_1.onnx", "model_2.onnx"]


def test_a_host_that_is_down_names_the_way_out(github, tmp_path, monkeypatch, capsys):
    with reserved_port() as port:
        monkeypatch.setattr(downloads, "GITHUB_FILES", f"http://127.0.0.1:{port}")
        assert main(["pull", "gtcrn", "-o", str(tmp_path)]) == 1
    assert "--from FOLDER" in capsys.readouterr().err


def test_a_folder_must_hold_the_very_files(tmp_path, capsys):
    command = ["pull", "gtcrn", "--from", str(tmp_path), "-o", str(tmp_path / "models")]
    assert main(command) == 1
    assert f"no file {tmp_path}/gtcrn_simple.onnx; expected a copy of https://" in capsys.readouterr().err
    (tmp_path / "gtcrn_simple.onnx").write_text("<html>")
    assert main(command) == 1
    assert f"expected {RECIPES['gtcrn'].files[0].sha256}" in capsys.readouterr().err
    assert not (tmp_path / "models").exists()
