"""Serve a 128/128 int8 LSTM from qlstm and from real Triton, on the CPU: `python -m benchmarks.triton ENVIRONMENT`.

ENVIRONMENT is a virtual environment with nvidia-pytriton==0.7.0, numpy<2 and onnxruntime. That package has only the
Python backend, so Triton calls ONNX Runtime from there, once for each batch. Both servers get the same /v2 requests
from the same generator, on 256 connections, and it shares their cores. Packed frames come from `qlstm bench`. The
contenders take turns, each figure is the median of the rounds, and ratios are to Triton's best setting.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import triton_load
from benchmarks.layers import random_lstm
from benchmarks.shapes import Layer
from benchmarks.triton_peer import Server, Setting, free_port, running, triton_server, write_repository
from qlstm import bench, reference
from qlstm.model import Model, write_bundle

PEER_TOLERANCE = 8  # In output codes. ONNX Runtime keeps float state, so it rounds differently.
BEST = [Setting(batch=128, delay_us=2000), Setting(batch=64), Setting(precision="fp32")]
SWEEP = [
    *BEST,
    Setting(),
    Setting(batch=128),
    Setting(precision="fp32", batch=128),
    Setting(delay_us=1000),
    Setting(delay_us=20000),
    Setting(batch=128, delay_us=20000),
    Setting(threads=2),
    Setting(instances=2),
    Setting(batch=128, delay_us=20000, instances=2),
    Setting("direct"),
    Setting("direct", batch=128, delay_us=20000),
    Setting("direct", delay_us=20000, instances=2),
]

Figures = tuple[
    float, float, float, float
]  # Steps a second, p99 in ms, server CPU µs a step, and the largest error in codes


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    for sessions in args.sessions:
        print(f"\n{sessions:,} sessions\n")
        _compare(sessions, args)
    return 0


def _compare(sessions: int, args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    layer = random_lstm(Layer(128, 128), (), rng)
    inputs = rng.integers(-128, 128, (sessions, triton_load.CHECKED_STEPS, layer.input.size), np.int8)
    expected = reference.run(Model([layer]), inputs)[:, 1:].astype(int)

    def over_http(server: Server, model: str, tolerance: int) -> Figures:
        before = server.cpu_seconds()
        rate, p99, steps, outputs = triton_load.measure(server.url, model, inputs, layer.output.size, args.seconds)
        cpu = 1e6 * (server.cpu_seconds() - before) / steps
        error = max(np.abs(found - right[: len(found)]).max() for found, right in zip(outputs, expected, strict=True))
        if error > tolerance:
            raise RuntimeError(f"{model} is {error} codes from the reference; expected at most {tolerance}")
        return rate, p99, cpu, error

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        folder, port, settings = Path(scratch), free_port(), SWEEP if args.sweep else BEST
        write_bundle(Model([layer]), folder / "lstm.safetensors")
        write_repository(folder / "repository", layer, settings, sessions)
        command = [
            sys.executable,
            "-m",
            "qlstm",
            "serve",
            scratch,
            "--device=cpu",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--state={scratch}/state/state.db",
        ]
        ours = servers.enter_context(running(command, port, folder / "qlstm.log", {}))
        peer = servers.enter_context(
            triton_server(args.environment.absolute(), folder / "repository", args.http_threads)
        )
        contenders = {f"Triton, {each.name}": partial(over_http, peer, each.name, PEER_TOLERANCE) for each in settings}
        contenders["qlstm, a /v2 request a step"] = partial(over_http, ours, "lstm", 0)
        for frames in args.frames:
            packed = partial(_packed, ours, sessions, frames, args.seconds)
            contenders[f"qlstm, packed, {frames} x {sessions // frames}"] = packed
        _print_table(_take_turns(contenders, args.rounds))


def _packed(server: Server, sessions: int, frames: int, seconds: float) -> Figures:
    load = bench.Load("lstm", sessions=sessions, seconds=seconds, warm_up=triton_load.WARM_UP_SECONDS, frames=frames)
    before = _steps_computed(server), server.cpu_seconds()
    report = bench.measure(server.url, load)
    cpu = 1e6 * (server.cpu_seconds() - before[1]) / (_steps_computed(server) - before[0])
    if not report.passed:
        raise RuntimeError(f"packed frames gave wrong outputs: {report}")
    return report.steps_per_second, report.p99_ms, cpu, report.check.largest_difference


def _steps_computed(server: Server) -> float:
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", trust_env=False).text)
    return next(family.samples[0].value for family in families if family.name == "qlstm_steps")


def _take_turns(contenders: dict[str, Callable[[], Figures]], rounds: int) -> dict[str, np.ndarray]:
    figures: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            figures[name].append(contender())
            print(f"{name}: {figures[name][-1][0]:,.0f} steps/s", file=sys.stderr)
    return {name: np.transpose(rows) for name, rows in figures.items()}


def _print_table(figures: dict[str, np.ndarray]) -> None:
    best = max(np.median(rates) for name, (rates, *_) in figures.items() if name.startswith("Triton"))
    print("| Server | Steps/s | Range | Over Triton's best | p99, ms | Server CPU, µs a step | Largest error |")
    print("|---|" + "--:|" * 6)
    for name, (rates, p99, cpu, errors) in figures.items():
        speed = f"{np.median(rates):,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {np.median(rates) / best:.2f}x"
        print(f"| {name} | {speed} | {np.median(p99):.1f} | {np.median(cpu):.1f} | {max(errors):.0f} |")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path, help="the virtual environment that holds Triton")
    parser.add_argument("--sessions", type=int, nargs="+", default=[256, 5000], help="a table for each number")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sweep", action="store_true", help="try many settings of Triton, not only the best few")
    parser.add_argument("--http-threads", type=int, default=2, help="of Triton's HTTP server")
    parser.add_argument("--frames", type=int, nargs="*", default=[1, 2], help="frames that share the packed sessions")
    return parser


if __name__ == "__main__":
    sys.exit(main())
