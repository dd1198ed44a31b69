"""A model that was trained on windows answers, at every step, as its file does on the latest steps."""

import numpy as np
import onnxruntime
import pytest

from onnx_graphs import WEIGHTS, graph, lstm
from qlstm import reference
from qlstm.cli import main
from qlstm.convert import Options, convert_file
from qlstm.errors import InvalidModel
from qlstm.model import read_bundle

RNG = np.random.default_rng(0)
N, X = 5, RNG.normal(size=(14, 3)).astype(np.float32)
CONSTANTS = {name + "2": np.concatenate([WEIGHTS[name], WEIGHTS[name][:, ::-1]]) for name in "WRB"} | {
    "K": RNG.normal(size=(3, 3, 2)),
    "D": RNG.normal(size=(8, 2)),
    "F": RNG.normal(size=(4 * N, 2)),
    "flat": [1, -1],
    "K3": RNG.normal(size=(3, 3, 3)),
    "back": [-1],
    "far": [-99],
    "zero": [0],
}
LAST = lstm(outputs="s, h") + "y = Tanh(h)"
BOTH_WAYS = (
    's, h = LSTM<hidden_size = 4, direction = "bidirectional">(x, W2, R2, B2) r = Reshape(h, flat) y = MatMul(r, D)'
)
CONVOLVED = "t = Transpose<perm = [1, 2, 0]>(x) c = Conv(t, K) u = Transpose<perm = [2, 0, 1]>(c) "
CONVOLVED += lstm("u", outputs="s, h") + "y = Tanh(h)"


def save(folder, body, length):
    (path := folder / f"{length}.onnx").write_bytes(graph(body, f"float[{length}, 1, 3] x", **CONSTANTS))
    return path


def on_windows(path, first=0):
    source = onnxruntime.InferenceSession(path)
    ends = range(first + 1, len(X) + 1)
    return [source.run(None, {"x": X[max(end - N, 0) : end, None]})[0].ravel() for end in ends]


@pytest.mark.parametrize("length", [N, "T"])
@pytest.mark.parametrize("body, first", [(LAST, 0), (BOTH_WAYS, 0), (CONVOLVED, 1)], ids=["last", "both", "convolved"])
def test_each_step_is_the_files_answer_on_the_steps_so_far_up_to_the_window(tmp_path, body, first, length):
    model = convert_file(save(tmp_path, body, length), Options(window=N))
    expected = on_windows(save(tmp_path, body, "T"), first)
    np.testing.assert_allclose(reference.run(model, X[None])[0, first:], expected, atol=1e-5)


def test_steps_that_a_slice_reverses_are_skipped_as_in_a_reverse_layer(tmp_path):
    same = "t = Transpose<perm = [1, 2, 0]>(x) c = Conv<pads = [1, 1]>(t, K3) u = Transpose<perm = [2, 0, 1]>(c) "
    sliced = "v = Slice(u, back, far, zero, back) " + lstm("v", outputs="s, h")
    models = [
        convert_file(save(tmp_path, same + cell + "y = Tanh(h)", N), Options(window=N))
        for cell in (sliced, lstm("u", 'direction = "reverse"', outputs="s, h"))
    ]
    np.testing.assert_allclose(*(reference.run(model, X[None]) for model in models), atol=1e-6)


def test_a_window_gives_the_same_in_any_pieces(tmp_path):
    model, states, pieces = convert_file(save(tmp_path, LAST, N), Options(window=N)), None, []
    for piece in np.split(X, [1, 3, 3, 10]):
        values, states = reference.advance(model, piece[None], states)
        pieces.append(model.wiring.result.read(values, "float32")[0])
    np.testing.assert_allclose(np.concatenate(pieces), reference.run(model, X[None])[0], atol=1e-6)


def test_a_flattened_head_counts_the_missing_outputs_as_zeros(tmp_path):
    path = save(tmp_path, lstm() + "r = Reshape(s, flat) y = MatMul(r, F)", N)
    windowed, carried = (reference.run(convert_file(path, Options(window=each)), X[None])[0] for each in (N, "none"))
    np.testing.assert_allclose(windowed[:N], carried[:N], atol=1e-6)
    np.testing.assert_allclose(windowed[N - 1 :], on_windows(path, N - 1), atol=1e-5)
    assert np.abs(windowed - carried).max() > 0.01


def test_an_onnx_file_that_answers_once_for_a_fixed_length_must_say_how_it_was_trained(tmp_path, capsys):
    command = ["convert", str(save(tmp_path, LAST, N)), "-o", str(bundle := tmp_path / "m.safetensors")]
    assert main(command) == 1 and not bundle.exists()
    assert "--window N (5," in (said := capsys.readouterr().err) and "--window none" in said
    for flag, window in (("3", 3), ("None", None)):
        assert not main([*command, "--window", flag]) and read_bundle(bundle).model.window == window
    assert convert_file(save(tmp_path, LAST, "T")).window is None


def test_what_cannot_stream_is_told_of_its_window(tmp_path):
    for options in (Options(), Options(window="none"), Options(window=N + 1)):
        with pytest.raises(InvalidModel, match=r"backwards.*--window with their number, which is 5"):
            convert_file(save(tmp_path, BOTH_WAYS, N), options)


def test_forecasters_trained_on_single_rows_answer_as_trained(shared, tmp_path, capsys):
    folder, bundle = shared / "cases/window-of-one", tmp_path / "m.safetensors"
    for source, flags, answers in (("onnx", ["--window", "1"], ""), ("keras", [], "_keras")):
        assert not main(["convert", str(folder / f"model.{source}"), "-o", str(bundle), *flags])
        assert ("--window 1" in capsys.readouterr().out) == (not flags)
        with np.load(folder / f"expected{answers}.npz") as arrays:
            found = reference.run(read_bundle(bundle).model, arrays["x"][None])[0]
            np.testing.assert_allclose(found, arrays["y"], atol=1e-5)
