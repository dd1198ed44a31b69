"""The options that pick from an input file, for `qlstm run` and `qlstm convert --calibrate`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qlstm.files import Recording
    from qlstm.model import Array, Model


def add_input_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--columns",
        metavar="A,B,...",
        help="a table's columns in the model's order, by name or from 1 (default: by the model's names, or else "
        "all but dates and times)",
    )
    parser.add_argument("--by", metavar="COLUMN", help="a table's column of devices, each of which is a stream")
    parser.add_argument("--channel", type=int, metavar="N", help="one channel of a recording, from 1 (default: all)")


def read_input_file(path: Path, model: Model, arguments: argparse.Namespace) -> Recording:
    from qlstm.files import read_recording, split_columns

    recording = read_recording(path, model, split_columns(arguments.columns), arguments.channel, arguments.by)
    for text in recording.notes:
        print_note(path, text)
    return recording


def read_calibration(model: Model, arguments: argparse.Namespace) -> tuple[list[Array], Sequence[str]]:
    """The files' streams and their columns' names. The first header's names pick the columns of later files."""
    streams: list[Array] = []
    for path in arguments.calibrate:
        recording = read_input_file(path, model, arguments)
        streams += recording.streams
        if recording.names and not model.columns:
            model = model.with_columns(recording.names)
    return streams, model.columns


def print_clipped(path: Path | str, clipped: int) -> None:
    if clipped:
        print_note(
            path,
            f"{clipped:,} value{' was' if clipped == 1 else 's were'} clipped to the calibrated range, so the output "
            "may be wrong. Calibrate on data like this, or convert with --precision int8-weights",
        )


def print_note(path: Path | str, text: str) -> None:
    """To standard error, since standard output may be a table."""
    print(f"Note: {path}: {text}", file=sys.stderr)
