"""ONNX Runtime and LiteRT on the CPU, each at its best thread count."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper

from benchmarks.layers import random_lstm
from benchmarks.onnx_lstm import lstm_node, make_model
from benchmarks.shapes import POOL_ROWS, Layer, Load
from benchmarks.timing import Timing, measure
from tests.support.tflite_models import TfliteFile


def describe() -> str:
    return f"ONNX Runtime {onnxruntime.__version__}, LiteRT {version('ai-edge-litert')}"


def time_onnx_runtime(precision: str, layer: Layer, load: Load, seconds: float) -> Timing:
    """Float input and output, with the state gathered from and scattered to a pool, as a stateful server must."""
    if layer.projection:
        raise ValueError("ONNX has no projection")
    rng = np.random.default_rng(0)
    node, constants = lstm_node(random_lstm(layer, (), rng), precision, ["y", "new_h", "new_c"])
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (("x", "h", "c"), node.output)
    )
    model = make_model([node], inputs, outputs, constants).SerializeToString()
    h, c = rng.uniform(-1, 1, (2, 1, POOL_ROWS, layer.cells)).astype(np.float32)
    rows = rng.permutation(POOL_ROWS)[: load.sessions]
    x = rng.uniform(-1, 1, (load.steps, load.sessions, layer.inputs)).astype(np.float32)

    def step_with(threads: int) -> Callable[[], None]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

        def step() -> None:
            _, h[:, rows], c[:, rows] = session.run(None, {"x": x, "h": h.take(rows, 1), "c": c.take(rows, 1)})

        return step

    return _at_best_thread_count(step_with, seconds)


def time_litert(layer: Layer, load: Load, seconds: float) -> Timing:
    """The same integer layer. Its state stays inside the interpreter, so it is spared the pool."""
    rng = np.random.default_rng(0)
    lstm = random_lstm(layer, (), rng)
    x = rng.integers(-128, 128, (load.steps, load.sessions, layer.inputs), np.int8)
    file = TfliteFile(x.shape, lstm.input).lstm(lstm, "time_major")
    content = file.to_bytes()

    def step_with(threads: int) -> Callable[[], None]:
        interpreter = Interpreter(model_content=content, num_threads=threads)
        interpreter.allocate_tensors()

        def step() -> None:
            interpreter.set_tensor(file.graph.inputs[0], x)
            interpreter.invoke()
            interpreter.get_tensor(file.end)

        return step

    return _at_best_thread_count(step_with, seconds)


def _at_best_thread_count(step_with: Callable[[int], Callable[[], None]], seconds: float) -> Timing:
    def timed(step: Callable[[], None]) -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    cores = len(os.sched_getaffinity(0))
    counts = sorted({*(1 << power for power in range(cores.bit_length())), cores})
    timings = [measure(partial(timed, step_with(threads)), seconds) for threads in counts]
    return min(timings, key=lambda timing: timing.median_us)
