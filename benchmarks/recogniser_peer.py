"""How many real-time streams of an LSTM transducer ONNX Runtime carries on all of this machine's cores.

The peer gets its best settings: matrices in dynamic int8, as in the published *.int8.onnx files, one process of one
thread for each core, and batches whose states stay stacked. The encoder and the whole greedy search are timed. The
features are left out, and so is any server. This file needs only NumPy, ONNX and ONNX Runtime.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import onnxruntime

PARTS = ("encoder", "decoder", "joiner")
FEATURE_SECONDS = 0.01
_BLANK = 0
_PATIENCE_SECONDS = 120

_all_ready: Barrier


class Search:
    """Greedy search for a batch of streams. The decoder runs only for those that got a token."""

    def __init__(self, sessions: Sequence[onnxruntime.InferenceSession], batch: int) -> None:
        self._encoder, self._decoder, self._joiner = sessions
        self._names = {session: [each.name for each in session.get_inputs()] for session in sessions}
        features, *states = (each.shape for each in self._encoder.get_inputs())
        encoder, decoder = (each.get_modelmeta().custom_metadata_map for each in (self._encoder, self._decoder))
        self.shape = batch, int(encoder["T"]), features[2]
        self.step_seconds = int(encoder["decode_chunk_len"]) * FEATURE_SECONDS
        self._states = [np.zeros((layers, batch, size), np.float32) for layers, _, size in states]
        self._context = np.full((batch, int(decoder["context_size"])), _BLANK, np.int64)
        (self._decoded,) = self._run(self._decoder, self._context)

    def step(self, features: np.ndarray) -> None:
        encoded, *self._states = self._run(self._encoder, features, *self._states)
        for frame in encoded.swapaxes(0, 1):
            best = self._run(self._joiner, frame, self._decoded)[0].argmax(1)
            if len(rows := np.flatnonzero(best != _BLANK)):
                self._context[rows] = np.column_stack([self._context[rows, 1:], best[rows]])
                (self._decoded[rows],) = self._run(self._decoder, self._context[rows])

    def _run(self, session: onnxruntime.InferenceSession, *inputs: np.ndarray) -> list[np.ndarray]:
        return session.run(None, dict(zip(self._names[session], inputs, strict=True)))


def int8_file(folder: Path, part: str, scratch: Path) -> Path:
    """The folder's own int8 file, or else one that is made in the same way."""
    if published := sorted(folder.glob(f"{part}*.int8.onnx")):
        return published[0]
    from onnxruntime.quantization import QuantType, quantize_dynamic

    if not (found := sorted(folder.glob(f"{part}*.onnx"))):
        raise SystemExit(f"{folder} has no {part}*.onnx; expected a transducer as sherpa-onnx publishes it")
    made = scratch / f"{part}.int8.onnx"
    quantize_dynamic(found[0], made, op_types_to_quantize=["MatMul"], weight_type=QuantType.QInt8)
    return made


def _start(all_ready: Barrier) -> None:
    global _all_ready
    _all_ready = all_ready


def _measure_core(files: Sequence[Path], batches: Sequence[int], seconds: float) -> list[tuple[float, float]]:
    """For each batch size: the streams that this core carries, and the seconds that one step takes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]) for file in files]
    results = []
    for batch in batches:
        search = Search(sessions, batch)
        features = np.random.default_rng(0).normal(-5, 2, (8, *search.shape)).astype(np.float32)
        search.step(features[-1])
        _all_ready.wait(_PATIENCE_SECONDS)  # The cores share caches and memory, so they must all work at once.
        steps, elapsed, started = 0, 0.0, time.perf_counter()
        while not steps or elapsed < seconds:
            search.step(features[steps % len(features)])
            steps, elapsed = steps + 1, time.perf_counter() - started
        results.append((steps * batch * search.step_seconds / elapsed, elapsed / steps))
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 32, 64, 128], help="streams in a call")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    parser.add_argument("--seconds", type=float, default=2, help="for each batch size")
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args(argv)
    cores, batches, context = arguments.cores, arguments.batches, multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(cores, context, _start, (context.Barrier(cores),)) as pool,
    ):
        files = [int8_file(arguments.folder, part, Path(scratch)) for part in PARTS]
        running = [pool.submit(_measure_core, files, batches, arguments.seconds) for _ in range(cores)]
        streams, step_seconds = np.array([each.result() for each in running]).T
    rows = [
        {"batch": batch, "streams": round(carried.sum()), "step_ms": round(1000 * seconds.mean(), 2)}
        for batch, carried, seconds in zip(batches, streams, step_seconds, strict=True)
    ]
    print(f"ONNX Runtime {onnxruntime.__version__}, int8, {cores} cores, without features\n")
    print("| Batch | Real-time streams | ms a step |\n|---|---|---|")
    for row in rows:
        print(f"| {row['batch']} | {row['streams']:,} | {row['step_ms']} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"onnxruntime": onnxruntime.__version__, "cores": cores, "rows": rows}))


if __name__ == "__main__":
    main()
