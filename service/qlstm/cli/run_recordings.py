"""`qlstm run` on recordings: many at once, and a piece of each at a time."""

import argparse
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from qlstm.cli.input_files import print_clipped, print_note
from qlstm.cli.run_files import Task
from qlstm.engine import Builder, Pipeline, open_device
from qlstm.errors import InvalidInput
from qlstm.files import check_output, is_wav
from qlstm.files.audio_steps import AudioSteps
from qlstm.files.spool import Spool
from qlstm.files.text import Lines, is_text
from qlstm.model import Array, Model
from qlstm.model.clipping import count_clipped_input
from qlstm.model.transcript import tail_samples

_FILES_AT_ONCE = 32

# A job yields its next [streams, steps, inputs], and is sent their output.
_Job = Generator[Array, Array, None]


class _Running(NamedTuple):
    task: Task
    job: _Job
    piece: Array
    states: Array


def run_recordings(tasks: Sequence[Task], model: Model, arguments: argparse.Namespace, *, names_rows: bool) -> int:
    """A bad file is named and gets no output, and the others go on. Gives the exit status."""
    if arguments.columns:
        raise InvalidInput("a recording has no columns; expected --columns with a .csv, .tsv or .npy")
    for task in tasks:
        check_output(task.output, 2, model)
    device = open_device(arguments.device, arguments.kernels)
    if sys.stderr.isatty():
        print(f"Running on {device.info.name}; a model's first run builds its kernels", file=sys.stderr)
    rows = 4 * min(len(tasks), _FILES_AT_ONCE) + 1
    with (
        closing(Pipeline(device, model, rows=rows, precompile=False, builder=Builder(device))) as pipeline,
        tqdm(unit=" s of audio", unit_scale=True, delay=1, leave=False, disable=True if tasks[0].live else None) as bar,
    ):
        batch = _Batch(pipeline, arguments, names_rows=names_rows)
        if batch.names_rows and arguments.segments and arguments.output is None:
            print("file,start,end")
        waiting = deque(tasks)
        while waiting or batch.running:
            while waiting and len(batch.running) < _FILES_AT_ONCE:
                batch.start(waiting.popleft())
            if batch.running:
                done = len(tasks) - len(waiting) - len(batch.running)
                bar.set_description(f"{done} of {len(tasks)} files", refresh=False)
                bar.update(batch.advance() * model.inputs[0].size / (model.sample_rate or 1))
    print_clipped(tasks[0].name if len(tasks) == 1 else "the recordings", pipeline.clipped + batch.clipped)
    return int(batch.has_failed)


class _Batch:
    def __init__(self, pipeline: Pipeline, arguments: argparse.Namespace, *, names_rows: bool) -> None:
        self._pipeline, self._model, self._arguments = pipeline, pipeline.model, arguments
        self.names_rows = names_rows
        self.running: list[_Running] = []
        self.clipped, self.has_failed = 0, False

    def start(self, task: Task) -> None:
        job = self._job(task)
        if (piece := self._resume(task, job, None)) is not None:
            self.running.append(_Running(task, job, piece, np.tile(self._model.fresh_state(), (len(piece), 1))))

    def advance(self) -> int:
        """Runs a piece of each file, and counts their steps. Only a last piece is short, so padding harms no state."""
        running, self.running = self.running, []
        lengths = [each.piece.shape[1] for each in running]
        padded = [np.pad(each.piece, ((0, 0), (0, max(lengths) - each.piece.shape[1]), (0, 0))) for each in running]
        states = np.concatenate([each.states for each in running])
        outputs = self._model.decode(self._pipeline.infer(np.concatenate(padded), states), real=True)
        ends = np.cumsum([len(each.piece) for each in running])
        for each, length, end in zip(running, lengths, ends, strict=True):
            rows = slice(end - len(each.piece), end)
            if (piece := self._resume(each.task, each.job, outputs[rows, :length])) is not None:
                self.running.append(each._replace(piece=piece, states=states[rows]))
        return sum(lengths)

    def _resume(self, task: Task, job: _Job, output: Array | None) -> Array | None:
        try:
            return next(job) if output is None else job.send(output)
        except StopIteration:
            pass
        except (InvalidInput, PermissionError) as error:
            tqdm.write(f"qlstm: {task.name}: {error}", file=sys.stderr)
            self.has_failed = True
        return None

    def _job(self, task: Task) -> _Job:
        model, as_audio, segments = self._model, is_wav(task.output), self._arguments.segments
        with task.input.open("rb") as file, TemporaryFile() as spooled:
            name = str(task.name) if self.names_rows and task.output is None else None
            lines = Lines(model, task.output, name, at_once=bool(task.live)) if is_text(task.output, model) else None
            apart = segments or bool(lines) or (as_audio and len(model.outputs) == 1)
            steps = AudioSteps(task.live or file, model, self._arguments.channel, apart=apart)
            spool = Spool(spooled, model)
            for piece in steps.pieces(silence=tail_samples(model) if lines else model.lag if as_audio else 0):
                (lines or spool).add((yield model.encode(piece)))
                self.clipped += int(count_clipped_input(model, piece).sum())
            with tqdm.external_write_mode():
                for text in steps.sound.notes:
                    print_note(task.name, text)
                if lines:
                    written = lines.finish()
                elif segments:
                    written = spool.write_segments(task.output, steps.sound, name)
                else:
                    written = spool.write(task.output, steps.sound)
                if task.output:
                    print(f"Wrote {task.output}: {written}")
