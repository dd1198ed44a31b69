"""`qlstm run --by`: each device of a table as a stream of its own."""

from __future__ import annotations

import csv
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.cli.input_files import print_clipped, read_input_file
from qlstm.errors import InvalidInput

if TYPE_CHECKING:
    import argparse

    from qlstm.engine import Pipeline
    from qlstm.model import Array, Model

_STREAMS_AT_ONCE = 256
_STEPS_AT_ONCE = 4096  # between updates of the progress bar


def run_by_device(model: Model, path: Path, arguments: argparse.Namespace) -> None:
    """Writes a row for each of the table's, in its order, that starts with the device and the time."""
    from qlstm.engine import Builder, Pipeline, open_device
    from qlstm.files import check_output
    from qlstm.files.outputs import csv_lines
    from qlstm.model.clipping import count_clipped_input

    target: Path | None = arguments.output
    if target and target.suffix.lower() != ".csv":
        raise InvalidInput(f"the output is {str(target)!r}; expected NAME.csv, since --by names each row's device")
    check_output(target, 2, model)
    if target and target.exists() and target.samefile(path):
        raise InvalidInput(f"the output {str(target)!r} is the input; expected another file")
    recording = read_input_file(path, model, arguments)
    timeline = recording.timeline
    assert timeline is not None
    streams = [model.encode(stream) for stream in recording.streams]
    device, rows = open_device(arguments.device, arguments.kernels), 2 * min(len(streams), _STREAMS_AT_ONCE) + 1
    with closing(Pipeline(device, model, rows=rows, precompile=False, builder=Builder(device))) as pipeline:
        output = timeline.in_file_order(model.decode(_infer(pipeline, streams), real=True))
    print_clipped(path, pipeline.clipped + int(count_clipped_input(model, recording.steps).sum()))

    names = [port.name + f"_{index}" * (port.size > 1) for port in model.outputs for index in range(port.size)]
    with target.open("w", encoding="utf-8", newline="") if target else nullcontext(sys.stdout) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*timeline.headings, *names])
        lines = zip(timeline.labels, csv_lines(output), strict=True)
        writer.writerows([*labels, *line.split(",")] for labels, line in lines)
    if target:
        print(f"Wrote {target}: {len(output):,} rows of {len(streams):,} device(s)")


def _infer(pipeline: Pipeline, streams: list[Array]) -> Array:
    """The outputs of streams of any lengths, one stream after another. Those that have steps left run together."""
    import numpy as np
    from tqdm import tqdm

    running = sorted(range(len(streams)), key=lambda index: -len(streams[index]))
    states = np.tile(pipeline.model.fresh_state(), (len(streams), 1))
    outputs: list[list[Array]] = [[] for _ in streams]
    start = 0
    with tqdm(total=sum(map(len, streams)), unit="step", delay=1, leave=False, disable=None) as bar:
        while running:
            end = min(len(streams[running[-1]]), start + max(1, _STEPS_AT_ONCE // len(running)))
            pieces = pipeline.infer(np.stack([streams[index][start:end] for index in running]), states[: len(running)])
            for index, piece in zip(running, pieces, strict=True):
                outputs[index].append(piece)
            bar.update(len(running) * (end - start))
            running, start = [index for index in running if len(streams[index]) > end], end
    return np.concatenate([piece for stream in outputs for piece in stream])
