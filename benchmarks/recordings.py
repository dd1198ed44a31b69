"""Times one long recording through each bundle, one step of one session, and one step of a small GRU on a window.

python -m benchmarks.recordings gtcrn.safetensors deepfilternet3.safetensors --launches
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyopencl as cl

from qlstm import reference
from qlstm.engine import FRESH_ROW, Device, Pipeline, open_device
from qlstm.model import Array, FloatDense, Graph, Model, Rnn, Signal, Tensor, read_bundle

CHECKED_STEPS = 40
SINGLE_STEPS = 100
WINDOW, CELLS, READINGS = 29, 20, 4


def windowed_gru(*, written_out: bool) -> Model:
    """The cell is one layer or, as some files have it, products and operators around a `state`."""
    rng, graph = np.random.default_rng(0), Graph()

    def matrix(*shape: int) -> Tensor:
        return Tensor(rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32))

    def dense(weights: Tensor) -> FloatDense:
        outputs, inputs = weights.values.shape
        return FloatDense(input=Signal(inputs), output=Signal(outputs), tensors={"weights": weights})

    readings = graph.input("readings", READINGS)
    tensors = {"input_weights": matrix(3 * CELLS, READINGS), "recurrent_weights": matrix(3 * CELLS, CELLS)}
    if written_out:
        before = graph.state(np.zeros(CELLS))
        new = graph.apply(dense(tensors["input_weights"]), readings).reshape(3, CELLS)
        old = graph.apply(dense(tensors["recurrent_weights"]), before).reshape(3, CELLS)
        gates = graph.map("Sigmoid", new[:2] + old[:2])
        candidate = graph.map("Tanh", new[2] + gates[1] * old[2])
        graph.keep(before, cells := candidate + gates[0] * (before - candidate))
    else:
        cells = graph.apply(Rnn(input=Signal(READINGS), output=Signal(CELLS), tensors=tensors, cell="gru"), readings)
    graph.output("forecast", graph.apply(dense(matrix(1, CELLS)), cells))
    return graph.model().with_window(WINDOW)


def middle_microseconds(run: Callable[[], object]) -> float:
    run()  # The first run builds kernels and allocates memory.
    times = []
    for _ in range(3):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6


def print_launches(device: Device, model: Model, inputs: Array) -> None:
    """Runs one batch on a queue that records each launch's time on the device."""
    events: list[cl.Event] = []
    enqueue = cl.enqueue_nd_range_kernel

    def recording(*arguments: object) -> cl.Event:
        events.append(enqueue(*arguments))  # type: ignore[arg-type]
        return events[-1]

    def queue(inline: bool = False) -> cl.CommandQueue:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(device.context, device.info.handle_for(inline), profiling)

    with mock.patch.object(device, "queue", queue), closing(Pipeline(device, model, 4, precompile=False)) as pipeline:
        inputs = inputs[:, : pipeline.max_steps]
        pipeline.infer(inputs)
        launches = pipeline._runner.plan(*inputs.shape[:2])
        with mock.patch.object(cl, "enqueue_nd_range_kernel", recording):
            pipeline.run(np.array([FRESH_ROW]), pipeline.pool.allocate(1), inputs)
        cl.wait_for_events(events)
        print(f"  {len(events)} launches for {inputs.shape[1]} steps; µs a step on the device:")
        for launch, event in zip(launches, events, strict=False):
            variant, took = launch.variant, (event.profile.end - event.profile.start) / 1e3 / inputs.shape[1]
            stages = str(variant.defines.get("STAGES", "")).count("NEXT_STAGE") + 1
            notes = [name for name in ("IN_ORDER", "SPILL") if variant.defines.get(name)]
            shape = f"{launch.groups} groups of {variant.group_size}, {stages} stages"
            print(f"  {took:8.2f}  {variant.files[-1]}: {shape}", *notes)


def report(device: Device, name: str, model: Model, arguments: argparse.Namespace) -> None:
    steps = int(arguments.seconds * (model.sample_rate / model.input.size if model.sample_rate else 100))
    noise = np.random.default_rng(0).normal(0, 0.1, (arguments.sessions, steps, model.input.size))
    inputs = model.encode(noise)
    with closing(Pipeline(device, model, 2 * arguments.sessions + 2, precompile=False)) as pipeline:
        started = time.perf_counter()
        found = pipeline.infer(inputs[:1, :CHECKED_STEPS])
        first_seconds = time.perf_counter() - started
        expected = reference.run(model, inputs[:1, :CHECKED_STEPS]).astype(np.float64)
        error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-9)
        recording = middle_microseconds(partial(pipeline.infer, inputs)) / steps
        rows = pipeline.pool.allocate(2)
        single = middle_microseconds(
            lambda: [pipeline.run(np.array([FRESH_ROW]), rows[:1], inputs[:1, :1]) for _ in range(SINGLE_STEPS)]
        )
    figures = f"{recording:.1f} | {single / SINGLE_STEPS:.0f} | {first_seconds:.1f} | {error:.0e}"
    print(f"| {name} | {figures}{' WRONG' * bool(not error < 1e-2)} |", flush=True)
    if arguments.launches:
        print_launches(device, model, inputs[:1, :1] if model.window else inputs[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="of each recording")
    parser.add_argument("--sessions", type=int, default=1, help="recordings that run together")
    parser.add_argument("--launches", action="store_true", help="print each launch's time on the device")
    parser.add_argument("--device")
    parser.add_argument("--kernels")
    arguments = parser.parse_args()
    device = open_device(arguments.device, arguments.kernels)
    print(f"{device.info.name}\n\n| Model | Recording, µs a step | One step, µs | First run, s | Error |")
    print("|---|--:|--:|--:|--:|")
    for path in arguments.bundles:
        report(device, path.stem, read_bundle(path).model, arguments)
    report(device, "GRU on a window", windowed_gru(written_out=False), arguments)
    report(device, "The same, written out", windowed_gru(written_out=True), arguments)


if __name__ == "__main__":
    main()
