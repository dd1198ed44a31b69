"""Load a server with default settings over loopback: `python -m benchmarks.streams`. docs/bench.md lists the parts.

Each part's figures are printed as it ends. A part may name its sessions, as in `--parts silero=150`.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.layers import random_lstm
from benchmarks.server import QLSTM, running_server
from benchmarks.shapes import Layer
from benchmarks.usage import Usage
from qlstm import Client
from qlstm.bench import Load, measure
from qlstm.bench.load import random_inputs
from qlstm.bench.tally import Window
from qlstm.model import Model, write_bundle

LSTM, SILERO, DTLN, DTLN_FP16, GTCRN = "lstm", "silero-vad", "dtln", "dtln-fp16", "gtcrn"
RECOGNISER = "recogniser"  # There is none to pull, so --models must have it.
Figures = dict[str, Any]


class Part(NamedTuple):
    load: Load
    one_worker: bool = False
    sequences: bool = False  # Whether another client sends long sequences meanwhile


_BYSTANDERS = Load(LSTM, "http", 32, period=0.032)
PARTS = {
    "calls-dtln": Part(Load(DTLN, "call", 3500, processes=5)),
    "calls-telephone": Part(Load(DTLN, "call", 3000, processes=5, detect=SILERO, sample_rate=8000, encoding="mulaw")),
    "calls-gtcrn": Part(Load(GTCRN, "call", 3000, processes=5)),
    "calls-deepfilternet3": Part(Load("deepfilternet3", "call", 2000, processes=4)),
    "calls-recogniser": Part(Load(RECOGNISER, "call", 3000, processes=5)),
    "silero": Part(Load(SILERO, "stream", 2500, processes=6)),
    "dtln": Part(Load(DTLN, "stream", 2500, processes=6)),
    "packed-silero": Part(Load(SILERO, "packed", 60_000, period=0.032, processes=6, frames=1)),
    "packed-dtln": Part(Load(DTLN_FP16, "packed", 10_000, chunks=True, processes=4, frames=1)),
    "packed-recogniser": Part(Load(RECOGNISER, "packed", 10_000, chunks=True, processes=4, frames=1)),
    "http": Part(Load(SILERO, "http", 5000, processes=4, connections=1250)),
    "alone": Part(_BYSTANDERS),
    "beside": Part(_BYSTANDERS, sequences=True),
    "overload": Part(Load(DTLN, "stream", 6400, processes=6)),
    "flat": Part(Load(LSTM, "packed", 16_384, processes=4, frames=1)),
    "one-worker": Part(Load(SILERO, "stream", 300, processes=2), one_worker=True),
    "one-worker-overload": Part(Load(SILERO, "stream", 800, processes=2), one_worker=True),
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    results: dict[str, list[Figures]] = {}
    for one_worker, group in groupby(args.parts, lambda named: named[1].one_worker):
        parts = list(group)
        with ExitStack() as stack:
            folder, began = Path(stack.enter_context(tempfile.TemporaryDirectory())), time.monotonic()
            for model in {name for _, part in parts for name in (part.load.model, part.load.detect) if name}:
                _provide(model, folder, args)
            options = [*args.serve.split(), *(["--workers", "1"] if one_worker else [])]
            url, pid = stack.enter_context(running_server(folder, options))
            health = httpx.get(f"{url}/healthz", trust_env=False).text
            print(f"Server {' '.join(options)} ready in {time.monotonic() - began:.1f} s: {health}", flush=True)
            for name, part in parts * args.runs:
                print(f"\n== {name}", flush=True)
                try:
                    figures = _run(part, url, pid, args)
                except Exception as error:
                    traceback.print_exc()
                    figures = {"passed": False, "error": str(error)}
                results.setdefault(name, []).append(figures)
                if args.json:
                    args.json.write_text(json.dumps(results))
    return int(not all(figures["passed"] for runs in results.values() for figures in runs))


def _run(part: Part, url: str, pid: int, args: argparse.Namespace) -> Figures:
    load = replace(part.load, seconds=args.seconds, warm_up=args.warm_up)
    load = replace(load, processes=args.processes or load.processes, frames=args.frames or load.frames)
    usage, began = Usage(), time.monotonic()
    sequence_seconds: list[float] = []

    def meanwhile(window: Window) -> None:
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(usage.watch, url, pid, window)
            if part.sequences:
                sequence_seconds.extend(_send_sequences(url, args.sequence_steps, window.end))
            watching.result()

    report = measure(url, load, timeout=args.timeout, meanwhile=meanwhile)
    print(report, usage, sep="\n")
    if report.refused_sessions:
        admitted = load.sessions - report.refused_sessions
        print(f"offered    {load.sessions / admitted:.1f} times the {admitted:,} sessions that it admitted")
    if sequence_seconds:
        print(f"beside     {args.sequence_steps:,}-step sequences of {np.median(sequence_seconds):.2f} s")
    print(f"in all     {report.generator_cores:.1f} cores of generator, {time.monotonic() - began:.0f} s", flush=True)
    return asdict(report) | asdict(usage) | {"passed": report.passed, "sequence_seconds": sequence_seconds}


def _send_sequences(url: str, steps: int, end: float) -> list[float]:
    """One after another until the end. Gives how long each took."""
    seconds: list[float] = []
    with Client(url, retries=0) as client, client.session(LSTM) as session:
        inputs = random_inputs(client.model(LSTM), (steps,), np.random.default_rng(0))
        while (started := time.monotonic()) < end or not seconds:
            session.sequence(inputs)
            seconds.append(time.monotonic() - started)
    return seconds


def _provide(model: str, folder: Path, args: argparse.Namespace) -> None:
    bundle = folder / f"{model}.safetensors"
    if model == LSTM:
        write_bundle(Model([random_lstm(args.layer, (), np.random.default_rng(0))]), bundle)
    elif args.models and (given := args.models / bundle.name).exists():
        bundle.write_bytes(given.read_bytes())
    elif model != RECOGNISER:  # If this fails, it says why, and only the model's own parts are lost.
        pull = [DTLN, "--precision", "fp16"] if model == DTLN_FP16 else [model]
        with tempfile.TemporaryDirectory() as pulled:
            subprocess.run([*QLSTM, "pull", *pull, "-o", pulled], stdout=subprocess.DEVNULL)
            for made in Path(pulled).glob("*.safetensors"):
                bundle.write_bytes(made.read_bytes())


def _part(text: str) -> tuple[str, Part]:
    name, _, sessions = text.partition("=")
    if name not in PARTS:
        raise argparse.ArgumentTypeError(f"found {name!r}; expected one of {', '.join(PARTS)}")
    part = PARTS[name]
    return text, part._replace(load=replace(part.load, sessions=int(sessions or part.load.sessions)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    add = parser.add_argument
    usual = [(name, part) for name, part in PARTS.items() if part.load.model != RECOGNISER]
    add("--parts", nargs="+", type=_part, default=usual, help=f"in this order, of: {', '.join(PARTS)}")
    add("--models", type=Path, help=f"a folder of bundles: {SILERO}, {DTLN}, {DTLN_FP16}, {GTCRN}. Others are pulled")
    add("--seconds", type=float, default=60.0, help="measured in each part (default: 60)")
    add("--warm-up", type=float, default=2.0, help="seconds before that (default: 2)")
    add("--runs", type=int, default=1, help="of each part")
    add("--processes", type=int, help="of the generator, in place of each part's own number")
    add("--frames", type=int, help="that each process divides its packed sessions into, likewise")
    add("--layer", type=Layer.parse, default="128/128", help="the int8 LSTM")
    add("--sequence-steps", type=int, default=100_000, help="in each long sequence")
    add("--timeout", type=float, default=5.0, help="seconds that a part's last replies are waited for")
    add("--serve", default="", help="more options for the server, as in --serve='--workers 4'")
    add("--json", type=Path, help="a file to write after each part")
    return parser


if __name__ == "__main__":
    sys.exit(main())
