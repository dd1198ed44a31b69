"""`qlstm bench`: load a running server, and report its speed."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict

from qlstm.cli.sessions import add_key_setting, client_key
from qlstm.errors import InvalidInput


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("bench", help="measure a running server's steps a second and latency")
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("model", metavar="MODEL", help="a model that it serves")
    add_key_setting(parser)
    transport = "packed frames on one WebSocket (the default), a WebSocket for each session, a request a step, or calls"
    parser.add_argument("--transport", choices=("packed", "stream", "http", "call"), default="packed", help=transport)
    pace = parser.add_mutually_exclusive_group()
    period = "pace each session (default: 20 for streams, calls and chunks, and otherwise flat out)"
    pace.add_argument("--period", type=_number(float, 0.1), metavar="MS", help=period)
    pace.add_argument("--real-time", action="store_true", help="pace each session at an audio model's sample rate")
    chunks = "packed: send a period of audio at a time, 20 ms by default, as streams do"
    parser.add_argument("--chunks", action="store_true", help=chunks)
    parser.add_argument(
        "--detect", metavar="MODEL", help="call: a detector behind the filter, or beside the recogniser"
    )
    parser.add_argument("--sample-rate", type=_number(int, 1), metavar="HZ", help="call: by default the model's")
    parser.add_argument(
        "--encoding", choices=("pcm", "float32", "mulaw", "alaw"), default="pcm", help="call: its audio"
    )
    for name, parse, default, text in (
        ("--sessions", _number(int, 1), 256, "sessions to open"),
        ("--seconds", _number(float, 0.01), 5.0, "seconds to measure"),
        ("--warm-up", _number(float, 0), 1.0, "seconds of load before that"),
        ("--processes", _number(int, 1), 1, "load processes, which share the sessions"),
        ("--frames", _number(int, 1), 4, "packed: frames that each process divides its sessions into"),
        ("--connections", _number(int, 1), 256, "http: the most connections of each process"),
    ):
        parser.add_argument(name, type=parse, default=default, metavar="N", help=f"{text} (default: {default:g})")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from qlstm.bench import Load, measure

    api_key = client_key(arguments)
    period = arguments.period and arguments.period / 1000
    if arguments.real_time:
        period = _step_seconds(arguments.url, arguments.model, api_key)
    options = ("model", "transport", "sessions", "seconds", "warm_up", "processes", "frames", "connections")
    given = {name: getattr(arguments, name) for name in (*options, "chunks", "detect", "sample_rate", "encoding")}
    load = Load(period=period, **given)
    report = measure(arguments.url, load, api_key=api_key)
    print(json.dumps(asdict(report)) if arguments.json else report)
    return 0 if report.passed else 1


def _step_seconds(url: str, name: str, api_key: str | None) -> float:
    from qlstm.bench.load import step_seconds
    from qlstm.client import Client

    with Client(url, api_key=api_key, retries=2) as client:
        model = client.model(name)
    if not model["sample_rate"]:
        raise InvalidInput(f"{name!r} has no sample rate, which --real-time needs; give --period instead")
    return step_seconds(model)


def _number(kind: type[float], least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"found {text!r}; expected {least:g} or more")
        return kind(text)

    return number
