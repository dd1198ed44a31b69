"""What a step and a frame cost on this machine."""

import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median

import msgpack
import numpy as np

from qlstm.engine import FRESH_ROW, Pipeline
from qlstm.errors import PoolFull

_BATCH_SECONDS = 0.003  # Batches grow until one takes this long. Streams that are on time make none much larger.
_MOST_SESSIONS = 4096
_ROUNDS = 20
_TIMINGS, _FIRST_TIMINGS, _TIMING_PAUSE_SECONDS = 60, 9, 0.004
_FRAME = {"op": "chunk", "input": {"dtype": "int16", "shape": [320], "data": bytes(640)}, "offset": 0, "ack": 0}
_PYTHON_WORK = 11  # A busy worker's Python for a frame, as a multiple of packing and unpacking one


def step_seconds(pipeline: Pipeline) -> float:
    """The device's time for one step in a large batch."""
    best, sessions = float("inf"), 16
    most = min(_MOST_SESSIONS, pipeline.max_sessions, pipeline.pool.free)
    with suppress(PoolFull):
        while True:
            sessions = min(sessions, most)
            seconds = min(_batch_seconds(pipeline, sessions) for _ in range(3))
            best = min(best, seconds / sessions)
            if seconds > _BATCH_SECONDS or sessions == most:
                break
            sessions *= 4
    return best


def _batch_seconds(pipeline: Pipeline, sessions: int) -> float:
    rows = pipeline.pool.allocate(sessions)
    try:
        batch = pipeline.batch(sessions, 1)
        try:
            batch.source[:], batch.target[:], batch.input[:] = FRESH_ROW, rows, np.zeros((), batch.input.dtype)
            started = time.perf_counter()
            batch.launch()
            batch.wait()
            return time.perf_counter() - started
        finally:
            batch.release()
    finally:
        pipeline.pool.release(rows)


class FrameCost:
    """A worker's time for a small frame and its reply: two system calls, and its own work.

    A shared machine's speed swings by half within moments, so this is the median of the latest timings.
    """

    def __init__(self) -> None:
        message = msgpack.packb(_FRAME)
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as near,
        ):
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with listener.accept()[0] as far:
                self._system = _quickest(partial(_pass_on, message, near, far))
        self._timings: deque[float] = deque(maxlen=_TIMINGS)
        for _ in range(_FIRST_TIMINGS):
            time.sleep(_TIMING_PAUSE_SECONDS)
            self.measure()

    def measure(self) -> float:
        self._timings.append(_quickest(lambda: msgpack.unpackb(msgpack.packb(_FRAME))))
        return self._system + _PYTHON_WORK * median(self._timings)


def _pass_on(message: bytes, near: socket.socket, far: socket.socket) -> None:
    near.sendall(message)
    far.recv(len(message))


def _quickest(work: Callable[[], object]) -> float:
    """Whatever else the machine is doing can only add to the time."""
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
