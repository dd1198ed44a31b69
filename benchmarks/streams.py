"""Load one server process over loopback, with default settings: `python -m benchmarks.streams`.

It measures packed frames flat out on an int8 LSTM, real-time Silero streams of int16 PCM, and the latency of paced HTTP
sessions alone and while another client sends long sequences. A table and then JSON go to standard output.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.layers import random_lstm
from benchmarks.server import QLSTM, running_server
from benchmarks.shapes import Layer
from qlstm import Client
from qlstm.bench import Load, measure
from qlstm.bench.load import random_inputs
from qlstm.model import Model, write_bundle

LSTM, SILERO = "lstm", "silero-vad"
PERIOD = 0.032
PARTS = ("flat", "silero", "alone", "beside")
HEAD = (
    "| Part | Sessions | Steps/s | p50 ms | p99 ms | Max ms | Missed | Generator | Outputs |\n"
    "|---|--:|--:|--:|--:|--:|--:|--:|---|"
)

Figures = dict[str, Any]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    common = Load(LSTM, seconds=args.seconds, warm_up=args.warm_up, processes=args.processes, frames=args.frames)
    flat = replace(common, sessions=args.sessions)
    silero = replace(common, model=SILERO, sessions=args.streams, period=PERIOD)
    paced = replace(common, transport="http", sessions=args.bystanders, period=PERIOD, processes=1)
    parts: dict[str, Callable[[str], Figures]] = {
        "flat": lambda url: _measure(url, flat, args.timeout),
        "silero": lambda url: _measure(url, silero, args.timeout),
        "alone": lambda url: _measure(url, paced, args.timeout),
        "beside": lambda url: _beside_sequences(url, paced, args.timeout, args.sequence_steps),
    }
    results: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as scratch:
        _write_models(Path(scratch), args.layer, silero="silero" in args.parts)
        with running_server(Path(scratch)) as (url, _):
            setup = httpx.get(f"{url}/healthz").json() | {"layer": str(args.layer)}
            print(HEAD, flush=True)
            for name in args.parts:
                try:
                    results[name] = parts[name](url)
                except Exception as error:
                    traceback.print_exc()
                    results[name] = {"error": str(error)}
                print(_row(name, results[name]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps({"setup": setup, "results": results}))
    print(f"\n{json.dumps({'setup': setup, 'results': results})}")
    return int(not all("error" not in figures and figures["check"]["passed"] for figures in results.values()))


def _measure(url: str, load: Load, timeout: float) -> Figures:
    return asdict(measure(url, load, timeout=timeout))


def _beside_sequences(url: str, load: Load, timeout: float, steps: int) -> Figures:
    """Sequences follow one another from before the load starts until it has ended."""
    done = threading.Event()

    def send_sequences() -> list[float]:
        seconds: list[float] = []
        with Client(url, retries=0) as client, client.session(LSTM) as session:
            inputs = random_inputs(client.model(LSTM), (steps,), np.random.default_rng(0))
            while not (seconds and done.is_set()):
                started = time.monotonic()
                session.sequence(inputs)
                seconds.append(time.monotonic() - started)
        return seconds

    with ThreadPoolExecutor(1) as thread:
        sequences = thread.submit(send_sequences)
        try:
            figures = _measure(url, load, timeout)
        finally:
            done.set()
        return figures | {"sequence_steps": steps, "sequence_seconds": sequences.result()}


def _write_models(folder: Path, layer: Layer, *, silero: bool) -> None:
    write_bundle(Model([random_lstm(layer, (), np.random.default_rng(0))]), folder / f"{LSTM}.safetensors")
    if silero:  # If this fails, it says why, and only its own part is lost.
        subprocess.run([*QLSTM, "pull", SILERO, "-o", str(folder)], stdout=subprocess.DEVNULL)


def _row(name: str, figures: Figures) -> str:
    if "error" in figures:
        return f"| {name} | | | | | | | | failed: {figures['error']} |"
    if "sequence_seconds" in figures:
        name += f" {figures['sequence_steps']:,}-step sequences of {np.median(figures['sequence_seconds']):.2f} s"
    check = figures["check"]
    cells = [
        name,
        f"{figures['load']['sessions']:,}",
        f"{figures['steps_per_second']:,.0f}",
        *("" if figures[key] is None else f"{figures[key]:.1f}" for key in ("p50_ms", "p99_ms", "max_ms")),
        f"{figures['missed_steps']:,}",
        f"{figures['generator_busy']:.0%}",
        f"{'right' if check['passed'] else 'WRONG'}, within {check['largest_difference']:.2g}",
    ]
    return f"| {' | '.join(cells)} |"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.streams", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure, in this order")
    parser.add_argument("--layer", type=Layer.parse, default="128/128", help="the int8 LSTM")
    parser.add_argument("--sessions", type=int, default=16_384, help="flat out")
    parser.add_argument("--streams", type=int, default=10_000, help="of Silero")
    parser.add_argument("--bystanders", type=int, default=32, help="paced HTTP sessions")
    parser.add_argument("--sequence-steps", type=int, default=100_000, help="in each long sequence")
    parser.add_argument("--processes", type=int, default=4, help="that send packed frames")
    parser.add_argument("--frames", type=int, default=1, help="that each process divides its sessions into")
    parser.add_argument("--seconds", type=float, default=3.0, help="measured in each part")
    parser.add_argument("--warm-up", type=float, default=2.0, help="seconds before that")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds without a reply that fail a part")
    parser.add_argument("--json", type=Path, help="a file to write after each part")
    return parser


if __name__ == "__main__":
    sys.exit(main())
