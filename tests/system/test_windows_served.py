"""On a real server, every step of a model with a window is its framework's answer on that window."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnx_graphs import graph, lstm
from qlstm.cli import main
from qlstm.model import FloatDense, Signal
from random_models import random_float_lstm, random_matrix
from serving import serve
from tflite_models import TfliteFile

pytestmark = pytest.mark.exactness

KERAS, WINDOW = Path(__file__).parents[1] / "fixtures" / "keras", 5
STORED = dict(np.load(KERAS / "forecaster.npz"))
X = STORED["x"]
WINDOWS = [X[max(end - WINDOW, 0) : end] for end in range(1, len(X) + 1)]


def from_onnx(folder):
    def file(length):
        return graph(lstm(outputs="s, h") + "y = Tanh(h)", f"float[{length}, 1, 3] x")

    (path := folder / "model.onnx").write_bytes(file(WINDOW))
    answers = [onnxruntime.InferenceSession(file(len(x))).run(None, {"x": x[:, None]})[0].ravel() for x in WINDOWS]
    return [path, "--window", WINDOW], answers


def from_keras(folder):
    return [KERAS / "forecaster.keras"], STORED["y"]


def from_tflite(folder):
    rng = np.random.default_rng(0)
    cell = random_float_lstm(rng, 3, 4)
    head = FloatDense(input=Signal(4), output=Signal(2), tensors={"weights": random_matrix(rng, (2, 4))})

    def file(length):
        return TfliteFile([1, length, 3], Signal(3)).lstm(cell).pick(1, -1).dense(head)

    return [file(WINDOW).save(folder)], [file(len(x)).run(x[None]).ravel() for x in WINDOWS]


@pytest.mark.parametrize("source", [from_onnx, from_keras, from_tflite])
@pytest.mark.slow
def test_every_step_is_the_frameworks_through_export_fork_and_a_restart(tmp_path, source):
    (arguments, answers), models, store = source(tmp_path), tmp_path / "models", ("--state", tmp_path / "state.db")
    models.mkdir()
    assert not main(["convert", *map(str, arguments), "-o", str(models / "m.safetensors")])

    def expect(output, start, end):
        np.testing.assert_allclose(output, np.array(answers[start:end]), rtol=0, atol=1e-5, strict=True)

    def advance(session, start, end):
        expect(server.call("POST", f"{session}/sequence", input=X[start:end])["output"], start, end)

    def copies(session, name):
        snapshot = server.http.get(f"{session}/state").content
        assert server.http.put(f"/v1/sessions/{name}/state", content=snapshot).status_code == 200
        return [f"/v1/sessions/{name}", "/v1/sessions/" + server.call("POST", f"{session}/fork")["id"]]

    with serve(models, *store) as server:
        expect(server.call("POST", "/v1/models/m/infer", input=X)["output"], 0, len(X))
        first = server.open("m")
        for step in range(2):
            expect(server.call("POST", f"{first}/step", input=X[step])["output"][None], step, step + 1)
        young = copies(first, "young")
        advance(first, 2, 8)
        full = [first, *copies(first, "full")]
        assert server.http.get(f"{first}/cells").json() == {"layers": []}
    with serve(models, *store) as server:
        for sessions, start in ((young, 2), (full, 8)):
            for session in sessions:
                advance(session, start, len(X))
