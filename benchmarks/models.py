"""Time whole models beside their peers, one step of every session: `python -m benchmarks.models`.

Each contender takes PCM in host memory, and gives PCM or a probability there. Its first steps are checked against the
reference. A GPU is compared with PyTorch in a CUDA graph, and a CPU with ONNX Runtime. A peer's time is that of its
best settings.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.shapes import POOL_ROWS
from benchmarks.timing import measure
from qlstm import reference
from qlstm.convert.recipe import Recipe
from qlstm.engine import FRESH_ROW, Device, Pipeline, open_device
from qlstm.model import Array, Model

Step = Callable[[Array], tuple[float, Array]]  # From PCM [sessions, hop] to the seconds that it took, and the output
Timer = Callable[[float], float]  # Measures for so many seconds, and gives the median in microseconds
CHECKED_STEPS, VOICES = 12, 3
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, None: 0.03}  # None is Silero's own, whose LSTM has int8 weights.
ROUNDS = 3


class Case(NamedTuple):
    name: str
    precision: str | None
    sessions: int


GPU_CASES = [
    *(Case("dtln", precision, sessions) for precision in ("fp16", "fp32") for sessions in (1, 256, 4096)),
    Case("gtcrn", "fp32", 4096),
    Case("silero-vad", None, 4096),
]
CPU_CASES = [Case("dtln", "fp32", 256), Case("gtcrn", "fp32", 256), Case("silero-vad", None, 256)]


class Recording(NamedTuple):
    """Sessions take turns among its voices."""

    pcm: Array  # [voice, step, hop]
    expected: Array
    tolerance: float

    @classmethod
    def of(cls, model: Model, precision: str | None) -> Recording:
        rng, times = np.random.default_rng(0), np.arange(CHECKED_STEPS * model.input.size) / 16000
        buzz = 0.4 * (rng.uniform(100, 250, (VOICES, 1)) * times % 1 - 0.5) + rng.normal(0, 0.02, (VOICES, len(times)))
        pcm = (buzz * 2**15).astype(np.int16).reshape(VOICES, CHECKED_STEPS, -1)
        expected = reference.run(model, pcm)
        if not model.gives_audio:
            return cls(pcm, expected, TOLERANCES[precision])
        return cls(pcm, expected * 2**15, 1 + TOLERANCES[precision] * 2**15 * np.abs(expected).max())

    def timer(self, step: Step, sessions: int) -> Timer:
        voices = np.arange(sessions) % VOICES
        for turn in range(CHECKED_STEPS):
            _, output = step(pcm := self.pcm[voices, turn])
            np.testing.assert_allclose(output, self.expected[voices, turn], rtol=0, atol=self.tolerance)
        return lambda seconds: measure(lambda: step(pcm)[0], seconds).median_us


class EngineSteps:
    def __init__(self, pipeline: Pipeline, sessions: int) -> None:
        self._pipeline, self._sessions = pipeline, sessions
        rows = np.random.default_rng(0).permutation(pipeline.pool.allocate(pipeline.pool.free))
        pipeline.pool.release(rows)  # Only this runs on the pool, which stays as large as it has become.
        self._source, self._target, self._spare = np.full(sessions, FRESH_ROW), *rows[: 2 * sessions].reshape(2, -1)

    def step(self, pcm: Array) -> tuple[float, Array]:
        start = time.perf_counter()
        batch = self._pipeline.batch(self._sessions, 1, True, self._pipeline.model.gives_audio)
        taken = time.perf_counter()
        batch.source[:], batch.target[:], batch.input[:, 0] = self._source, self._target, pcm
        filled = time.perf_counter()
        batch.launch()
        batch.wait()
        batch.release()
        seconds = (taken - start) + (time.perf_counter() - filled)
        self._source, self._target, self._spare = self._target, self._spare, self._target
        return seconds, batch.output[:, 0]


def _torch_peers(case: Case, recording: Recording, read: Callable[[str], dict[str, bytes]]) -> dict[str, Timer]:
    if case.name != "dtln" or case.precision is None:
        return {}
    from benchmarks import cuda, torch_dtln  # The peers are no dependencies of the project.

    cuda.describe()
    make = partial(torch_dtln.TorchDtln, Recipe.named("dtln").build(read("dtln")), case.precision, case.sessions)
    ways = {"PyTorch, cuDNN's LSTM": True, "PyTorch, fused cells": False}
    return {name: recording.timer(make(on_cudnn).step, case.sessions) for name, on_cudnn in ways.items()}


def _onnx_peers(case: Case, recording: Recording, read: Callable[[str], dict[str, bytes]]) -> dict[str, Timer]:
    from benchmarks import onnx_streams

    makers: dict[str, Callable[[int, int], onnx_streams.Step]]
    if case.name == "silero-vad":  # Only the makers' file for both sample rates takes a batch.
        files = read("silero-vad-8k")
        makers = {f"batches of {size}": partial(onnx_streams.silero, files, batch=size) for size in (16, 64, 256)}
    else:
        makers = {"a call for each stream": partial(getattr(onnx_streams, case.name), read(case.name))}
    cores = len(os.sched_getaffinity(0))
    return {
        f"ONNX Runtime, {name}, {processes} x {cores // processes} threads": partial(
            _in_processes, processes, partial(make, -(-case.sessions // processes), cores // processes), recording, case
        )
        for name, make in makers.items()
        for processes in {1, cores}
    }


def _in_processes(
    count: int, make: Callable[[], Callable[[Array], Array]], recording: Recording, case: Case, seconds: float
) -> float:
    """They share the sessions evenly, and their rates add up."""
    with ProcessPoolExecutor(count, get_context("spawn")) as pool:
        runs = [pool.submit(_time_share, make, recording, -(-case.sessions // count), seconds) for _ in range(count)]
        return count / sum(1 / run.result() for run in runs)  # The harmonic mean


def _time_share(
    make: Callable[[], Callable[[Array], Array]], recording: Recording, share: int, seconds: float
) -> float:
    from benchmarks.onnx_streams import timed

    return recording.timer(timed(make()), share)(seconds)


def _rows(device: Device, cases: Sequence[Case], folder: Path | None, seconds: float, alone: bool) -> Iterator[str]:
    def read(name: str) -> dict[str, bytes]:
        return Recipe.named(name).read_from(folder) if folder else Recipe.named(name).download()

    find_peers = _torch_peers if device.info.kind == "gpu" else _onnx_peers
    for name, precision in dict.fromkeys(case[:2] for case in cases):
        model = Recipe.named(name).build(read(name), precision)
        recording, own_cases = Recording.of(model, precision), [case for case in cases if case[:2] == (name, precision)]
        of_peers = recording if precision else Recording.of(Recipe.named(name).build(read(name), "fp32"), "fp32")
        rows = min(POOL_ROWS, 4 * max(case.sessions for case in own_cases))
        with closing(Pipeline(device, model, rows=rows, precompile=False)) as pipeline:
            for case in own_cases:
                timers = {"": recording.timer(EngineSteps(pipeline, case.sessions).step, case.sessions)}
                timers |= {} if alone else find_peers(case, of_peers, read)
                rounds = [{who: timer(seconds) for who, timer in timers.items()} for _ in range(ROUNDS)]
                yield _row(case, model, {who: median(each[who] for each in rounds) for who in timers})


def _row(case: Case, model: Model, times: dict[str, float]) -> str:
    ours = times.pop("")
    rate = case.sessions / ours * 1e6
    cells = [case.name, case.precision or "int8-weights LSTM", f"{case.sessions:,}", f"{ours:,.0f}", f"{rate:,.0f}"]
    cells.append(f"{rate * model.input.size / (model.sample_rate or 1):,.0f}")
    best = min(times, key=times.__getitem__, default=None)
    cells += ["", "", ""] if best is None else [f"{times[best]:,.0f}", f"{times[best] / ours:.2f}x", best]
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="dtln, gtcrn or silero-vad (default: all)")
    add("--from", dest="folder", type=Path, help="a folder with the makers' files (default: download them)")
    add("--device", help="gpu, cpu, an index or part of a name (default: the best)")
    add("--no-peers", action="store_true", help="time the engine alone")
    add("--seconds", type=float, default=1, help="of each of a contender's three rounds (default: %(default)s)")
    args = parser.parse_args(argv)
    device = open_device(args.device)
    cases = GPU_CASES if device.info.kind == "gpu" else CPU_CASES
    cases = [case for case in cases if case.name in (args.models or [case.name])]
    print("| Model | Precision | Sessions | µs | Steps/s | Streams | Peer's µs | Over the peer | Peer |")
    print("|---|---|--:|--:|--:|--:|--:|--:|---|")
    for row in _rows(device, cases, args.folder, args.seconds, args.no_peers):
        print(row, flush=True)


if __name__ == "__main__":
    main()
