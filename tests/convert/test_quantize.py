"""Calibration and changes of precision, checked against the float reference."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.convert.accuracy import convert_precision
from qlstm.convert.quantize import Ranges, calibrate, quantize
from qlstm.convert.quantize.histogram import Histogram
from qlstm.convert.quantize.rounding import compensated_codes, input_matrices
from qlstm.convert.quantize.streams import hold_out
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import (
    Context,
    Conv1d,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatSoftmax,
    LayerNorm,
    Model,
    Signal,
    Tensor,
    bundle_bytes,
    parse_bundle,
)
from random_models import random_float_lstm, random_matrix, random_vector

OPTIONS = list(itertools.product([False, True], [False, True], [False, True], [None, 10]))


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def dense(rng, inputs, outputs, activation="none"):
    tensors = {"weights": random_matrix(rng, (outputs, inputs)), "bias": random_vector(rng, outputs)}
    return FloatDense(input=Signal(inputs), output=Signal(outputs), tensors=tensors, activation=activation)


def with_tensors(layer, **values):
    return replace(layer, tensors={**layer.tensors, **{k: Tensor(np.float32(v)) for k, v in values.items()}})


def noise(rng, model, streams=4, steps=50):
    return rng.normal(0, 1, (streams, steps, model.input.size)).astype(np.float32)


def run(model, values):
    return model.decode(reference.run(model, values), real=True)


def snr(expected, found):
    return 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum())


def int8_of(rng, model, only=None):
    """The int8 model, and its SNR on fresh noise."""
    converted = quantize(model, "int8", calibrate(model, list(noise(rng, model))), only)
    values = noise(rng, model)
    return converted, snr(run(model, values), run(converted, values))


def layout(model):
    return " ".join(f"{layer.kind}:{layer.output.dtype}" for layer in model.layers).replace(":float32", "")


@pytest.mark.parametrize(("cifg", "peephole", "layer_norm", "outputs"), OPTIONS)
def test_every_lstm_option_in_int8(rng, cifg, peephole, layer_norm, outputs):
    layer = random_float_lstm(rng, 12, 24, outputs, cifg=cifg, peephole=peephole, layer_norm=layer_norm)
    converted, ratio = int8_of(rng, Model([layer]))
    assert layout(converted) == "lstm:int8"
    assert ratio > 30


def test_clips_carry_over(rng):
    converted, ratio = int8_of(rng, Model([random_float_lstm(rng, 12, 24, 10, cell_clip=0.4, projection_clip=0.3)]))
    assert converted.output.zero_point == 0
    assert ratio > 30


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("weight", [0, 1e-9])
def test_a_bias_survives_weights_that_are_next_to_nothing(rng, layer_norm, weight):
    layer = with_tensors(
        random_float_lstm(rng, 12, 16, layer_norm=layer_norm),
        input_to_forget_weights=np.full((16, 12), weight),
        **({"forget_layer_norm_weights": np.full(16, weight)} if layer_norm else {}),
    )
    head = with_tensors(dense(rng, 16, 4), weights=np.full((4, 16), weight))
    assert int8_of(rng, Model([layer]))[1] > 30
    assert int8_of(rng, Model([layer, head]))[1] > 30


def test_a_runaway_cell_does_not_set_the_cell_scale(rng):
    runaway = np.arange(16) == 0
    biases = dict.fromkeys(("forget_gate_bias", "input_gate_bias", "cell_bias"), 20 * runaway)
    model = Model([with_tensors(random_float_lstm(rng, 8, 16), **biases)])
    values = noise(rng, model, 1, 500)
    assert reference.run_layer(model.layers[0], values)[1]["cell_state"].max() > 400
    converted = quantize(model, "int8", calibrate(model, list(values)))
    assert converted.layers[0].cell_scale == 2**-10
    assert snr(run(model, values), run(converted, values)) > 30


def test_a_cell_that_counts_gets_room_to(rng):
    layer = random_float_lstm(rng, 1, 1)
    layer = with_tensors(layer, **{name: np.zeros_like(tensor.values) for name, tensor in layer.tensors.items()})
    gates = dict.fromkeys(("forget_gate_bias", "input_gate_bias", "output_gate_bias"), (20,))
    model = Model([with_tensors(layer, input_to_cell_weights=[[5]], **gates)])
    up_and_down = np.tile(np.repeat(np.float32([1, -1]), 25), 4)[:, None]
    assert quantize(model, "int8", calibrate(model, [up_and_down])).layers[0].cell_scale == 2**-10


def test_an_outlier_does_not_set_the_input_scale(rng):
    model = Model([random_float_lstm(rng, 12, 24)])
    values = noise(rng, model)
    values[0, 7, 3] = 100
    converted = quantize(model, "int8", calibrate(model, list(values)))
    assert converted.input.scale < 100 / 255 / 3


def test_the_histogram_clips_a_long_tail_and_keeps_a_flat_range(rng):
    tailed, flat = Histogram(), Histogram()
    tailed.add(rng.laplace(size=10**6))
    flat.add(rng.uniform(0, 3, 10**5))
    assert 8 < tailed.least_error_range()[1] < 11 < tailed.extremes[1]
    assert flat.least_error_range() == pytest.approx((0, 3), abs=0.01)


@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "sigmoid", "tanh"])
def test_dense_layers_in_int8(rng, activation):
    model = Model([dense(rng, 6, 12, activation), random_float_lstm(rng, 12, 16), dense(rng, 16, 5, activation)])
    converted, ratio = int8_of(rng, model)
    assert {layer.precision for layer in converted.layers} == {"int8"}
    assert ratio > 28


@pytest.mark.parametrize(
    ("classes", "log", "ending"),
    [(5, False, "softmax:int8"), (5, True, "dequantize softmax"), (100, False, "dequantize softmax")],
)
def test_softmax_is_int8_only_where_256_codes_hold_it(rng, classes, log, ending):
    softmax = FloatSoftmax(input=Signal(classes), output=Signal(classes), log=log)
    converted, ratio = int8_of(rng, Model([random_float_lstm(rng, 6, 16), dense(rng, 16, classes), softmax]))
    assert layout(converted) == f"lstm:int8 dense:int8 {ending}"
    assert ratio > 30


@pytest.fixture
def mixed(rng):
    norm = {"weights": random_vector(rng, 16, mean=1), "bias": random_vector(rng, 16)}
    layers = [
        Conv1d(input=Signal(8), output=Signal(12), tensors={"weights": random_matrix(rng, (4, 2, 2))}),
        random_float_lstm(rng, 12, 16),
        LayerNorm(input=Signal(16), output=Signal(16), tensors=norm),
        random_float_lstm(rng, 16, 16),
        FloatActivation(input=Signal(16), output=Signal(16), function="relu"),
        Context(input=Signal(16), output=Signal(32)),
        dense(rng, 32, 3),
    ]
    return Model(layers, sample_rate=8000)


@pytest.mark.parametrize(
    ("only", "ending"),
    [(None, "activation:int8 context:int8 dense:int8"), ({"lstm"}, "dequantize activation context dense")],
)
def test_layers_with_no_integer_form_stay_float(rng, mixed, only, ending):
    converted, ratio = int8_of(rng, mixed, only)
    assert layout(converted) == f"conv1d quantize:int8 lstm:int8 dequantize layer_norm quantize:int8 lstm:int8 {ending}"
    assert parse_bundle("mixed", bundle_bytes(converted)).model.sample_rate == 8000
    assert ratio > 28


@pytest.mark.parametrize(("precision", "least"), [("fp16", 60), ("int8-weights", 35)])
def test_smaller_weights(rng, mixed, precision, least):
    converted, values = quantize(mixed, precision), noise(rng, mixed)
    assert [layer.precision for layer in converted.layers if layer.kind in ("conv1d", "lstm", "dense")] == [
        precision
    ] * 4
    assert snr(run(mixed, values), run(converted, values)) > least
    widened, report = convert_precision(converted, "fp32")
    assert report is None
    assert {layer.precision for layer in widened.layers} == {"fp32"}
    np.testing.assert_array_equal(run(widened, values), run(converted, values))


def test_token_models(rng):
    table = Embedding(input=Signal(1, "int32"), output=Signal(8), tensors={"weights": random_matrix(rng, (50, 8))})
    model = Model([table, random_float_lstm(rng, 8, 16)])
    converted, report = convert_precision(model, "int8", [rng.integers(50, size=(300, 1))])
    assert layout(converted) == "embedding quantize:int8 lstm:int8"
    assert report.snr > 30
    assert "random token ids" in convert_precision(model, "fp16")[1].data


@pytest.mark.slow
def test_the_report_is_the_error_on_the_steps_held_out(rng, mixed):
    stream = noise(rng, mixed, 1, 5500)[0]  # its last fifth spans two pieces
    converted, report = convert_precision(mixed, "int8", [stream])
    other_ending = np.concatenate([stream[:4400], stream[4400:] / 3])
    assert bundle_bytes(converted) == bundle_bytes(convert_precision(mixed, "int8", [other_ending])[0])
    held = stream[None, 4400:]
    expected, found = run(mixed, held)[0], run(converted, held)[0]
    worst = (expected.var(axis=0) / np.square(found - expected).mean(axis=0)).min()
    assert report.snr == pytest.approx(10 * np.log10(worst), abs=0.05)
    assert [layer.kind for layer in report.errors.layers] == [layer.kind for layer in mixed.layers]


@pytest.mark.parametrize("lengths", [[100], [10] * 10, [1] * 100, [500, 3, 3, 3, 3], [3, 3, 3, 3, 500], [4] * 24])
def test_holding_out_shares_no_step_and_loses_none(lengths):
    steps = np.arange(sum(lengths))
    kept, held = (np.concatenate(part) for part in hold_out(np.split(steps, np.cumsum(lengths)[:-1])))
    assert sorted([*kept, *held]) == list(steps)
    assert 0.1 <= len(held) / len(steps) <= 0.3


def test_ranges_go_through_json_and_fit_only_their_model(rng, mixed):
    ranges = calibrate(mixed, list(noise(rng, mixed)))
    data = json.loads(json.dumps(ranges.to_dict()))
    assert Ranges.from_dict(data) == ranges
    with pytest.raises(InvalidInput, match="the ranges are for the layers conv1d"):
        quantize(Model(mixed.layers[1:]), "int8", ranges)
    with pytest.raises(InvalidInput, match="format 2"):
        Ranges.from_dict(data | {"format": 2})
    data["layers"][1]["ranges"]["input"] = [0, float("nan")]
    with pytest.raises(InvalidInput, match="malformed"):
        Ranges.from_dict(data)


def test_refusals(rng):
    model = Model([random_float_lstm(rng, 4, 8)])
    with pytest.raises(InvalidModel, match=r"layer 0 \(lstm\) has the activation relu"):
        quantize(Model([random_float_lstm(rng, 4, 8, activation="relu")]), "int8")
    with pytest.raises(InvalidModel, match="already has int8 layers"):
        quantize(int8_of(rng, model)[0], "fp16")
    with pytest.raises(InvalidModel, match="65504"):
        quantize(Model([with_tensors(dense(rng, 1, 1), weights=[[1e5]])]), "fp16")
    with pytest.raises(InvalidInput, match="without ranges"):
        quantize(model, "int8")
    with pytest.raises(InvalidInput, match="layer kind 'gru'"):
        quantize(model, "fp16", only={"gru"})
    with pytest.raises(InvalidInput, match="there are 10 steps"):
        calibrate(model, list(noise(rng, model, 1, 10)))
    with pytest.raises(InvalidInput, match="NaN or infinity on the calibration data"):
        calibrate(Model([with_tensors(dense(rng, 4, 1), weights=[[1e30] * 4])]), list(1e30 * noise(rng, model)))


def test_a_cell_that_never_forgets_keeps_its_value(rng):
    layer = random_float_lstm(rng, 1, 1)
    layer = with_tensors(layer, **{name: np.zeros_like(tensor.values) for name, tensor in layer.tensors.items()})
    gates = dict.fromkeys(("forget_gate_bias", "input_gate_bias", "output_gate_bias"), (20,))
    model = Model([with_tensors(layer, input_to_cell_weights=[[1]], **gates)])
    pulse = np.float32(0.6 * (np.arange(1000) < 2))[None, :, None]
    converted = quantize(model, "int8", calibrate(model, [pulse[0, :100]]))
    finer = Model([replace(converted.layers[0], cell_scale=2**-11)])
    assert snr(run(model, pulse), run(converted, pulse)) > 40 > 25 > snr(run(model, pulse), run(finer, pulse))


def test_compensated_rounding_cancels_errors_on_correlated_input(rng):
    values = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 32))
    steps = rng.uniform(-127, 127, (16, 32))
    codes = compensated_codes(steps, values[:200].T @ values[:200], 127)
    assert np.abs(codes).max() <= 127
    exact, compensated, nearest = (values[200:] @ weights.T for weights in (steps, codes, np.rint(steps)))
    assert snr(exact, compensated) > snr(exact, nearest) + 6
    for moment in (np.eye(32), np.zeros((32, 32))):
        np.testing.assert_array_equal(compensated_codes(steps, moment, 127), np.rint(steps))


@pytest.mark.parametrize("precision", ["int8", "int8-weights"])
@pytest.mark.parametrize("first", ["lstm", "dense"])
def test_uneven_channels_get_a_scale_layer(rng, precision, first):
    sizes = np.geomspace(0.1, 10, 12)
    layer = random_float_lstm(rng, 12, 16) if first == "lstm" else dense(rng, 12, 16)
    even = Model([layer, dense(rng, 16, 4)])
    layer = with_tensors(layer, **{name: layer.values(name) / sizes for name in input_matrices(layer)})
    model, values = Model([layer, even.layers[1]]), noise(rng, even, 5)
    values[..., 5] = 0
    scaled, report = convert_precision(model, precision, list(values * sizes))
    plain, plain_report = convert_precision(model, precision, list(values * sizes), channel_scales=False)
    assert parse_bundle("scaled", bundle_bytes(scaled)).model.layers[0].kind == "scale"
    assert report.snr > plain_report.snr + 6
    assert "--no-channel-scales" in str(report)
    assert {layer.precision for layer in plain.layers} == {precision}
    assert "scale" not in layout(convert_precision(even, precision, list(values))[0])


def dtln_snr(model, precision, streams, spectra, mask, start, **options):
    converted, _ = convert_precision(model, precision, streams, **options)
    ratio = snr(mask[start:], run(converted, spectra[None])[0, start:])
    print(f"{precision}, {sum(map(len, streams))} frames to calibrate, {options}: {ratio:.1f} dB")
    return ratio


@pytest.fixture(scope="module")
def dtln(shared):
    with np.load(shared / "models/dtln/expected.npz") as recorded:
        return convert_file(shared / "models/dtln/model_1.onnx"), recorded["x"], recorded["y"]


def test_dtln(dtln):
    model, spectra, mask = dtln
    samples, test = [spectra[:300]], (spectra, mask, 300)
    assert dtln_snr(model, "int8-weights", samples, *test) >= 40
    assert dtln_snr(model, "int8", samples, *test) >= 28
    assert dtln_snr(model, "int8-weights", samples, *test, channel_scales=False) >= 35
    assert dtln_snr(model, "int8", samples, *test, channel_scales=False) >= 20
    assert dtln_snr(model, "int8-weights", [], *test) >= 30


@pytest.mark.slow
def test_dtln_on_another_recording(dtln, shared):
    model, noisy, _ = dtln
    sound, _ = soundfile.read(shared / "models/speech/speech_16k.wav", dtype="float32")
    spectra = np.abs(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(sound, 512)[::128]))[:3000]
    test = spectra, run(model, spectra[None])[0], 1500
    for streams, least_weights, least_int8 in (([noisy[:300]], 36, 16), ([spectra[:1500]], 40, 22)):
        assert dtln_snr(model, "int8-weights", streams, *test) >= least_weights
        assert dtln_snr(model, "int8", streams, *test) >= least_int8
    assert dtln_snr(model, "int8-weights", [], *test) >= 34
