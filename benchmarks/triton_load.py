"""A lean load for any `/v2` server: a connection for each sequence, one binary step in flight on each."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any, NamedTuple

import httptools
import httpx
import numpy as np
import uvloop

WARM_UP_SECONDS = 0.5
CHECKED_STEPS = 8


class Measured(NamedTuple):
    steps_per_second: float
    p99_ms: float
    steps: int  # With those outside the measured time
    outputs: list[np.ndarray]  # Each sequence's first ones


class Sequence(asyncio.Protocol):
    """Goes round its inputs. Every request is made beforehand, and a reply's JSON is not parsed."""

    def __init__(self, model: str, number: int, inputs: np.ndarray) -> None:
        self._start = _request(model, number, inputs[0], sequence_start=True)
        self._steps = [_request(model, number, values) for values in inputs]
        self._ends = [_request(model, number, values, sequence_end=True) for values in inputs]
        self._parser = httptools.HttpResponseParser(self)
        self._body, self._ended = b"", False
        self.times: list[float] = []  # Of the first request, and then of each reply
        self.bodies: list[bytes] = []
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def start(self, deadline: float) -> None:
        self._deadline = deadline
        self.times.append(time.monotonic())
        self._transport.write(self._start)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if (status := self._parser.get_status_code()) != 200:
            return self.done.set_exception(RuntimeError(f"a step got {status}: {body[:300]!r}"))
        step, now = len(self.times), time.monotonic()
        self.times.append(now)
        if step <= CHECKED_STEPS:
            self.bodies.append(body)
        if self._ended:
            self.done.set_result(None)
            return self._transport.close()
        self._ended = now >= self._deadline
        self._transport.write((self._ends if self._ended else self._steps)[step % len(self._steps)])

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(error or ConnectionResetError("the server closed a connection"))


def measure(url: str, model: str, inputs: np.ndarray, outputs: int, seconds: float) -> Measured:
    """Runs a sequence for each row of the int8 `inputs[sequences, CHECKED_STEPS, I]`, flat out."""
    return uvloop.run(_measure(httpx.URL(url), model, inputs, outputs, seconds))


async def _measure(url: httpx.URL, model: str, inputs: np.ndarray, outputs: int, seconds: float) -> Measured:
    sequences = [Sequence(model, number, row) for number, row in enumerate(inputs, 1)]
    for sequence in sequences:
        await asyncio.get_running_loop().create_connection(lambda made=sequence: made, url.host, url.port)
    begin = time.monotonic() + WARM_UP_SECONDS
    for sequence in sequences:
        sequence.start(begin + seconds)
    await asyncio.wait_for(asyncio.gather(*(sequence.done for sequence in sequences)), seconds + 60)
    answered = np.concatenate([sequence.times[1:] for sequence in sequences])
    waits = np.concatenate([np.diff(sequence.times) for sequence in sequences])
    steps = np.count_nonzero((answered >= begin) & (answered < begin + seconds))
    first = [np.array([np.frombuffer(body[-outputs:], np.int8) for body in each.bodies]) for each in sequences]
    return Measured(steps / seconds, 1000 * np.percentile(waits[answered >= begin], 99), len(answered), first)


def _request(model: str, number: int, values: np.ndarray, **flags: bool) -> bytes:
    size = values.size
    fields = {
        "inputs": [{"name": "input", "shape": [1, size], "datatype": "INT8", "parameters": {"binary_data_size": size}}],
        "parameters": {"sequence_id": number, "binary_data_output": True, **flags},
    }
    text = json.dumps(fields, separators=(",", ":"))
    headers = f"Host: 127.0.0.1\r\nInference-Header-Content-Length: {len(text)}\r\nContent-Length: {len(text) + size}"
    return f"POST /v2/models/{model}/infer HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode() + values.tobytes()
