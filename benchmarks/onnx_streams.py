"""The peer: the makers' own files in ONNX Runtime, PCM in, with NumPy around them for all streams at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np
import onnxruntime

from qlstm import wire
from qlstm.model import Array

Files = Mapping[str, bytes]
Step = Callable[[Array], Array]
_BLOCK = 512


def timed(step: Step) -> Callable[[Array], tuple[float, Array]]:
    def call(pcm: Array) -> tuple[float, Array]:
        start = time.perf_counter()
        output = step(pcm * np.float32(2**-15))
        return time.perf_counter() - start, output

    return call


def silero(files: Files, streams: int, threads: int, batch: int) -> Step:
    session, rate = _session(files["silero_vad.onnx"], threads), np.array(16000)
    parts, window = [slice(first, first + batch) for first in range(0, streams, batch)], _Window(streams, 64)
    states = [np.zeros((2, len(range(streams)[part]), 128), np.float32) for part in parts]

    def step(samples: Array) -> Array:
        blocks, output = window.slide(samples), np.empty((streams, 1), np.float32)
        for index, part in enumerate(parts):
            output[part], states[index] = session.run(None, {"input": blocks[part], "state": states[index], "sr": rate})
        return output

    return step


def dtln(files: Files, streams: int, threads: int) -> Step:
    first, second = (_PerStream(files[f"model_{stage}.onnx"], streams, threads) for stage in (1, 2))
    window, overlap = _Window(streams, _BLOCK - 128), _Overlap(streams, 128)

    def step(samples: Array) -> Array:
        spectra = np.fft.rfft(window.slide(samples))
        return overlap.add(second.run(np.fft.irfft(spectra * first.run(np.abs(spectra)))))

    return step


def gtcrn(files: Files, streams: int, threads: int) -> Step:
    network, taper = _PerStream(files["gtcrn_simple.onnx"], streams, threads), np.hanning(_BLOCK + 1)[:-1] ** 0.5
    window, overlap, taper = _Window(streams, _BLOCK - 256), _Overlap(streams, 256), taper.astype(np.float32)

    def step(samples: Array) -> Array:
        spectra = network.run(np.fft.rfft(window.slide(samples) * taper).view(np.float32))
        return overlap.add(np.fft.irfft(spectra.view(np.complex64)) * taper)

    return step


def _session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _PerStream:
    """A file that takes one stream in a call. All its inputs and outputs but the first are state."""

    def __init__(self, model: bytes, streams: int, threads: int) -> None:
        self._session = _session(model, threads)
        inputs = self._session.get_inputs()
        self._names, self._shape = [each.name for each in inputs], inputs[0].shape
        self._states = [[np.zeros(each.shape, np.float32) for each in inputs[1:]] for _ in range(streams)]

    def run(self, rows: Array) -> Array:
        results = np.empty_like(rows)
        for index, row in enumerate(rows.reshape(-1, *self._shape)):
            feeds = dict(zip(self._names, [row, *self._states[index]], strict=True))
            result, *self._states[index] = self._session.run(None, feeds)
            results[index] = result.ravel()
        return results


class _Window:
    def __init__(self, streams: int, kept: int) -> None:
        self._kept: Array = np.zeros((streams, kept), np.float32)

    def slide(self, samples: Array) -> Array:
        blocks = np.hstack([self._kept, samples])
        self._kept = blocks[:, samples.shape[1] :]
        return blocks


class _Overlap:
    def __init__(self, streams: int, hop: int) -> None:
        self._hop = hop
        self._kept: Array = np.zeros((streams, _BLOCK - hop), np.float32)

    def add(self, blocks: Array) -> Array:
        blocks[:, : -self._hop] += self._kept
        self._kept = blocks[:, self._hop :]
        return wire.to_pcm(blocks[:, : self._hop])
