"""What the recipe of DeepFilterNet3 puts around its networks, and the rewrites that make their convolutions cheaper."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from deepfilternet_files import STAND_IN_NETWORKS
from qlstm import reference
from qlstm.convert.deepfilternet import BAND_WIDTHS
from qlstm.convert.optimise.convolutions import with_cheaper_convolutions
from qlstm.convert.recipe import RECIPES
from qlstm.engine import Pipeline
from qlstm.model import Conv1d, Conv2d, Graph, Model, Signal, Tensor


@pytest.fixture(scope="module")
def samples():
    """Noise that grows louder, after digital silence."""
    noise = np.random.default_rng(0).uniform(-1, 1, (12, 480)) * np.linspace(-0.1, 0.5, 12).clip(0)[:, None]
    return noise.astype(np.float32)


def denoised(samples):
    """The makers' method, one step after another."""
    networks = {name: onnxruntime.InferenceSession(data) for name, data in STAND_IN_NETWORKS.items()}
    window = np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(960) + 0.5) / 960) ** 2)
    mean_level, mean_magnitude = np.linspace(-60, -90, 32), np.linspace(0.001, 0.0001, 96)
    padded, spectra = np.pad(samples.ravel(), (480, 0)), [np.zeros(481, complex)] * 4
    output = np.zeros(len(padded))
    for start in range(0, samples.size, 480):
        spectra.append(spectrum := np.fft.rfft(padded[start : start + 960] * window) / 960)
        bands = np.split(np.abs(spectrum) ** 2, np.cumsum(BAND_WIDTHS)[:-1])
        level = 10 * np.log10([band.mean() + 1e-10 for band in bands])
        mean_level = 0.99 * mean_level + 0.01 * level
        mean_magnitude = 0.99 * mean_magnitude + 0.01 * np.abs(spectrum[:96])
        low = spectrum[:96] / np.sqrt(mean_magnitude)
        features = {"feat_erb": np.float32([level - mean_level]) / 40, "feat_spec": np.float32([[low.real, low.imag]])}
        emb, c0 = networks["enc.onnx"].run(None, features)
        (gains,), (coefs,) = (
            networks["erb_dec.onnx"].run(None, {"emb": emb}),
            networks["df_dec.onnx"].run(None, {"c0": c0}),
        )
        clean = spectra[-3] * np.repeat(gains, BAND_WIDTHS)
        clean[:96] = (np.array(spectra[-5:]).T[:96] * coefs[0].view(np.complex64)).sum(axis=1)
        output[start : start + 960] += np.fft.irfft(clean) * 960 * window
    return output[:-480].reshape(samples.shape)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8-weights"])
def test_each_precision_follows_the_makers_method(samples, precision):
    model = RECIPES["deepfilternet3"].build(STAND_IN_NETWORKS, precision)
    means = next(layer for layer in model.layers if layer.kind == "rnn")
    assert means.tensors["input_weights"].real().ravel() == pytest.approx([0, 0, 1], abs=1e-7)
    tolerance = {"fp32": 1e-5, "fp16": 1e-3, "int8-weights": 1e-2}[precision]  # for the stand-ins' own matrix
    np.testing.assert_allclose(reference.run(model, samples[None])[0], denoised(samples), atol=tolerance)


@pytest.mark.exactness
def test_a_batch_takes_several_steps_of_a_session(device, samples):
    pipeline = Pipeline(device, RECIPES["deepfilternet3"].build(STAND_IN_NETWORKS), rows=4, precompile=False)
    assert pipeline.max_steps >= len(samples)
    np.testing.assert_allclose(pipeline.infer(samples[None])[0], denoised(samples), atol=1e-4)
    pipeline.close()


def test_a_running_mean_that_silence_has_brought_to_zero_does_no_harm():
    model = RECIPES["deepfilternet3"].build(STAND_IN_NETWORKS)
    means = next(layer for layer in model.layers if layer.kind == "rnn")
    layers = [
        replace(layer, tensors={**layer.tensors, "fresh": Tensor(np.zeros(128, np.float32))})
        if layer is means
        else layer
        for layer in model.layers
    ]
    assert not reference.run(Model(layers, wiring=model.wiring), np.zeros((1, 4, 480), np.float32)).any()


@pytest.mark.parametrize(
    ("channels", "outputs", "activation", "kinds"),
    [
        (2, 16, "none", ["context", "conv2d"]),  # Merged, as at the encoder's start
        (2, 16, "relu", ["context", "conv2d", "conv1d"]),
        (16, 4, "none", ["conv2d", "overlap_add", "conv1d"]),  # With partial sums, as in the filters' decoder
        (16, 4, "relu", ["context", "conv2d", "conv1d"]),
    ],
)
def test_cheaper_convolutions_compute_the_same(channels, outputs, activation, kinds):
    random, taps, width = np.random.default_rng(0), 3, 7

    def tensor(*shape):
        return Tensor(random.normal(size=shape).astype(np.float32))

    between = Signal((width - 1) * outputs)
    over_time = Conv2d(
        input=Signal(taps * width * channels),
        output=between,
        tensors={"weights": tensor(outputs, taps, 2, channels // 2)},
        size=(taps, width),
        groups=2,
        activation=activation,
    )
    tensors = {"weights": tensor(outputs, 1, outputs), "bias": tensor(outputs)}
    pointwise = Conv1d(input=between, output=between, tensors=tensors, activation="relu")
    graph = Graph()
    latest = graph.window(graph.input("x", channels, width), over_time.input.size).reshape(taps, channels, width)
    graph.output("y", graph.apply(pointwise, graph.apply(over_time, latest.transpose(0, 2, 1))))
    model = graph.model()

    cheaper = with_cheaper_convolutions(model)
    assert [layer.kind for layer in cheaper.layers] == kinds
    assert cheaper.state_bytes <= model.state_bytes
    steps = tensor(2, 6, model.input.size).values
    np.testing.assert_allclose(reference.run(cheaper, steps), reference.run(model, steps), atol=1e-4)
