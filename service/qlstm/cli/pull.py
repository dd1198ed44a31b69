"""`qlstm pull`: build the bundle of a ready-made model from its makers' files."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.cli.inspect import summary

if TYPE_CHECKING:
    from qlstm.model import Bundle


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("pull", help="download a ready-made model with pip, and build its bundle")
    parser.add_argument("name", metavar="NAME", help="silero-vad, a voice activity detector")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=os.environ.get("QLSTM_DIR") or "models",
        metavar="DIR",
        help="the folder to write or replace NAME.safetensors in (QLSTM_DIR; default: models)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    bundle = pull(arguments.name, arguments.output)
    print(f"{summary(bundle)}\n\nWrote {bundle_path(arguments.name, arguments.output)}")


def bundle_path(name: str, folder: Path) -> Path:
    from qlstm.model.bundle import SUFFIX

    return folder / f"{name}{SUFFIX}"


def pull(name: str, folder: Path) -> Bundle:
    from qlstm.convert.recipe import Recipe
    from qlstm.model import write_bundle

    recipe = Recipe.named(name)
    print(f"Downloading {recipe.requirement} with pip", file=sys.stderr)
    return write_bundle(recipe.build(recipe.download()), bundle_path(name, folder))
