"""`qlstm pull`: build the bundle of a ready-made model from its makers' files."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.cli.inspect import summary
from qlstm.cli.options import default_folder

if TYPE_CHECKING:
    from qlstm.model import Bundle


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("pull", help="download a ready-made model, and build its bundle")
    parser.add_argument(
        "name",
        metavar="NAME",
        help="silero-vad or silero-vad-8k, which detect speech; dtln, gtcrn or deepfilternet3, which remove noise",
    )
    parser.add_argument(
        "--from",
        dest="makers",
        type=Path,
        metavar="DIR",
        help="download nothing: this folder holds the makers' files, by their own names",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("int8-weights", "fp16", "fp32"),
        help="of the matrices (default: fp32, and int8-weights for silero-vad's LSTM)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=default_folder(),
        metavar="DIR",
        help="the folder to write or replace NAME.safetensors in (QLSTM_DIR; default: models)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    bundle = pull(arguments.name, arguments.output, arguments.makers, arguments.precision)
    print(f"{summary(bundle)}\n\nWrote {bundle_path(arguments.name, arguments.output)}")


def bundle_path(name: str, folder: Path) -> Path:
    from qlstm.model.bundle import SUFFIX

    return folder / f"{name}{SUFFIX}"


def pull(name: str, folder: Path, makers: Path | None = None, precision: str | None = None) -> Bundle:
    from qlstm.convert.recipe import Recipe
    from qlstm.model import write_bundle

    recipe = Recipe.named(name)
    if makers is None:
        print(f"Downloading {name} from its makers", file=sys.stderr)
    files = recipe.download() if makers is None else recipe.read_from(makers)
    return write_bundle(recipe.build(files, precision), bundle_path(name, folder))
