"""Soak one server with paced clients that come and go: `python -m benchmarks.soak`. It needs Linux.

Each client opens a connection and a session, steps for a while and leaves, and another takes its place. It passes if no
client saw an error or a wrong output, and the last minute's memory and throughput are within 10% of the first's.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import msgpack
import numpy as np

from benchmarks.layers import random_lstm
from benchmarks.server import running_server
from benchmarks.shapes import Layer
from qlstm import AsyncClient, reference, wire
from qlstm.bench.load import sleep_until
from qlstm.bench.requests import Pool
from qlstm.client import calls
from qlstm.client.calls import Array, Fields
from qlstm.client.plans import Settings
from qlstm.errors import QlstmError
from qlstm.model import Model, write_bundle

MODEL = "lstm"
ALLOWED_CHANGE = 0.1
SCRIPTS, LONGEST_VISIT = 16, 40  # The input sequences that clients choose from, and their steps
ABANDONED = 0.2  # The share of clients that leave their session to expire
EXPIRY_PERIODS = 10
_MSGPACK = {"content-type": wire.MSGPACK, "accept": wire.MSGPACK}
HEAD = "| Minute | Memory, MiB | Steps/s | Server CPU | Arrivals | Failures |\n|--:|--:|--:|--:|--:|--:|"


class Minute(NamedTuple):
    memory: float
    steps_per_second: float


class Clients:
    def __init__(self, url: str, client: AsyncClient, model: Model, period: float) -> None:
        self._url, self._client, self._period = url, client, period
        self._expiry = max(5, round(EXPIRY_PERIODS * period))
        self._rng = np.random.default_rng(0)
        self._inputs = self._rng.integers(-128, 128, (SCRIPTS, LONGEST_VISIT, model.input.size), np.int8)
        self._expected = reference.run(model, self._inputs)
        self.counts: Counter[str] = Counter()

    async def fill_place(self, place: int, places: int) -> None:
        """One client after another, on one clock, so that the load offered stays the same."""
        visit = (self._over_http, self._simple, self._over_http, self._packed)[place % 4]
        due = time.monotonic() + self._period * place / places

        async def take_steps(step: Callable[[Array], Awaitable[Array]]) -> None:
            nonlocal due
            script, length = self._rng.integers(SCRIPTS), self._rng.integers(1, LONGEST_VISIT + 1)
            for values, expected in zip(self._inputs[script, :length], self._expected[script], strict=False):
                await sleep_until(due)
                due += self._period
                self.counts["steps" if np.array_equal(await step(values), expected) else "failures"] += 1

        while True:
            await sleep_until(due)
            self.counts["arrivals"] += 1
            try:
                await visit(take_steps, abandon=self._rng.random() < ABANDONED)
            except (QlstmError, OSError) as error:
                print(f"{visit.__name__}: {error!r}", file=sys.stderr)
                self.counts["failures"] += 1
                due = time.monotonic() + self._period

    async def _over_http(self, take_steps: Callable[..., Awaitable[None]], *, abandon: bool) -> None:
        path, number = calls.session_path(calls.new_id()), 0
        with closing(Pool(Settings(self._url), 1)) as pool:

            async def call(method: str, route: str, **fields: object) -> Fields:
                body = wire.encode_body(fields, wire.MSGPACK) if fields else b""
                [(status, reply)] = await pool.all_of([(pool.head(method, path + route, _MSGPACK), body)])
                if status != 200:
                    raise QlstmError(f"{method} {path}{route} got {status}: {reply[:200]!r}")
                return dict(msgpack.unpackb(reply))

            async def step(values: Array) -> Array:
                nonlocal number
                reply = await call("POST", "/step", input=values, step=number)
                number = reply["step"]
                return calls.output_of(reply)

            await call("PUT", "", model=MODEL, ttl=self._expiry)
            await take_steps(step)
            if not abandon:
                await call("DELETE", "")

    async def _simple(self, take_steps: Callable[..., Awaitable[None]], *, abandon: bool) -> None:
        stream = await self._client.stream(MODEL, ttl=self._expiry)
        await take_steps(stream.step)
        await (stream.detach() if abandon else stream.close())

    async def _packed(self, take_steps: Callable[..., Awaitable[None]], *, abandon: bool) -> None:
        stream = await self._client.packed(MODEL)
        handles = (await stream.open(1, ttl=self._expiry)).check().handles

        async def step(values: Array) -> Array:
            return np.ravel((await stream.step(handles, values[None])).check().output)  # type: ignore[arg-type]

        await take_steps(step)
        await (stream.detach() if abandon else stream.close())


async def soak(url: str, pid: int, model: Model, args: argparse.Namespace) -> bool:
    minutes: list[Minute] = []
    async with AsyncClient(url, retries=0) as client, asyncio.TaskGroup() as tasks:
        clients = Clients(url, client, model, args.period)
        places = [tasks.create_task(clients.fill_place(place, args.clients)) for place in range(args.clients)]
        await asyncio.sleep(args.warm_up)
        print(HEAD, flush=True)
        for number in range(1, args.minutes + 1):
            before, started, memory = clients.counts.copy(), time.monotonic(), []
            cpu_before = _cpu_seconds(pid)
            for part in range(1, 61):
                await sleep_until(started + args.minute_seconds * part / 60)
                memory.append(_resident_mib(pid))
            counts, seconds = clients.counts - before, time.monotonic() - started
            minutes.append(last := Minute(mean(memory), counts["steps"] / seconds))
            cells = (
                f"{last.memory:.1f} | {last.steps_per_second:.1f} | {(_cpu_seconds(pid) - cpu_before) / seconds:.0%}"
            )
            print(f"| {number} | {cells} | {counts['arrivals']} | {counts['failures']} |", flush=True)
        for place in places:
            place.cancel()
    passed = not clients.counts["failures"]
    for name, first, final in zip(("Memory", "Throughput"), minutes[0], minutes[-1], strict=True):
        change = final / first - 1 if first else np.inf
        passed &= (steady := abs(change) <= ALLOWED_CHANGE)
        print(f"{name}: {change:+.1%} from the first minute, {'within' if steady else 'BEYOND'} {ALLOWED_CHANGE:.0%}")
    print(f"Steps: {clients.counts['steps']:,} right; errors and wrong outputs: {clients.counts['failures']:,}")
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=int, default=10, help="to measure")
    parser.add_argument("--minute-seconds", type=float, default=60, help="less, for a quick check")
    parser.add_argument("--warm-up", type=float, default=10, help="seconds of load before the first minute")
    parser.add_argument("--clients", type=int, default=500, help="half over HTTP, half on simple and packed streams")
    parser.add_argument("--period", type=float, default=1.0, help="seconds between a client's steps")
    parser.add_argument("--layer", type=Layer.parse, default="128/128", help="the int8 LSTM")
    args = parser.parse_args(argv)
    model = Model([random_lstm(args.layer, (), np.random.default_rng(0))])
    with tempfile.TemporaryDirectory() as scratch:
        write_bundle(model, Path(scratch) / f"{MODEL}.safetensors")
        with running_server(Path(scratch)) as (url, pid):
            return int(not asyncio.run(soak(url, pid, model, args)))


def _resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    sys.exit(main())
