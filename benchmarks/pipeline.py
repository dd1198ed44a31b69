"""The engine's side: the calls that the service makes, timed, with every result checked against the reference."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from benchmarks.shapes import POOL_ROWS, Load
from benchmarks.timing import Timing, measure
from qlstm import reference
from qlstm.engine import Device, Pipeline
from qlstm.errors import DeviceError
from qlstm.model import Array, Model

CHECKED_SESSIONS = 3  # The first, the last and one between.
TOLERANCES = {"int8": 0, "fp32": 1e-4, "fp16": 1e-2, "int8-weights": 1e-2}  # Over hundreds of steps.
REQUESTS = 2  # They take turns, so that an output left over from the call before is wrong.


class TimedPipeline:
    """One layer on the device. It loads at first use, and again after a failure."""

    def __init__(self, device: Device, model: Model) -> None:
        self._device = device
        self._rng = np.random.default_rng(0)
        self._model = model
        self._pipeline: Pipeline | None = None

    def time(self, load: Load, seconds: float) -> Timing:
        if load.sessions > POOL_ROWS // 2:
            raise ValueError(f"found {load.sessions} sessions; expected at most {POOL_ROWS // 2}, each with two rows")
        pipeline = self._pipeline_for(load.sessions * load.steps)
        pool = pipeline.pool
        rows = pool.allocate(pool.free)
        try:
            timing = _time(pipeline, self._rng.permutation(rows), load, seconds, self._rng)
        except Exception:
            self.close()
            raise
        pool.release(rows)
        return timing

    def _pipeline_for(self, work: int) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = Pipeline(self._device, self._model, rows=POOL_ROWS, precompile=False)
        if work > self._pipeline.max_work:
            print(f"Raising max_work from {self._pipeline.max_work}; the service would cut this load.", file=sys.stderr)
            self.close()
            self._pipeline = Pipeline(self._device, self._model, rows=POOL_ROWS, max_work=work, precompile=False)
        return self._pipeline

    def close(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            with suppress(DeviceError):
                pipeline.close()


def _time(pipeline: Pipeline, rows: Array, load: Load, seconds: float, rng: np.random.Generator) -> Timing:
    model, (sessions, steps) = pipeline.model, load
    source, target = rows[:sessions], rows[sessions : 2 * sessions]
    states = _random_states(model, sessions, rng)
    pipeline.pool.write(source, states)
    inputs = _random(rng, (REQUESTS, sessions, steps, model.input.size), np.dtype(model.input.dtype))
    tolerance = TOLERANCES[precision := model.layers[0].precision]
    # float16 in and out, as an fp16 peer has
    narrow = precision in ("fp16", "int8-weights") and pipeline.narrow == ("float16", "float16")
    inputs = inputs.astype(np.float16) if narrow else inputs

    checked = np.unique([0, *rng.integers(sessions, size=CHECKED_SESSIONS - 2), sessions - 1])
    outputs, final_states = _expected(model, inputs[:, checked].astype(model.input.dtype), states[checked])
    turns = itertools.cycle(range(REQUESTS))
    request = 0
    results: list[tuple[int, Array]] = []  # Checked afterwards, so that no more runs between our calls than the peer's.

    def call() -> float:
        nonlocal request
        request = next(turns)
        start = time.perf_counter()
        batch = pipeline.batch(sessions, steps, narrow, narrow)
        taken = time.perf_counter()
        batch.source[:], batch.target[:], batch.input[:] = source, target, inputs[request]
        filled = time.perf_counter()
        batch.launch()
        batch.wait()
        done = time.perf_counter()
        results.append((request, batch.output[checked]))
        read = time.perf_counter()
        batch.release()
        released = time.perf_counter()
        return (taken - start) + (done - filled) + (released - read)

    timing = measure(call, seconds)
    _check("output", np.array([output for _, output in results]), outputs[[turn for turn, _ in results]], tolerance)
    found, expected = (
        model.split_state(rows)[0] for rows in (pipeline.pool.read(target[checked]), final_states[request])
    )
    for name in found:
        _check(name, found[name], expected[name], tolerance)
    return timing


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Real values within +-1, and int16 cells within +-2."""
    if dtype == np.float32:
        return 2 * rng.random(shape, np.float32) - 1
    limit = 2**12 if dtype == np.int16 else 2**7
    return rng.integers(-limit, limit, shape, dtype)


def _random_states(model: Model, sessions: int, rng: np.random.Generator) -> Array:
    return _join(_random(rng, (sessions, fresh.size), fresh.dtype) for fresh in model.layers[0].fresh_state().values())


def _join(vectors: Iterable[Array]) -> Array:
    """A layer's state vectors as rows of the pool."""
    return np.concatenate([vector.view(np.uint8) for vector in vectors], axis=1)


def _expected(model: Model, inputs: Array, states: Array) -> tuple[Array, Array]:
    """Each request's outputs and final states, from one pass of the reference."""
    (state,) = model.split_state(np.tile(states, (REQUESTS, 1)))
    outputs, final = reference.run_layer(model.layers[0], np.concatenate(inputs), state)
    final_states = _join(final[name] for name in state)
    return np.array(np.split(outputs, REQUESTS)), np.array(np.split(final_states, REQUESTS))


def _check(what: str, found: Array, expected: Array, tolerance: float) -> None:
    if wrong := np.sum(~(np.abs(found.astype(np.float32) - expected) <= tolerance)):
        raise AssertionError(f"the {what} differs from the reference in {wrong} of {found.size} values")
