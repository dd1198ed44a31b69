"""Time the engine beside its peers, host memory to host memory: `python -m benchmarks.engine`.

Every contender starts with its input and row numbers in pinned memory, filled anew before each call and outside the
timed region. The time covers the upload, gathering the state from scattered rows of the pool, the steps, scattering
the state, the download into pinned memory, and the Python around all of it. A GPU is compared with cuDNN, and with
FlashRNN if that is installed; a CPU with ONNX Runtime and LiteRT. The tables go to standard output, the rest to
standard error.
"""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.floor import measure_limits
from benchmarks.layers import GRU, random_model
from benchmarks.pipeline import TimedPipeline
from benchmarks.report import Comparison
from benchmarks.shapes import LAYERS, LOADS, POOL_ROWS, Layer, Load
from benchmarks.timing import Timing
from qlstm.engine import Device, open_device
from qlstm.errors import QlstmError

Peers = dict[str, Callable[[Layer, Load, float], Timing]]
FORMS = ("int8", "int8 with options", "fp16", "int8-weights", "fp32", GRU)
GRAPH, EAGER, FP32_GRAPH, GRU_GRAPH = "cuDNN fp16", "cuDNN fp16 eager", "cuDNN fp32", "cuDNN GRU"
FLASH = "FlashRNN fp16"
ORT_INT8, ORT_FP32, LITERT = "ONNX Runtime int8", "ONNX Runtime fp32", "LiteRT int8"


def _cudnn() -> tuple[str, Peers]:
    from benchmarks import cuda, cudnn  # The peers are no dependencies of the project.

    graphs = {GRAPH: ("lstm", "fp16"), FP32_GRAPH: ("lstm", "fp32"), GRU_GRAPH: ("gru", "fp16")}
    peers: Peers = {name: partial(cudnn.time_graph, *kind) for name, kind in graphs.items()}
    peers[EAGER] = cudnn.time_eager
    if find_spec("flashrnn"):
        from benchmarks import flash

        peers[FLASH] = flash.time_best
    return cuda.describe(), peers


def _cpu_runtimes() -> tuple[str, Peers]:
    from benchmarks import cpu_peers

    int8, fp32 = (partial(cpu_peers.time_onnx_runtime, precision) for precision in ("int8", "fp32"))
    return cpu_peers.describe(), {ORT_INT8: int8, ORT_FP32: fp32, LITERT: cpu_peers.time_litert}


class Suite(NamedTuple):
    layers: Sequence[str]
    loads: Sequence[str]
    forms: Sequence[str]
    peers: Callable[[], tuple[str, Peers]]
    comparisons: Sequence[tuple[str, str]]  # The chart shows the first two.


GPU_PAIRS = [
    *((form, GRAPH) for form in ("int8", "fp16", "int8-weights")),
    ("fp32", FP32_GRAPH),
    (GRU, GRU_GRAPH),
    ("int8", EAGER),
    ("fp16", FLASH),
]
CPU_PAIRS = [("int8", ORT_INT8), ("fp32", ORT_FP32), ("int8", LITERT)]
GPU_SUITE = Suite(LAYERS, LOADS, FORMS, _cudnn, GPU_PAIRS)
CPU_SUITE = Suite(LAYERS[:2], ["1x1", "256x1", "1x256"], ["int8", "fp32"], _cpu_runtimes, CPU_PAIRS)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        device = open_device(args.device, args.kernels)
        suite = GPU_SUITE if device.info.kind == "gpu" else CPU_SUITE
        layers = [Layer.parse(text) for text in args.layers or suite.layers]
        loads = [Load.parse(text) for text in args.loads or suite.loads]
    except (ValueError, QlstmError) as error:
        parser.error(str(error))
    forms, limits = args.forms or suite.forms, measure_limits(device)
    peer_name, peers = (None, {}) if args.no_peers else _load_peers(suite)
    names = [*forms, *peers]
    comparisons = [Comparison(*pair) for pair in suite.comparisons if set(pair) <= set(names)]
    setup = {"device": device.info.name, "kernels": device.kernels, "peer": peer_name, "limits": asdict(limits)}
    print(json.dumps(setup), file=sys.stderr)

    results = []
    print(report.times_head(names))
    for layer in layers:
        with ExitStack() as stack:
            absent = (GRU, GRU_GRAPH, FLASH) if layer.projection else ()
            engines = {form: TimedPipeline(device, random_model(layer, form)) for form in forms if form not in absent}
            contenders = {form: stack.enter_context(closing(each)).time for form, each in engines.items()}
            contenders |= {name: partial(peer, layer) for name, peer in peers.items() if name not in absent}
            for load in loads:
                present = {name: each for name, each in contenders.items() if name != FLASH or load.steps > 1}
                results.append(_time_shape(layer, load, present, args.seconds))
                results[-1].floor_us = limits.floor_us(layer, load)
                print(report.times_row(results[-1], names), flush=True)
                _write_json(args.json, setup, results, comparisons)  # After each shape: a driver may crash or hang.
    if comparisons:
        print(f"\n{report.speedup_table(results, comparisons)}", flush=True)
    if peers and args.chart:
        report.draw_chart(results, comparisons[:2], device.info.name, args.chart)
    if device.info.kind == "gpu" and not (args.layers or args.loads or args.forms):
        _write_json(args.json, setup | {"properties": _print_properties(device, args.seconds)}, results, comparisons)
    return int(any(result.failures for result in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    add = parser.add_argument
    add("--layers", nargs="+", metavar="INPUTS/CELLS[/PROJECTION]", help=f"default on a GPU: {' '.join(LAYERS)}")
    add("--loads", nargs="+", metavar="SESSIONSxSTEPS", help=f"default on a GPU: {' '.join(LOADS)}")
    add(
        "--forms", nargs="+", choices=FORMS, help="of the engine's layer; the options are CIFG, peephole and layer norm"
    )
    add("--device", help="gpu, cpu, an index or part of a name (default: the best)")
    add("--kernels", help="tensor-core, cpu or portable (default: the best)")
    add("--no-peers", action="store_true", help="time the engine alone")
    add("--seconds", type=float, default=0.2, help="measuring time per shape and contender (default: %(default)s)")
    add("--json", type=Path, default=Path("build/engine-benchmark.json"), help="default: %(default)s")
    add("--chart", type=Path, help="an SVG file to draw, which needs matplotlib")
    return parser


def _load_peers(suite: Suite) -> tuple[str | None, Peers]:
    try:
        return suite.peers()
    except (ImportError, RuntimeError) as error:
        print(f"Timing the engine alone, because its peers cannot run here: {error}", file=sys.stderr)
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


def _print_properties(device: Device, seconds: float) -> dict[str, str]:
    from benchmarks.properties import measure_properties

    print("\n| Measured | Figure |\n|---|---|")
    properties = {}
    for name, figure in measure_properties(device, seconds):
        properties[name] = figure
        print(f"| {name} | {figure} |", flush=True)
    return properties


def _write_json(path: Path, setup: dict[str, Any], results: list[report.Result], pairs: list[Comparison]) -> None:
    document = setup | {
        "pool_rows": POOL_ROWS,
        "shapes": [asdict(each) | {"speedup": {str(pair): each.speedup(pair) for pair in pairs}} for each in results],
        "geometric_mean_speedup": {str(pair): report.mean_speedup(results, pair) for pair in pairs},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
