"""`qlstm inspect`: what a bundle takes, gives and holds."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qlstm.model import Bundle, Model, Port

_MOST_LISTED = 24  # layers, in a summary that is not asked for all


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("inspect", help="check a bundle and describe its layers")
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a .safetensors bundle")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.model import read_bundle

    bundle = read_bundle(arguments.bundle)
    if arguments.json:
        print(json.dumps({"name": bundle.name, "version": bundle.version, **bundle.model.describe()}, indent=2))
    else:
        print(summary(bundle, every_layer=True))


def summary(bundle: Bundle, every_layer: bool = False) -> str:
    model = bundle.model
    lines = [
        f"{bundle.name}, version {bundle.version}, {len(bundle.data):,} bytes",
        f"input   {model.input}",
        *_ports(model.inputs, "input"),
        f"output  {model.output}",
        *_ports(model.outputs, "output"),
        *([f"audio   {_audio(model, model.sample_rate)}"] if model.sample_rate else []),
        *([f"text    a speech recogniser with {len(model.tokens):,} tokens"] if model.tokens else []),
        *([f"window  each output is from the latest {_steps(model.window)} alone"] if model.window else []),
        *([f"columns {', '.join(model.columns)}"] if model.columns else []),
        f"state   {model.state_bytes:,} bytes for each session",
    ]
    layers = model.describe()["layers"]
    if len(layers) > _MOST_LISTED:
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each["kind"] for each in layers).most_common())
        lines.append(f"layers  {len(layers)}, with {sum(each['parameters'] for each in layers):,} parameters: {kinds}")
    if layers and (every_layer or len(layers) <= _MOST_LISTED):
        lines += ["", *_table(layers)]
    return "\n".join(lines)


def _ports(ports: Sequence[Port], usual_name: str) -> list[str]:
    if len(ports) == 1 and (ports[0].name, len(ports[0].shape)) == (usual_name, 1):
        return []
    tokens = [f", token ids below {port.vocabulary:,}" if port.vocabulary else "" for port in ports]
    return [f"          {port.name} {list(port.shape)}{note}" for port, note in zip(ports, tokens, strict=True)]


def _steps(count: int) -> str:
    return "step" if count == 1 else f"{count:,} steps"


def audio_step(model: Model, rate: int) -> str:
    samples = model.inputs[0].size
    return f"{samples:,} {'sample' if samples == 1 else 'samples'} ({1000 * samples / rate:g} ms)"


def _audio(model: Model, rate: int) -> str:
    step = f"{rate:,} Hz, {1000 * model.inputs[0].size / rate:g} ms a step"
    return f"{step}; the output lags by {model.lag:,} samples ({1000 * model.lag / rate:g} ms)" if model.lag else step


def _table(layers: list[dict[str, Any]]) -> list[str]:
    """In a chain, where each layer reads the one before it, that goes without saying."""
    chain = all(layer["reads"] == [index - 1] for index, layer in enumerate(layers))
    reads = ["" if chain else f"reads {_sources(layer['reads'])}  " for layer in layers]
    digits, reads_width = max(2, len(str(len(layers) - 1))), min(max(map(len, reads)), 24)
    kind_width = max(10, *(len(layer["kind"]) for layer in layers))
    precision_width = max(len(layer["precision"]) for layer in layers)
    sizes = [f"{layer['input']['size']} -> {layer['output']['size']}" for layer in layers]
    sizes_width = max(12, *map(len, sizes))
    return [
        f"{index:>{digits}}  {layer['kind']:<{kind_width}}  {layer['precision']:<{precision_width}}  "
        f"{sizes[index]:<{sizes_width}}  {layer['parameters']:>10,} parameters  {reads[index]:<{reads_width}}"
        f"{_options(layer['params'])}".rstrip()
        for index, layer in enumerate(layers)
    ]


def _sources(reads: list[int]) -> str:
    """Such as "input, 3, 5-8"."""
    layers = [index for index in reads if index >= 0]
    firsts, lasts = ([index for index in layers if index + side not in layers] for side in (-1, 1))
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return ", ".join(["input"] * (-1 in reads) + runs) or "constants"


def _options(params: dict[str, Any]) -> str:
    """The options that are on. Scales and zero points are left to --json."""
    shown = {name: value for name, value in params.items() if value and not name.endswith(("_scale", "_zero_point"))}
    return ", ".join(
        name if value is True else f"{name} {format(value, 'g' if isinstance(value, float) else '')}"
        for name, value in shown.items()
    )
