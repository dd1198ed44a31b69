"""What the tables do not show: sizes off the tile grid, scaling, the time to load, and a whole real model."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from benchmarks.layers import random_model
from benchmarks.pipeline import TimedPipeline
from benchmarks.shapes import LOADS, Layer, Load
from qlstm import reference
from qlstm.convert.recipe import Recipe
from qlstm.engine import FRESH_ROW, Device, Pipeline
from qlstm.model import Array

# Each beside the next layer whose sizes are multiples of 64.
OFF_GRID = {Layer(257, 200): Layer(320, 256), Layer(40, 1000, 300): Layer(64, 1024, 320)}
SCALED = (Layer(128, 128), Layer(512, 512))
SILERO_BATCH, SILERO_SESSIONS = 8192, 1_000_000
SILERO_TOLERANCE = 0.02  # Devices may multiply its int8 weights in 16 bits.


def measure_properties(device: Device, seconds: float) -> Iterator[tuple[str, str]]:
    """Yields what was measured, and the figure."""

    def times(layer: Layer, *loads: Load) -> list[float]:
        with closing(TimedPipeline(device, random_model(layer, "int8"))) as engine:
            return [engine.time(load, seconds).median_us for load in loads]

    loads = [Load.parse(text) for text in LOADS]
    for odd, even in OFF_GRID.items():
        ratios = np.divide(times(odd, *loads), times(even, *loads))
        yield f"Time of {odd} over {even}, for {', '.join(map(str, loads))}", ", ".join(f"{r:.2f}x" for r in ratios)
    for layer in SCALED:
        pairs = [(Load(3000, 1), Load(4096, 1)), (Load(8000, 1), Load(800, 1)), (Load(4, 2560), Load(4, 256))]
        found = times(layer, *(load for pair in pairs for load in pair))
        for (load, base), time_us, base_us in zip(pairs, found[::2], found[1::2], strict=True):
            yield f"Time of {layer} for {load} over {base}", f"{time_us / base_us:.2f}x"
    yield "Loading 128/128 with every kernel variant, from the driver's cache", f"{_load_seconds(device):.2f} s"
    yield from _silero(device)


def _load_seconds(device: Device) -> float:
    model = random_model(Layer(128, 128), "int8")
    Pipeline(device, model).close()
    fresh = Device(device.info, device.kernels)  # It has none of this process's programs.
    start = time.perf_counter()
    with closing(Pipeline(fresh, model, rows=1 << 15)):
        return time.perf_counter() - start


def _silero(device: Device) -> Iterator[tuple[str, str]]:
    recipe, rng = Recipe.named("silero-vad"), np.random.default_rng(0)
    model = recipe.build(recipe.download())
    with closing(Pipeline(device, model, rows=SILERO_SESSIONS + 2 * SILERO_BATCH, precompile=False)) as pipeline:
        width = min(SILERO_BATCH, pipeline.max_sessions)
        audio = rng.normal(0, 0.1, (width, 1, model.input.size)).astype(np.float32)
        groups = rng.permutation(pipeline.pool.allocate((SILERO_SESSIONS // width + 2) * width)).reshape(-1, width)
        expected = reference.run(model, np.repeat(audio[:3], 2, axis=1))

        def step(source: Array, target: Array, turn: int) -> float:
            batch = pipeline.batch(width, 1)
            batch.source[:], batch.target[:], batch.input[:] = source, target, audio
            start = time.perf_counter()
            batch.launch()
            batch.wait()
            elapsed = time.perf_counter() - start
            np.testing.assert_allclose(batch.output[:3, 0], expected[:, turn], atol=SILERO_TOLERANCE)
            batch.release()
            return elapsed

        # Every session takes two steps, the second from state that had to survive all the others' first.
        for rows in groups[1:]:
            step(np.array(FRESH_ROW), rows, 0)
        elapsed = [step(rows, groups[index], 1) for index, rows in enumerate(groups[1:])]
        # A lost step would hardly show in the probability. The last group still holds the state after one step.
        states = pipeline.pool.read(groups[:, 0])
        assert (states[:-1] == states[0]).all() and (states[-1] != states[0]).any()
        live = (len(groups) - 1) * width
        yield f"Whole Silero in batches of {width:,}, one at a time", f"{width / np.median(elapsed):,.0f} steps/s"
        yield f"State pool with {live:,} live Silero sessions", f"{pipeline.pool.buffer.size / 1e6:,.0f} MB"
