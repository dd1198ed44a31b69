"""Time the engine beside cuDNN, host memory to host memory: `python -m benchmarks.engine`.

Every contender starts with its input and row numbers in pinned memory, filled anew before each call and outside the
timed region. The time covers the upload, gathering the state from scattered rows of the pool, the steps, scattering
the state, the download into pinned memory, and the Python around all of it. The table goes to standard output, the
rest to standard error.
"""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.layers import OPTIONS
from benchmarks.pipeline import TimedPipeline
from benchmarks.shapes import LAYERS, LOADS, POOL_ROWS, Layer, Load
from benchmarks.timing import Timing
from qlstm.engine import open_device
from qlstm.errors import QlstmError

Contender = Callable[[Layer, Load, float], Timing]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        layers, loads = [Layer.parse(text) for text in args.layers], [Load.parse(text) for text in args.loads]
        device = open_device(args.device, args.kernels)
    except (ValueError, QlstmError) as error:
        parser.error(str(error))
    peer_name, peers = (None, {}) if args.no_peers else _cudnn_peers()
    setup = {"device": device.info.name, "kernels": device.kernels, "options": args.options, "peer": peer_name}
    print(json.dumps(setup), file=sys.stderr)

    results = []
    print(report.table_head(list(peers)))
    for layer in layers:
        with closing(TimedPipeline(partial(open_device, args.device, args.kernels), layer, args.options)) as engine:
            contenders = {report.ENGINE: engine.time} | {name: partial(peer, layer) for name, peer in peers.items()}
            for load in loads:
                results.append(_time_shape(layer, load, contenders, args.seconds))
                print(report.table_row(results[-1], list(peers)), flush=True)
                _write_json(args.json, setup, results, list(peers))  # After each shape: a driver may crash or hang.
    if peers:
        print(report.table_foot(results, list(peers)))
    return int(any(result.failures for result in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    add = parser.add_argument
    add("--layers", nargs="+", default=LAYERS, metavar="INPUTS/CELLS[/PROJECTION]", help=f"default: {' '.join(LAYERS)}")
    add("--loads", nargs="+", default=LOADS, metavar="SESSIONSxSTEPS", help=f"default: {' '.join(LOADS)}")
    add("--options", nargs="+", default=[], choices=OPTIONS, help="for the engine's layer; the peer's stays plain")
    add("--device", help="gpu, cpu, an index or part of a name (default: the best)")
    add("--kernels", help="tensor-core, cpu or portable (default: the best)")
    add("--no-peers", action="store_true", help="time the engine alone")
    add("--seconds", type=float, default=0.2, help="measuring time per shape and contender (default: %(default)s)")
    add("--json", type=Path, default=Path("build/engine-benchmark.json"), help="default: %(default)s")
    return parser


def _cudnn_peers() -> tuple[str | None, dict[str, Contender]]:
    try:
        from benchmarks import cudnn  # PyTorch is no dependency of the project.

        return cudnn.describe(), {"cuDNN fp16 eager": cudnn.time_eager, "cuDNN fp16 graph": cudnn.time_graph}
    except (ImportError, RuntimeError) as error:
        print(f"Timing the engine alone, because cuDNN cannot run here: {error}", file=sys.stderr)
        return None, {}


def _time_shape(
    layer: Layer, load: Load, contenders: dict[str, Callable[[Load, float], Timing]], seconds: float
) -> report.Result:
    result = report.Result(str(layer), str(load))
    for name, contender in contenders.items():
        try:
            result.timings[name] = contender(load, seconds)
        except Exception as error:  # One failure must not cost the other measurements.
            result.failures[name] = f"{type(error).__name__}: {error}"
            print(f"{name} failed on {layer}, {load}:\n{traceback.format_exc(limit=-2)}", file=sys.stderr)
    return result


def _write_json(path: Path, setup: dict[str, Any], results: list[report.Result], peers: list[str]) -> None:
    document = setup | {
        "pool_rows": POOL_ROWS,
        "shapes": [asdict(result) | {"speedup": {peer: result.speedup(peer) for peer in peers}} for result in results],
        "geometric_mean_speedup": {peer: report.mean_speedup(results, peer) for peer in peers},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
