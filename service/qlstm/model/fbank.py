"""Kaldi's log mel features, which speech recognisers take, as part of a `Graph`."""

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.graph import Graph, Value
from qlstm.model.signal import Array

RATE, FRAME, HOP, POINTS = 16000, 400, 160, 512
_OVERHANG = (FRAME - HOP) // 2  # A frame is centred on its hop, so the first starts this far before the audio.
_PRE_EMPHASIS = 0.97
_LOWEST_HZ, _HIGHEST_HZ = 20, 7600


def fbank(graph: Graph, samples: Value, mels: int = 80) -> Value:
    """From a step of 16 kHz audio with two or more hops, to as many frames: [frames, mels].

    A frame reaches past its hop, so the frames are one hop late, and the first of a session means nothing.
    """
    count, rest = divmod(samples.labels.size, HOP)
    if rest or count < 2:
        raise InvalidModel(f"a step has {samples.labels.size} samples; expected a multiple of {HOP}, from {2 * HOP}")
    audio = graph.window(samples, (count + 1) * HOP + _OVERHANG)
    start = HOP + _OVERHANG
    mirrored = graph.map("Where", graph.after(1), audio[HOP:start], audio[start : start + _OVERHANG][::-1])
    audio = graph.concatenate([audio[:HOP], mirrored, audio[start:]])

    frames = audio[HOP * np.arange(count)[:, None] + np.arange(FRAME)]
    frames = frames - graph.reduce("Add", frames) / FRAME
    frames = (frames - frames[:, np.maximum(np.arange(FRAME) - 1, 0)] * _PRE_EMPHASIS) * np.hanning(FRAME) ** 0.85
    spectra = graph.rfft(graph.concatenate([frames, np.zeros((count, POINTS - FRAME))]))
    squares = spectra * spectra
    bins, weights = _triangles(mels)
    energies = graph.reduce("Add", (squares[..., 0] + squares[..., 1])[:, bins] * weights)[..., 0]
    return graph.map("Log", graph.map("Max", energies, np.finfo(np.float32).eps))


def _triangles(mels: int) -> tuple[Array, Array]:
    """Each filter's bins and their weights. As a matrix they would be rounded, and powers need all of float32."""
    centres, width = np.linspace(np.log1p(_LOWEST_HZ / 700), np.log1p(_HIGHEST_HZ / 700), mels + 2, retstep=True)
    pitches = np.log1p(np.fft.rfftfreq(POINTS, 1 / RATE) / 700)
    weights = np.maximum(1 - np.abs(pitches - centres[1:-1, None]) / width, 0)
    bins = (weights > 0).argmax(axis=1)[:, None] + np.arange(np.count_nonzero(weights, axis=1).max())
    return bins, np.take_along_axis(weights, bins, axis=1)
