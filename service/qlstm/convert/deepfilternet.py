"""DeepFilterNet3: the features and filters around its makers' three networks."""

from pathlib import Path

import numpy as np

from qlstm.convert import convert_file
from qlstm.convert.optimise.convolutions import with_cheaper_convolutions
from qlstm.model import Array, Graph, Model, Rnn, Signal, Tensor
from qlstm.model.graph import Value

BLOCK, HOP = 960, 480
BAND_WIDTHS = np.array([2] * 13 + [5, 5, 7, 7, 8, 10, 12, 13, 15, 18, 20, 24, 28, 31, 37, 42, 50, 56, 67])  # in bins
LOW_BINS, TAPS = 96, 5  # Each low bin gets a filter over the latest spectra. The others get their band's gain.
LOOKAHEAD = 2  # The networks' answer is for the spectrum of this many steps ago.
_MEAN_KEEPS = 0.99  # of a running mean, in each step


def deepfilternet3(folder: Path) -> Model:
    """An encoder feeds two decoders, of which one gives the low bins' filters and the other the bands' gains."""
    window = np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(BLOCK) + 0.5) / BLOCK) ** 2)  # the Vorbis window

    graph = Graph()
    spectrum = graph.stft(graph.input("input", HOP), BLOCK, window / BLOCK)
    encoded = _run(folder / "enc.onnx", graph, _features(graph, spectrum))
    filters = _run(folder / "df_dec.onnx", graph, encoded)["coefs"].reshape(LOW_BINS, TAPS, 2)
    gains = _run(folder / "erb_dec.onnx", graph, encoded)["m"].reshape(-1, 1)

    # One window of whole spectra takes two launches fewer than one for the low bins and one for the others.
    spectra = graph.window(spectrum, TAPS * spectrum.labels.size).reshape(TAPS, -1, 2)  # oldest first
    low = _filtered(graph, spectra[:, :LOW_BINS].transpose(1, 0, 2), filters)
    band_of_bin = np.repeat(np.arange(len(BAND_WIDTHS)), BAND_WIDTHS)
    high = spectra[-1 - LOOKAHEAD, LOW_BINS:] * gains[band_of_bin[LOW_BINS:]]
    graph.output("output", graph.istft(graph.concatenate([low, high], axis=0), BLOCK, HOP, window * BLOCK))
    return graph.model(sample_rate=48000, lag=BLOCK - HOP + LOOKAHEAD * HOP)


def _run(path: Path, graph: Graph, inputs: dict[str, Value]) -> dict[str, Value]:
    """Applies a file's network to the values that it names, and gives its outputs by name."""
    network = with_cheaper_convolutions(convert_file(path))
    result = graph.apply(network, *(inputs[port.name] for port in network.inputs))
    return {name: Value(graph, labels) for name, labels in network.split_output(result.labels).items()}


def _features(graph: Graph, spectrum: Value) -> dict[str, Value]:
    """The bands' levels and the low bins, each relative to its running mean."""
    bands = len(BAND_WIDTHS)
    magnitudes = graph.map("Hypot", spectrum[:, 0], spectrum[:, 1])
    # Rows that are filled up with a zero sum all bands at once, with no matrix that a lower precision would round.
    powers = graph.concatenate([magnitudes * magnitudes, [0.0]])
    starts, offsets = np.cumsum(BAND_WIDTHS) - BAND_WIDTHS, np.arange(BAND_WIDTHS.max())
    bins = np.where(offsets < BAND_WIDTHS[:, None], starts[:, None] + offsets, -1)
    decibels = graph.map("Log", graph.reduce("Add", powers[bins])[:, 0] / BAND_WIDTHS + 1e-10) * (10 / np.log(10))

    fresh = np.concatenate([np.linspace(-60, -90, bands), np.linspace(0.001, 0.0001, LOW_BINS)])
    means = graph.apply(_running_mean(fresh), decibels, magnitudes[:LOW_BINS])
    # In a long digital silence the mean reaches 0 on a device that has no denormal numbers, and 0 / 0 would fail.
    scales = graph.map("Sqrt", means[bands:] + 1e-30)
    return {"feat_erb": (decibels - means[:bands]) / 40, "feat_spec": spectrum[:LOW_BINS].transpose(1, 0) / scales}


def _running_mean(fresh: Array) -> Rnn:
    """A GRU of one cell for each value, whose update gate is constant and whose candidate is the input.

    With `Graph.state`, a live frame would take a batch for each step. The gate is a bias, which no precision rounds.
    """
    tensors = {
        "input_weights": [[0], [0], [1]],
        "recurrent_weights": [[0], [0], [0]],
        "bias": [_MEAN_KEEPS - 0.5, 0, 0],  # A gate with a slope of 1 is its sum plus 0.5.
        "fresh": fresh,
    }
    return Rnn(
        input=Signal(fresh.size),
        output=Signal(fresh.size),
        tensors={name: Tensor(np.array(values, np.float32)) for name, values in tensors.items()},
        cell="gru",
        activation="identity",
        gate_slope=1.0,
    )


def _filtered(graph: Graph, spectra: Value, filters: Value) -> Value:
    """The sum of complex products over the taps, from two of [bin, tap, 2] to [bin, 2]."""
    real = graph.reduce("Add", (spectra * filters * [1, -1]).reshape(LOW_BINS, -1))
    imaginary = graph.reduce("Add", (spectra * filters[..., ::-1]).reshape(LOW_BINS, -1))
    return graph.concatenate([real, imaginary])
