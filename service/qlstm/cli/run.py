"""`qlstm run`: recordings or files of steps through a bundle, with no server."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from qlstm.cli.input_files import add_input_options, print_clipped, read_input_file
from qlstm.cli.options import add_device_settings
from qlstm.cli.run_by_device import run_by_device
from qlstm.errors import InvalidInput

if TYPE_CHECKING:
    from qlstm.engine import Pipeline
    from qlstm.model import Array, Model

_STREAMS_AT_ONCE = 256
_STEPS_AT_ONCE = 4096  # between updates of the progress bar


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("run", help="run a file of steps or of audio through a bundle, with no server")
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a .safetensors bundle")
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="a recording, a .npy or .csv with a row for each step, a .npz by port name, a folder, or - for a pipe",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="the .npy, .npz, .csv, .wav or .txt to write or replace, or a folder (default: print CSV or text)",
    )
    parser.add_argument("--segments", action="store_true", help="give the start and end of a detector's speech")
    add_input_options(parser)
    add_device_settings(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from qlstm.cli.run_files import plan
    from qlstm.cli.run_recordings import run_recordings
    from qlstm.model import read_bundle

    model = read_bundle(arguments.bundle).model
    if arguments.segments:
        _check_segments(model, arguments.output)
    if arguments.by is not None and model.tokens:
        raise InvalidInput("the model is a speech recogniser; expected a model of tables with --by")
    with ExitStack() as stack:
        tasks = plan(arguments.inputs, arguments.output, model, stack, segments=arguments.segments)
        recordings, others = [task for task in tasks if task.is_sound], [task for task in tasks if not task.is_sound]
        if arguments.segments and others:
            raise InvalidInput(f"{others[0].name} is not a recording; expected only recordings with --segments")
        if arguments.by is not None and recordings:
            raise InvalidInput(f"{recordings[0].name} is a recording; expected only tables with --by")
        names_rows = len(tasks) > 1 or arguments.inputs[0].is_dir()
        status = run_recordings(recordings, model, arguments, names_rows=names_rows) if recordings else 0
        for task in others:
            try:
                own = argparse.Namespace(**vars(arguments) | {"input": task.input, "output": task.output})
                name = str(task.name) if names_rows and task.output is None else None
                _run_steps(model, own, name) if arguments.by is None else run_by_device(model, task.input, own)
            except InvalidInput as error:
                print(f"qlstm: {error}".replace(str(task.input), str(task.name)), file=sys.stderr)
                status = 1
    return status


def _check_segments(model: Model, output: Path | None) -> None:
    if not model.sample_rate or model.gives_audio or model.tokens or len(model.inputs) > 1 or model.output.size > 1:
        raise InvalidInput("the model gives no single probability for audio; expected a detector with --segments")
    if output and output.suffix.lower() in (".npy", ".npz"):
        raise InvalidInput(f"the output is {str(output)!r}; expected a .csv or a folder with --segments")


def _run_steps(model: Model, arguments: argparse.Namespace, name: str | None) -> None:
    """One table or array, which is held in memory. A `name` starts each line of text."""
    from qlstm.engine import Builder, Pipeline, open_device
    from qlstm.files import check_output, is_wav, write_csv, write_output, write_ports, write_wav
    from qlstm.files.text import Lines, is_text
    from qlstm.model.clipping import count_clipped_input
    from qlstm.model.transcript import tail_samples

    recording = read_input_file(arguments.input, model, arguments)
    check_output(arguments.output, recording.steps.ndim, model)

    as_audio, as_text, values = is_wav(arguments.output), is_text(arguments.output, model), recording.steps
    if as_audio or as_text:
        values = _with_silence(values, model, tail_samples(model) if as_text else model.lag)
    streams = model.encode(values.reshape(-1, *values.shape[-2:]))
    rows = 2 * min(len(streams), _STREAMS_AT_ONCE) + 1
    device = open_device(arguments.device, arguments.kernels)
    if sys.stderr.isatty():
        print(f"Running on {device.info.name}; a model's first run builds its kernels", file=sys.stderr)
    with closing(Pipeline(device, model, rows=rows, precompile=False, builder=Builder(device))) as pipeline:
        output = model.decode(_infer(pipeline, streams), as_audio or model.is_real(values)).reshape(
            *values.shape[:-1], -1
        )
    if recording.timeline and not (as_audio or as_text):
        output = recording.timeline.in_file_order(output)
    print_clipped(arguments.input, pipeline.clipped + int(count_clipped_input(model, recording.steps).sum()))

    if as_text:
        (lines := Lines(model, arguments.output, name)).add(output[None])
        written = lines.finish()
        if arguments.output:
            print(f"Wrote {arguments.output}: {written}")
    elif arguments.output is None:
        write_csv(sys.stdout, output)
    elif as_audio:
        write_wav(arguments.output, output, model, recording)
        print(f"Wrote {arguments.output}: {recording.samples:,} samples at {recording.sample_rate:,} Hz")
    elif arguments.output.suffix.lower() == ".npz":
        write_ports(arguments.output, output, model)
        print(f"Wrote {arguments.output}: {', '.join(model.output_slices)}")
    else:
        write_output(arguments.output, output)
        print(f"Wrote {arguments.output}: {output.dtype} {list(output.shape)}")


def _with_silence(steps: Array, model: Model, samples: int) -> Array:
    """Adds the silence that pushes out the end of the audio. Inputs of another size are controls, and stay as set."""
    import numpy as np

    hop = model.inputs[0].size
    more = np.repeat(steps[-1:], -(-samples // hop), axis=0)
    for port in model.inputs:
        if port.size == hop:
            more[:, model.input_slices[port.name]] = 0 if model.is_real(steps) else model.input.zero_point
    return np.concatenate([steps, more])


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
