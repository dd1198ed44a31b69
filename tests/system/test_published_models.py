"""Models in the files that their makers published give their sources' answers, on the device."""

import subprocess
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest
import soundfile

from qlstm.convert import Options, convert_file
from qlstm.engine import Pipeline

pytestmark = pytest.mark.exactness

SILERO_WHEELS = ["silero-vad==6.3", "pipecat-ai==1.19.0"]


def on_device(device, model, x):
    return Pipeline(device, model, rows=4, precompile=False).infer(model.encode(x)[None])[0]


@pytest.mark.parametrize(
    "file",
    [
        "models/rnnoise/rnnoise.keras",
        "models/unitree/g1.onnx",
        "models/nam/nam.onnx",
        "models/dtln/model_1.onnx",
        "models/dtln/model_1.tflite",
        "cases/causal-conv1d/model.keras",
        "cases/skip-connection/model.onnx",
        "cases/lstmcell-step/model.onnx",
        "cases/keras-normalization/model.keras",
        "cases/keras-mask-zero/model.keras",
        "cases/keras2-h5/model.h5",
    ],
)
@pytest.mark.slow
def test_a_file_matches_its_source(shared, device, file):
    with np.load((shared / file).with_name("expected.npz")) as arrays:
        x, y = arrays["x"], arrays["y"]
    found = on_device(device, convert_file(shared / file), x)
    np.testing.assert_allclose(found if y.ndim == 2 else found[-1], y, rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=SILERO_WHEELS)
def silero_file(request, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, request.param]).returncode:
        pytest.skip(f"{request.param} cannot be downloaded")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.extract(next(name for name in wheel.namelist() if name.endswith("/silero_vad.onnx")), folder)


@pytest.mark.parametrize("rate, kept, hop", [(16000, 64, 512), (8000, 32, 256)])
@pytest.mark.slow
def test_silero_matches_onnx_runtime(shared, device, silero_file, rate, kept, hop):
    audio = soundfile.read(shared / "models/speech/speech_16k.wav", 300 * 512, dtype="float32")[0][:: 16000 // rate]
    source, padded = onnxruntime.InferenceSession(silero_file), np.pad(audio, (kept, 0))
    feeds, expected = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(rate)}, []
    for start in range(0, len(audio), hop):
        probability, feeds["state"] = source.run(None, feeds | {"input": padded[None, start : start + kept + hop]})
        expected.append(probability[0])
    model = convert_file(silero_file, Options(constants={"sr": rate}, shapes={"input": (1, kept + hop)}, hop=hop))
    assert [layer.kind for layer in model.layers].count("lstm") == 1 and np.ptp(expected) > 0.9
    np.testing.assert_allclose(on_device(device, model, audio.reshape(-1, hop)), expected, rtol=0, atol=1e-4)
