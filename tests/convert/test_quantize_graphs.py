"""Changes of precision in models that branch, feed back, or have the general layers."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.convert.accuracy import convert_precision
from qlstm.convert.quantize import calibrate, quantize
from qlstm.convert.quantize.precisions import in_precisions
from qlstm.errors import InvalidModel
from qlstm.model import Context, Embedding, FloatDense, Model, Rnn, Signal, Tensor, bundle_bytes, parse_bundle
from random_drafts import Speller, random_model
from random_models import random_float_lstm


def noise(model, seed=0, steps=60):
    return np.random.default_rng(seed).normal(size=(4, steps, model.input.size)).astype(np.float32)


def snr(model, converted, x=None):
    x = noise(model, 1) if x is None else x
    expected, found = (each.decode(reference.run(each, x), real=True) for each in (model, converted))
    return 10 * np.log10(np.square(expected).sum() / max(np.square(found - expected).sum(), 1e-30))


def int8_of(model):
    return parse_bundle("model", bundle_bytes(quantize(model, "int8", calibrate(model, list(noise(model)))))).model


def layout(model):
    return " ".join(f"{layer.kind}:{layer.output.dtype}" for layer in model.layers).replace(":float32", "")


def dense(speller, x, outputs):
    return speller.dense(x, outputs, bias=False)


def test_each_value_is_converted_once_however_many_read_it():
    speller = Speller(0)
    graph, x = speller.graph, speller.graph.input("x", 6)
    h, gate = graph.apply(random_float_lstm(speller.rng, 6, 6), x), dense(speller, x, 6)
    graph.output("masked", h * x + gate)
    graph.output("both", graph.concatenate([h, dense(speller, h, 2)]))
    converted = int8_of(model := graph.model())
    assert layout(converted) == "quantize:int8 lstm:int8 dense:int8 dequantize map dequantize map dense:int8 dequantize"
    assert (converted.inputs, converted.outputs) == (model.inputs, model.outputs)
    assert snr(model, converted) > 28


def test_codes_of_two_scales_are_joined_as_real_values():
    speller = Speller(0)
    graph, x = speller.graph, speller.graph.input("x", 6)
    graph.output("y", dense(speller, graph.concatenate([dense(speller, x[:3], 4), dense(speller, x[3:], 4), [1]]), 2))
    converted = int8_of(model := graph.model())
    assert layout(converted).endswith("dequantize dequantize quantize:int8 dense:int8")
    assert snr(model, converted, noise(model)) > 28  # on input that is not clipped


def test_a_model_that_feeds_back_is_calibrated_and_measured():
    speller = Speller(0)
    graph = speller.graph
    last = graph.state(np.full(4, 0.5))
    h = graph.apply(random_float_lstm(speller.rng, 8, 8), graph.input("x", 4), last)
    graph.keep(last, y := dense(speller, h, 4))
    graph.output("y", y)
    model = graph.model(sample_rate=8000, lag=3)
    x = noise(model, 1, steps=60) / 2
    converted, report = convert_precision(model, "int8", [*noise(model) / 2, x[0]], channel_scales=False)
    assert (converted.feeds_back, converted.sample_rate, converted.lag) == (True, 8000, 3)
    audio, found = (each.decode(reference.run(each, x[:1]), real=True) for each in (model, converted))
    assert report.snr == pytest.approx(10 * np.log10(audio.var() / np.square(found - audio).mean()), abs=0.01)
    assert report.snr > 25


def test_fresh_state_that_is_not_zero_becomes_codes():
    speller = Speller(0)
    lstm = random_float_lstm(speller.rng, 4, 8)
    fresh = {"fresh_cell_state": Tensor(6 * speller.normal(8)), "fresh_output_state": Tensor(speller.normal(8))}
    context = Context(input=Signal(8), output=Signal(16), tensors={"fresh": Tensor(speller.normal(8) / 4)})
    converted = int8_of(model := Model([replace(lstm, tensors={**lstm.tensors, **fresh}), context]))
    assert layout(converted) == "lstm:int8 context:int8"
    assert snr(model, converted, noise(model, 1, steps=1)) > 30


def test_an_lstm_with_hard_sigmoids_stays_float():
    speller = Speller(0)
    lstm = replace(random_float_lstm(speller.rng, 4, 8), gate_slope=0.2)
    head = FloatDense(input=Signal(8), output=Signal(2), tensors={"weights": speller.weights(2, 8)})
    assert layout(int8_of(Model([lstm, head]))) == "lstm quantize:int8 dense:int8"
    with pytest.raises(InvalidModel, match="hard sigmoids"):
        int8_of(Model([lstm]))


def test_a_layer_can_be_kept_in_a_higher_precision():
    rng = np.random.default_rng(0)
    model = Model([random_float_lstm(rng, 6, 6) for _ in range(3)])
    converted, ends = in_precisions(model, ["int8", "fp16", "int8"], calibrate(model, list(noise(model))))
    assert [converted.layers[end].precision for end in ends] == ["int8", "fp16", "int8"]
    assert snr(model, converted) > 28


def general_model(kind):
    speller = Speller(0)
    graph, x = speller.graph, speller.graph.input("x", 4, 4, 8)
    tensors = {"input_weights": speller.weights(24, 8), "recurrent_weights": speller.weights(24, 8)}
    gru = Rnn(input=Signal(128), output=Signal(128), cell="gru", length=4, tensors=tensors)
    graph.output("y", graph.apply(gru, x) if kind == "rnn" else speller.convolution(x, 4, (2, 3)))
    return graph.model()


@pytest.mark.parametrize("kind", ["rnn", "conv2d"])
def test_the_general_layers_take_each_weight_precision_and_gain_from_data(kind):
    model = general_model(kind)
    for precision, least in (("fp16", 55), ("int8-weights", 30)):
        converted = quantize(model, precision)
        assert converted.layers[0].precision == precision
        assert snr(model, converted) > least
    rng = np.random.default_rng(0)
    alike = np.float32(rng.normal(size=(8, 60, 1)) + 0.1 * rng.normal(size=(8, 60, 128))) / 2
    guided, _ = convert_precision(model, "int8-weights", list(alike[:5]))
    assert snr(model, guided, alike[5:]) > snr(model, converted, alike[5:]) + 2


def test_noise_for_a_report_has_token_ids_where_a_port_takes_them():
    speller = Speller(0)
    graph = speller.graph
    table = Embedding(input=Signal(1), output=Signal(4), tensors={"weights": speller.weights(9, 4)})
    graph.output("y", graph.apply(table, graph.input("id", 1, vocabulary=9)) * graph.input("gain", 4))
    assert convert_precision(graph.model(), "fp16")[1].snr > 60


def test_random_graphs_stay_close_in_int8():
    models = [model for model in map(random_model, range(0, 160, 4)) if "dense" in layout(model)]
    assert len(models) > 15
    for model in models:
        assert snr(model, int8_of(model), noise(model)) > 20
