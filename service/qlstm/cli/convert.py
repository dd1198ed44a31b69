"""`qlstm convert`: a model file to a bundle."""

from __future__ import annotations

import argparse
from pathlib import Path

from qlstm.cli.inspect import summary
from qlstm.errors import InvalidInput


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("convert", help="turn an int8 .tflite file into a bundle")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="the model file")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="NAME.safetensors",
        help="the bundle to write or replace; NAME is the name that the model is served under",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.convert import convert_file
    from qlstm.model.bundle import SUFFIX, write_bundle

    if arguments.output.suffix != SUFFIX:
        raise InvalidInput(f"the output is {str(arguments.output)!r}; expected a file named NAME{SUFFIX}")
    bundle = write_bundle(convert_file(arguments.source), arguments.output)
    print(f"{summary(bundle)}\n\nWrote {arguments.output}")
