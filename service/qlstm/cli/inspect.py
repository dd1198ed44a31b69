"""`qlstm inspect`: what a bundle takes, gives and holds."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qlstm.model import Bundle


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
        print(summary(bundle))


def summary(bundle: Bundle) -> str:
    model = bundle.model
    lines = [
        f"{bundle.name}, version {bundle.version}, {len(bundle.data):,} bytes",
        f"input   {model.input}",
        f"output  {model.output}",
        f"state   {model.state_bytes:,} bytes for each session",
        "",
    ]
    width = max(len(layer.precision) for layer in model.layers)
    for index, layer in enumerate(model.describe()["layers"]):
        sizes = f"{layer['input']['size']} -> {layer['output']['size']}"
        lines.append(
            f"{index:>2}  {layer['kind']:<10}  {layer['precision']:<{width}}  {sizes:<12}  "
            f"{layer['parameters']:>10,} parameters  {_options(layer['params'])}".rstrip()
        )
    return "\n".join(lines)


def _options(params: dict[str, Any]) -> str:
    """The options that are on. Scales and zero points are left to --json."""
    shown = {name: value for name, value in params.items() if value and not name.endswith(("_scale", "_zero_point"))}
    return ", ".join(
        name if value is True else f"{name} {format(value, 'g' if isinstance(value, float) else '')}"
        for name, value in shown.items()
    )
