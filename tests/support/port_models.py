"""Small graphs with several ports, and one that gives audio."""

import numpy as np

from qlstm.model import Graph

HOP, BLOCK, LAG, RATE = 32, 128, 96, 16000
VOCABULARY = 7


def _mixer():
    """`total` adds up every step's `frame`, scaled by its `gain`. `peak` is the frame's greatest value plus `word`."""
    graph = Graph()
    frame, word, gain = (
        graph.input("frame", 2, 3),
        graph.input("word", 1, vocabulary=VOCABULARY),
        graph.input("gain", 1),
    )
    before = graph.state(np.zeros((2, 3)))
    total = before + frame * gain
    graph.keep(before, total)
    graph.output("total", total)
    graph.output("peak", graph.reduce("Max", frame.reshape(6)) + word)
    return graph.model()


def mixer_inputs(*steps, seed=0):
    """Whole numbers, so that every sum is exact."""
    rng = np.random.default_rng(seed)
    return {
        "frame": rng.integers(-9, 9, (*steps, 2, 3)).astype(np.float32),
        "word": rng.integers(0, VOCABULARY, (*steps, 1), np.int32),
        "gain": rng.integers(1, 4, (*steps, 1)).astype(np.float32),
    }


def mixer_outputs(inputs):
    return {
        "total": np.cumsum(inputs["frame"] * inputs["gain"][..., None], axis=-3),
        "peak": inputs["frame"].max(axis=(-2, -1))[..., None] + inputs["word"].astype(np.float32),
    }


def flat(tensors):
    steps = next(each.shape[:-1] for each in tensors.values() if each.shape[-1] == 1)
    return np.concatenate([each.reshape(*steps, -1) for each in tensors.values()], axis=-1, dtype=np.float32)


def doubler():
    """Gives twice its input through an STFT and back, `LAG` samples later."""
    graph, window = Graph(), np.sin(np.pi * np.arange(BLOCK) / BLOCK)
    spectrum = graph.stft(graph.input("noisy", HOP), BLOCK, window)
    graph.output("clean", graph.istft(spectrum, BLOCK, HOP, window))  # Four squared windows add up to 2.
    return graph.model(RATE, LAG)


def canceller():
    """Two inputs and two outputs of audio."""
    graph = Graph()
    near, far = graph.input("near", 4), graph.input("far", 4)
    graph.output("rest", near - far)
    graph.output("echo", far)
    return graph.model(RATE)


MIXER = _mixer()
