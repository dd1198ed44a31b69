"""`qlstm run`: a file of steps through a bundle, with no server."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.errors import InvalidInput

if TYPE_CHECKING:
    from qlstm.engine import Pipeline
    from qlstm.model import Array

_STREAMS_AT_ONCE = 256
_STEPS_AT_ONCE = 4096  # between updates of the progress bar


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("run", help="run a .npy, .csv or .wav file through a bundle, with no server")
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a .safetensors bundle")
    parser.add_argument("input", type=Path, metavar="INPUT", help="a .npy or .csv with a row for each step, or a .wav")
    parser.add_argument("-o", "--output", type=Path, help="the .npy or .csv to write or replace (default: print CSV)")
    parser.add_argument(
        "--device",
        default=os.environ.get("QLSTM_DEVICE") or None,
        help="gpu, cpu, an index from `qlstm devices`, or part of a name (QLSTM_DEVICE; default: the best)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.engine import Pipeline, open_device
    from qlstm.files import check_output, read_input, write_csv, write_output
    from qlstm.model import read_bundle

    model = read_bundle(arguments.bundle).model
    values = read_input(arguments.input, model)
    check_output(arguments.output, values.ndim)
    if arguments.output and arguments.output.exists() and arguments.output.samefile(arguments.input):
        raise InvalidInput(f"the output {str(arguments.output)!r} is the input; expected another file")

    streams = model.encode(values.reshape(-1, *values.shape[-2:]))
    rows = 2 * min(len(streams), _STREAMS_AT_ONCE) + 1
    device = open_device(arguments.device)
    if sys.stderr.isatty():
        print(f"Running on {device.info.name}; a model's first run builds its kernels", file=sys.stderr)
    with closing(Pipeline(device, model, rows=rows, precompile=False)) as pipeline:
        output = model.decode(_infer(pipeline, streams), model.is_real(values)).reshape(*values.shape[:-1], -1)

    if arguments.output:
        write_output(arguments.output, output)
        print(f"Wrote {arguments.output}: {output.dtype} {list(output.shape)}")
    else:
        write_csv(sys.stdout, output)


def _infer(pipeline: Pipeline, streams: Array) -> Array:
    import numpy as np
    from tqdm import tqdm

    count, steps = streams.shape[:2]
    states = np.tile(pipeline.model.fresh_state(), (count, 1))
    length = max(1, _STEPS_AT_ONCE // count)
    pieces = []
    with tqdm(total=count * steps, unit="step", delay=1, leave=False, disable=None) as bar:
        for start in range(0, steps, length):
            pieces.append(pipeline.infer(streams[:, start : start + length], states))
            bar.update(count * pieces[-1].shape[1])
    return np.concatenate(pieces, axis=1)
