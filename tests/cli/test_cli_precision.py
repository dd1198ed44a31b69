"""`qlstm convert --precision`, on a real ONNX file."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from onnx import TensorProto, helper, numpy_helper

from qlstm.cli import main
from qlstm.model import read_bundle
from random_models import random_integer_lstm
from tflite_models import TfliteFile

INPUTS, CELLS = 8, 16


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    constants = {
        "W": rng.normal(0, 0.3, (1, 4 * CELLS, INPUTS)).astype(np.float32),
        "R": rng.normal(0, 0.2, (1, 4 * CELLS, CELLS)).astype(np.float32),
        "axes": np.array([1]),
    }
    graph = helper.make_graph(
        [
            helper.make_node("LSTM", ["x", "W", "R"], ["h"], hidden_size=CELLS),
            helper.make_node("Squeeze", ["h", "axes"], ["y"]),
        ],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [5, 1, INPUTS])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [5, 1, CELLS])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    steps = rng.normal(0, 1, (200, INPUTS))
    np.save("steps.npy", steps)
    np.savetxt("steps.csv", steps[::-1], delimiter=",")
    np.save("short.npy", steps[:20])
    np.save("constant.npy", np.ones_like(steps))
    np.save("padded.npy", np.concatenate([steps, 0 * steps]))
    soundfile.write("sound.wav", 0.2 * steps.ravel(), 8000)


def convert(options, source="model.onnx"):
    return main(["convert", source, "-o", "out.safetensors", *options.split()])


def precisions():
    return [layer.precision for layer in read_bundle("out.safetensors").model.layers]


def test_a_float_source_stays_float(capsys):
    assert convert("") == 0
    assert precisions() == ["fp32"]
    assert "SNR" not in capsys.readouterr().out


def test_int8_reports_its_error_on_held_out_steps(capsys):
    assert convert("--precision int8 --calibrate steps.npy steps.csv") == 0
    assert precisions() == ["int8"]
    output = capsys.readouterr()
    assert "80 steps kept out of calibration (320 were used" in output.out
    assert re.search(r"0 +lstm +int8 +3\d\.\d dB.*\n +output\[\d+\] +2\d\.\d dB", output.out)
    assert "the worst 5 of 16 outputs" in output.out
    assert "Calibrating: 100%" in output.err


def test_the_scale_layer_is_announced_and_can_be_left_out(capsys):
    np.save("spectra.npy", np.load("steps.npy") * np.where(np.arange(INPUTS) == 0, 30, 0.5))
    assert convert("--precision int8 --calibrate spectra.npy --min-snr 0") == 0
    assert precisions() == ["fp32", "fp32", "int8"]
    assert "Added in float: a `scale` layer at the input" in capsys.readouterr().out
    assert convert("--precision int8 --calibrate spectra.npy --min-snr 0 --no-channel-scales") == 0
    assert precisions() == ["int8"]
    capsys.readouterr()
    assert convert("--precision int8-weights --calibrate spectra.npy") == 0
    columns = [line.index("->") for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert columns == [columns[0]] * 2


@pytest.mark.parametrize(
    ("precision", "data"), [("fp16", "all 200 steps given"), ("int8-weights", "40 steps kept out")]
)
def test_the_report_names_its_data(capsys, precision, data):
    assert convert(f"--precision {precision}") == 0
    assert precisions() == [precision]
    assert "Gaussian noise" in capsys.readouterr().out
    assert convert(f"--precision {precision} --calibrate steps.npy") == 0
    assert data in capsys.readouterr().out


def test_calibration_takes_the_columns_or_channel_that_is_picked():
    steps, bundle = np.load("steps.npy"), Path("out.safetensors")
    np.savetxt("wide.csv", np.c_[1000 + steps[:, 0], steps], delimiter=",")
    sound, _ = soundfile.read("sound.wav", dtype="int16")
    soundfile.write("stereo.wav", np.c_[sound // 9, sound], 8000)
    for clean, picked in (("steps.npy", "wide.csv --columns 2,3,4,5,6,7,8,9"), ("sound.wav", "stereo.wav --channel 2")):
        options = "--precision int8 " + "--sample-rate 8000 " * clean.endswith(".wav") + "--calibrate "
        assert convert(options + clean) == 0
        expected = bundle.read_bytes()
        assert convert(options + picked) == 0
        assert bundle.read_bytes() == expected


def test_an_audio_model_calibrates_on_a_wav():
    assert convert("--precision int8 --sample-rate 8000 --calibrate sound.wav") == 0
    assert read_bundle("out.safetensors").model.sample_rate == 8000


def test_a_layer_stays_finer_for_the_snr_limit_until_that_is_lowered(capsys):
    steps = np.load("steps.npy")
    steps[:160] *= 0.05  # calibration sees only a quiet part
    np.save("uneven.npy", steps)
    assert convert("--precision int8 --calibrate uneven.npy --min-snr 120") == 1
    output = capsys.readouterr()
    assert "expected at least 120 dB, so no bundle was written" in output.err
    assert "largest error" in output.out
    assert not Path("out.safetensors").exists()
    assert convert("--precision int8 --calibrate uneven.npy") == 0
    assert precisions() == ["int8-weights"]
    output = capsys.readouterr().out
    assert "Kept finer to reach 20 dB: layer 0 (lstm) in int8-weights." in output
    assert "beyond the calibrated range" not in output  # No layer that is left has a range.
    assert convert("--precision int8 --calibrate uneven.npy --min-snr -10") == 0
    assert "beyond the calibrated range" in capsys.readouterr().out
    assert precisions() == ["int8"]


def test_the_step_and_the_window_are_shown(capsys):
    assert convert("--sample-rate 8000") == 0
    assert re.search(r"A step takes 8 samples \(1 ms\)\. .* --hop", capsys.readouterr().out)
    assert convert("--window 5") == 0
    assert "A step takes 8 values." in capsys.readouterr().out
    assert main(["inspect", "out.safetensors"]) == 0
    assert "window  each output is from the latest 5 steps alone" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision int8", "give them with --calibrate"),
        ("--calibrate steps.npy", "without --precision"),
        ("--precision fp16 --columns 1,2", "without --calibrate"),
        ("--precision fp32 --calibrate steps.npy", "loses nothing in fp32"),
        ("--precision int8 --calibrate short.npy", "has 20 steps; expected at least 96"),
        ("--precision int8 --calibrate constant.npy", "every step of the calibration data is the same"),
        ("--precision int8 --calibrate padded.npy", "does not vary"),
        ("--precision int8 --calibrate sound.wav", "--sample-rate"),
        ("--precision fp16 --calibrate constant.npy", "every step of the data is the same"),
        ("--precision fp16 --min-snr 120", "expected at least 120 dB"),
        ("--precision fp16 --min-snr nan", "expected a number"),
        ("--sample-rate 0", "sample_rate is 0"),
    ],
)
def test_a_refusal_leaves_the_old_bundle(capsys, options, message):
    Path("out.safetensors").write_text("old")
    assert convert(options) == 1
    assert message in capsys.readouterr().err
    assert Path("out.safetensors").read_text() == "old"


def test_an_int8_source_takes_no_other_precision(capsys, tmp_path):
    layer = random_integer_lstm(np.random.default_rng(0), 5, 7)
    TfliteFile([1, 4, 5], layer.input).lstm(layer).save(tmp_path)
    assert convert("--precision int8", "model.tflite") == 0
    assert "holds the source exactly" in capsys.readouterr().out
    for options in ("--precision fp32", "--precision int8-weights"):
        assert convert(options, "model.tflite") == 1
        assert "already has int8 layers" in capsys.readouterr().err
