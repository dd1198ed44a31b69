"""A load for any `/v2` server: sequences of binary steps, flat out, each with one request in flight at most."""

from __future__ import annotations

import json
import time
from typing import NamedTuple

import numpy as np
import uvloop

from qlstm.bench.load import Pace
from qlstm.bench.requests import Pool, Stepper
from qlstm.bench.tally import Tally, Window
from qlstm.client.plans import TIMEOUT, Settings

WARM_UP_SECONDS = 0.5
CHECKED_STEPS = 8
CONNECTIONS = 256


class Measured(NamedTuple):
    steps_per_second: float
    p99_ms: float
    steps: int  # With those outside the measured time
    outputs: list[list[np.ndarray]]  # Each sequence's first ones


class Sequences:
    """Each goes round its inputs. Every request is made beforehand, and a reply's JSON is not parsed."""

    def __init__(self, pool: Pool, model: str, inputs: np.ndarray, output_size: int) -> None:
        self._pool, self._model, self._inputs, self._output_size = pool, model, inputs, output_size
        self._steps = [
            [(head, text + values.tobytes()) for values in row]
            for row, (head, text) in zip(inputs, map(self._opening, range(len(inputs))), strict=True)
        ]
        self.outputs: list[list[np.ndarray]] = [[] for _ in inputs]

    async def mark(self, **flags: bool) -> None:
        """Sends every sequence's first input with these flags."""
        steps = [self._opening(session, **flags) for session in range(len(self._inputs))]
        requests = [(head, text + row[0].tobytes()) for (head, text), row in zip(steps, self._inputs, strict=True)]
        for status, body in await self._pool.all_of(requests):
            if status != 200:
                raise RuntimeError(f"a step with {flags} got {status}: {body[:300]!r}")

    def request(self, session: int, step: int) -> tuple[bytes, bytes]:
        return self._steps[session][(step + 1) % CHECKED_STEPS]

    def fault(self, session: int, step: int, status: int, body: bytes) -> str | None:
        if status != 200:
            return f"a step got {status}: {body[:300]!r}"
        if step + 1 < CHECKED_STEPS:
            self.outputs[session].append(np.frombuffer(body[-self._output_size :], np.int8))
        return None

    def _opening(self, session: int, **flags: bool) -> tuple[bytes, bytes]:
        """A request's head, and the JSON that its values follow."""
        size = self._inputs.shape[-1]
        tensor = {"name": "input", "shape": [1, size], "datatype": "INT8", "parameters": {"binary_data_size": size}}
        parameters = {"sequence_id": session + 1, "binary_data_output": True, **flags}
        text = json.dumps({"inputs": [tensor], "parameters": parameters}, separators=(",", ":")).encode()
        headers = {"inference-header-content-length": str(len(text))}
        return self._pool.head("POST", f"/v2/models/{self._model}/infer", headers), text


def measure(url: str, model: str, inputs: np.ndarray, output_size: int, seconds: float) -> Measured:
    """Runs a sequence for each row of the int8 `inputs[sequences, CHECKED_STEPS, I]`.

    Starting and ending them is not timed, so the outputs begin with the second step's.
    """
    return uvloop.run(_measure(Pool(Settings(url), CONNECTIONS), model, inputs, output_size, seconds))


async def _measure(pool: Pool, model: str, inputs: np.ndarray, output_size: int, seconds: float) -> Measured:
    sequences, tally = Sequences(pool, model, inputs, output_size), Tally()
    await sequences.mark(sequence_start=True)
    start = time.monotonic()
    window = Window(start, start + WARM_UP_SECONDS, start + WARM_UP_SECONDS + seconds)
    stepper = Stepper(pool, sequences, tally, Pace(window, None, len(inputs)))
    await stepper.run(TIMEOUT)
    tally.sum_up(window)
    if tally.errors or tally.missed:
        raise RuntimeError(tally.first_error or "steps went unanswered")
    await sequences.mark(sequence_end=True)
    pool.close()
    p99 = np.percentile(tally.delays_ms, 99, weights=tally.delay_counts, method="inverted_cdf")
    return Measured(tally.steps / seconds, p99, sum(stepper.steps) + 2 * len(inputs), sequences.outputs)
