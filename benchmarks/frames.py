"""The CPU time that a server's processes take for a 20 ms frame and for a job: `python -m benchmarks.frames`.

It needs Linux. docs/bench.md has the method.
"""

from __future__ import annotations

import argparse
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import psutil
from numpy.typing import NDArray
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from benchmarks.server import running_server
from qlstm import wire
from qlstm.bench import Load, measure
from qlstm.bench.tally import Window
from qlstm.model import Graph, write_bundle

MODEL, WORKERS, SAMPLES = "echo", 2, 320
COLUMNS = ("worker, a frame", "worker, a job", "worker, a paced frame", "engine, a frame", "engine, a job")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames", description=__doc__)
    add = parser.add_argument
    add("--beside", nargs="*", default=[], metavar="PYTHON", help="other installations of qlstm, which take turns")
    add("--callers", type=int, default=200, help="of each worker (default: 200)")
    add("--rounds", type=int, default=100, help="in which every caller sends a frame (default: 100)")
    add("--seconds", type=float, default=5.0, help="of callers that send by the clock (default: 5)")
    add("--runs", type=int, default=3)
    args = parser.parse_args(argv)
    figures: dict[str, list[list[float]]] = {python: [] for python in [sys.executable, *args.beside]}
    for python in [*figures] * args.runs:
        with _server(python) as (url, engine):
            figures[python].append(_measure(url, engine, args))
    print(f"Microseconds of CPU time, the middle of {args.runs} runs\n\n| Server | {' | '.join(COLUMNS)} |")
    print("|---" + "|--:" * len(COLUMNS) + "|")
    for python, runs in figures.items():
        print(f"| {python} | {' | '.join(f'{each * 1e6:.1f}' for each in np.median(runs, axis=0))} |")
    return 0


@contextmanager
def _server(python: str) -> Iterator[tuple[str, psutil.Process]]:
    """Its model has DTLN's step and costs next to nothing."""
    graph = Graph()
    graph.output("y", graph.window(graph.input("x", 128), 256)[:128] * 0.5)
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(graph.model(sample_rate=16000), Path(folder) / f"{MODEL}.safetensors")
        options = ["--workers", str(WORKERS), "--max-streams", "100000"]
        with running_server(Path(folder), options, python) as (url, pid):
            yield url, psutil.Process(pid)


def _measure(url: str, engine: psutil.Process, args: argparse.Namespace) -> list[float]:
    workers = [child for child in engine.children() if "workers.main" in " ".join(child.cmdline())]
    with ExitStack() as stack:
        callers = [_Caller(stack, url) for _ in range(WORKERS * args.callers)]
        _take_turns(callers, workers, engine, 3)
        many = _take_turns(callers, workers, engine, args.rounds) / WORKERS
        one = _take_turns(callers[:1], workers, engine, 5 * args.rounds)
    frame = (many - one) / (args.callers - 1)
    job = one - frame
    return [frame[0], job[0], _paced(url, workers, args), frame[1], job[1]]


class _Caller:
    """It has no thread that reads. Each reply would wake that, and the worker would be charged for it."""

    def __init__(self, stack: ExitStack, url: str) -> None:
        address = parse_uri(f"{url.replace('http', 'ws')}/v1/stream")
        self._socket = stack.enter_context(socket.create_connection((address.host, address.port), 60))
        self._protocol = ClientProtocol(address)
        self._protocol.send_request(self._protocol.connect())
        self._socket.sendall(b"".join(self._protocol.data_to_send()))
        self._read()
        self._write({"op": "attach", "model": MODEL, "ack": 0})
        self._read()
        self._sent, self._pcm = 0, np.random.default_rng(0).integers(-3000, 3000, SAMPLES, np.int16)

    def send(self) -> None:
        self._write({"op": "chunk", "input": self._pcm, "offset": SAMPLES * self._sent, "ack": self._sent})
        self._sent += 1

    def receive(self) -> None:
        if (reply := msgpack.unpackb(self._read().data)).get("offset") != SAMPLES * self._sent:
            raise RuntimeError(f"a frame was answered with {reply}")

    def _write(self, fields: dict[str, Any]) -> None:
        self._protocol.send_binary(wire.encode_body(fields, wire.MSGPACK))
        self._socket.sendall(b"".join(self._protocol.data_to_send()))

    def _read(self) -> Any:
        while True:
            if not (data := self._socket.recv(1 << 16)):
                raise RuntimeError("the server closed a stream")
            self._protocol.receive_data(data)
            for event in self._protocol.events_received():
                if not isinstance(event, Frame) or event.opcode is Opcode.BINARY:
                    return event


def _take_turns(
    callers: list[_Caller], workers: list[psutil.Process], engine: psutil.Process, rounds: int
) -> NDArray[np.float64]:
    """The workers' and the engine's seconds for a round. The workers are stopped until all frames wait for them."""
    before = np.array([_seconds(workers), _seconds([engine])])
    for _ in range(rounds):
        for worker in workers:
            worker.suspend()
        for caller in callers:
            caller.send()
        for worker in workers:
            worker.resume()
        for caller in callers:
            caller.receive()
    return (np.array([_seconds(workers), _seconds([engine])]) - before) / rounds


def _paced(url: str, workers: list[psutil.Process], args: argparse.Namespace) -> float:
    """The workers' seconds for a frame when callers send by the clock, with all the jobs that this makes."""
    load, used = Load(MODEL, "stream", WORKERS * args.callers, seconds=args.seconds), []

    def meanwhile(window: Window) -> None:
        for moment in (window.measured, window.end):
            time.sleep(max(moment - time.monotonic(), 0))
            used.append(_seconds(workers))

    report = measure(url, load, meanwhile=meanwhile)
    if not report.passed:
        raise RuntimeError(f"the paced callers met errors:\n{report}")
    return (used[1] - used[0]) / (report.steps_per_second * args.seconds * 128 / SAMPLES)


def _seconds(processes: list[psutil.Process]) -> float:
    """To the nanosecond, where the usual counts are in hundredths."""
    files = (file for process in processes for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


if __name__ == "__main__":
    sys.exit(main())
