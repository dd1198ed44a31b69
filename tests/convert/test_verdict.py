"""The quantizer's verdict is true of every output, whatever its unit, and layers stay finer where they must."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from qlstm import reference
from qlstm.cli import main
from qlstm.convert.accuracy import convert_precision
from qlstm.convert.quantize.rebuild import Rebuilt
from qlstm.convert.quantize.verdict import measure
from qlstm.model import FloatDense, Graph, Model, Signal, Tensor, gate_names, read_bundle
from qlstm.model.clipping import count_clipped_input
from random_models import random_float_lstm

CASES = Path(__file__).parents[1] / "fixtures/cases"
MEANS, SIZES = np.float32([15, 0.004, 101325]), np.float32([8, 0.001, 600])  # degrees, a ratio and pascals


def count_clipped(model, x):
    """For each step of one stream."""
    on_device = reference.count_clipped(model, reference.advance(model, model.encode(x[None]))[0])[0]
    return on_device + count_clipped_input(model, x)


def run(model, x):
    return model.decode(reference.run(model, x[None]), real=True)[0]


def snrs(expected, found):
    expected = expected.astype(np.float64)
    return 10 * np.log10(expected.var(axis=0) / np.square(found - expected).mean(axis=0))


def dense(weights, bias=0, activation="none"):
    outputs, inputs = np.shape(weights)
    tensors = {"weights": Tensor(np.float32(weights)), "bias": Tensor(np.float32(bias + np.zeros(outputs)))}
    return FloatDense(input=Signal(inputs), output=Signal(outputs), tensors=tensors, activation=activation)


def precisions(model):
    return [layer.precision for layer in model.layers if layer.kind in ("lstm", "dense")]


def convert_case(name, folder):
    case, bundle = CASES / name, folder / "case.safetensors"
    options = ["--window", "none", "--precision", "int8", "--calibrate", str(case / "calibrate.npy")]
    assert main(["convert", str(case / "model.onnx"), "-o", str(bundle), *options]) == 0
    with np.load(case / "expected.npz") as expected:
        return read_bundle(bundle).model, expected["x"], expected["y"]


@pytest.mark.parametrize("name", ["int8-input-scales", "int8-output-scales"])
def test_every_output_of_a_model_in_raw_units_is_right(name, tmp_path):
    model, x, y = convert_case(name, tmp_path)
    assert precisions(model) == ["int8", "int8"]
    assert snrs(y, run(model, x)).min() > 33
    assert not count_clipped(model, x).any()


@pytest.mark.slow
def test_shocks_are_counted_as_clipped(tmp_path):
    model, x, y = convert_case("int8-out-of-range", tmp_path)
    shocks = np.flatnonzero(count_clipped(model, x))
    assert shocks.tolist() == np.flatnonzero(np.abs(x).max(axis=1) > 2).tolist() != []
    assert snrs(y[: shocks[0]], run(model, x)[: shocks[0]]).min() > 20


def test_values_that_calibration_chose_to_clip_raise_no_alarm_but_larger_ones_do():
    rng, graph = np.random.default_rng(0), Graph()
    graph.output("y", graph.apply(random_float_lstm(rng, 32, 8), graph.map("Exp", graph.input("x", 32))))
    x = rng.normal(0, 2, (3000, 32)).astype(np.float32)
    x[7, 0] = 9.5  # One glitch must not hide what is far beyond the rest.
    model, _ = convert_precision(graph.model(), "int8", [x[:2000]], channel_scales=False)
    (codes,) = (layer.output for layer in model.layers if layer.kind == "quantize")
    assert (np.exp(x[2000:]) > codes.real_range[1]).any(axis=1).mean() > 0.03
    assert np.count_nonzero(count_clipped(model, x[2000:])) < 10
    assert count_clipped(model, np.full((1, 32), 9, np.float32)).tolist() == [32]


def weather(steps=2000, pace=1.0, noise=0.1):
    """Standardised readings."""
    cycles = np.sin(pace * np.arange(steps)[:, None] / [4, 7, 11]) * 1.4
    return np.float32(cycles + np.random.default_rng(0).normal(0, noise, cycles.shape))


def forecaster(readings, scalers):
    """A random LSTM with a head fitted to the next reading. `scalers` is none, kept or folded."""
    lstm = random_float_lstm(np.random.default_rng(1), 3, 24)
    h = np.c_[run(Model([lstm]), readings)[:-1], np.ones(len(readings) - 1)]
    fitted = np.linalg.solve(h.T @ h + 2 * np.eye(25), h.T @ readings[1:])
    weights, bias = fitted[:-1].T, fitted[-1]
    if scalers == "none":
        return Model([lstm, dense(weights, bias)])
    if scalers == "kept":
        graph = Graph()
        y = graph.apply(Model([lstm, dense(weights, bias)]), (graph.input("x", 3) - MEANS) / SIZES)
        graph.output("y", y * SIZES + MEANS)
        return graph.model()
    tensors = dict(lstm.tensors)
    for names in map(gate_names, lstm.gates):
        tensors[names.input_weights] = Tensor(matrix := lstm.values(names.input_weights) / SIZES)
        tensors[names.bias] = Tensor(lstm.values(names.bias) - matrix @ MEANS)
    return Model([replace(lstm, tensors=tensors), dense(weights * SIZES[:, None], bias * SIZES + MEANS)])


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("scalers", ["kept", "folded"])
@pytest.mark.slow
def test_raw_units_quantize_as_well_as_standardised_ones(scalers, window):
    readings = weather()
    plain, model = (forecaster(readings, each).with_window(window) for each in ("none", scalers))
    raw = readings * SIZES + MEANS
    converted, report = convert_precision(model, "int8", [raw], min_snr=20)
    assert (converted.window, precisions(converted)) == (window, ["int8", "int8"])
    assert [row.precision for row in report.errors.layers if row.kind != "map"] == ["int8", "int8"]
    assert ("a scaler at the input and a scaler at the output" in str(report)) == (scalers == "folded")
    standard = snrs(run(plain, readings), run(convert_precision(plain, "int8", [readings])[0], readings))
    assert (snrs(run(model, raw), run(converted, raw)) > np.maximum(standard - 2, 25)).all()
    assert count_clipped(converted, (MEANS + SIZES * np.float32([[0, 0, 0], [9, 0, -9]]))).tolist() == [0, 2]


def test_noise_for_a_report_is_in_the_scaler_s_units():
    readings = weather()
    plain, scaled = (convert_precision(forecaster(readings, each), "int8-weights")[1] for each in ("none", "kept"))
    assert scaled.snr == pytest.approx(plain.snr, abs=0.5)


def test_a_forecast_is_not_left_worse_than_repeating_the_last_reading():
    readings = weather(4000, pace=0.04, noise=0.001)
    model = Model([dense(np.eye(3))])
    repeating = np.square(np.diff(readings, axis=0)).mean(axis=0)
    rounded, report = convert_precision(model, "int8", list(readings.reshape(5, -1, 3)))
    assert snrs(readings, run(rounded, readings)).min() > 35
    assert report.snr < 20
    assert "forecast" in str(report)
    finer, _ = convert_precision(model, "int8", list(readings.reshape(5, -1, 3)), min_snr=20)
    assert (np.square(run(finer, readings) - readings).mean(axis=0) < repeating / 10).all()


def test_a_windowed_model_is_calibrated_on_windows():
    lstm = random_float_lstm(np.random.default_rng(0), 1, 1)
    values = {name: np.zeros_like(tensor.values) for name, tensor in lstm.tensors.items()}
    values |= dict.fromkeys(("forget_gate_bias", "input_gate_bias", "output_gate_bias"), (7,))
    values["input_to_cell_weights"] = [[0.01]]
    adder = Model([replace(lstm, tensors={name: Tensor(np.float32(each)) for name, each in values.items()})], window=3)
    x = np.random.default_rng(0).uniform(0, 1, (600, 1)).astype(np.float32)
    converted, report = convert_precision(adder, "int8", [x])
    assert converted.output.scale < 0.04 / 255  # with its state carried on, the sum would reach 1
    assert report.snr == pytest.approx(snrs(run(adder, x[480:]), run(converted, x[480:]))[0], abs=0.01)


def verdict(source, other):
    x = np.random.default_rng(0).normal(size=(500, source.input.size)).astype(np.float32)
    return measure(Model([source]), Rebuilt(Model([other]), [0]), [x]).outputs[0]


@pytest.mark.parametrize(("activation", "size", "bias"), [("none", 1e-3, 100), ("sigmoid", 0.3, -3)])
def test_one_ruined_output_among_many_is_the_verdict(activation, size, bias):
    weights, biases = np.random.default_rng(1).normal(size=(257, 16)) / 4, np.zeros(257)
    weights[200], biases[200] = size * weights[200], bias
    ruined = weights * (np.arange(257) != 200)[:, None]
    worst = verdict(dense(weights, biases, activation), dense(ruined, biases, activation))
    assert worst.name == "output[200]"
    assert worst.snr < 15


@pytest.mark.parametrize(("outputs", "passes"), [(257, True), (2, False)])
def test_only_a_mask_s_quiet_bin_may_round_to_zero(outputs, passes):
    weights, quiet = np.random.default_rng(1).normal(size=(outputs, 16)) / 4, np.arange(outputs) == 1
    worst = verdict(dense(weights, -8 * quiet, "sigmoid"), dense(weights, -80 * quiet, "sigmoid"))
    assert (worst.snr >= 20) == passes


def test_only_the_layer_at_fault_stays_finer_and_no_finer_than_it_must():
    rng = np.random.default_rng(0)
    graph = Graph()
    x = graph.input("x", 4)
    for name, sizes in (("even", 1), ("uneven", [[1], [1e-3]]), ("other", 1)):
        graph.output(name, graph.apply(dense(rng.normal(size=(2, 4)) * sizes), x))
    model, streams = graph.model(), [np.float32(rng.uniform(-1, 1, (2000, 4)))]
    converted, report = convert_precision(model, "int8", streams, channel_scales=False, min_snr=20)
    assert precisions(converted) == ["int8", "int8-weights", "int8"]
    assert "output uneven[1] had" in str(report)
    assert "20 dB: layer 1 (dense) in int8-weights." in str(report)
    assert snrs(run(model, streams[0]), run(converted, streams[0])).min() > 20
    assert precisions(convert_precision(model, "int8", streams, min_snr=60)[0]) == ["fp16"] * 3
