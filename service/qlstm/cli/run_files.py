"""The files that `qlstm run` is given, and where the output of each goes."""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from qlstm.cli.input_files import print_note
from qlstm.errors import InvalidInput
from qlstm.files.inputs import ARRAY_SUFFIXES, has_sound_header, is_sound
from qlstm.model import Model

# A folder's file with such a name is meant to be a recording, so it is an error if it is not.
_SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm", ".aif", ".aiff", ".caf")
_ARRAY_HEADERS = {b"\x93NUMPY": ".npy", b"PK\x03\x04": ".npz"}


class Task(NamedTuple):
    name: Path  # as the user knows it
    input: Path
    output: Path | None  # None is standard output.
    is_sound: bool


def plan(inputs: list[Path], output: Path | None, model: Model, scratch: Path, *, segments: bool) -> list[Task]:
    """A pipe is copied to `scratch`, since some formats are read from their end."""
    tasks = []
    for index, given in enumerate(inputs):
        if str(given) == "-" or given.is_fifo():
            copy = _copy_pipe(given, scratch / str(index))
            tasks.append(Task(Path("stdin") if str(given) == "-" else given, copy, output, is_sound(copy, model)))
        else:
            paths = _files_in(given, model) if given.is_dir() else [given]
            tasks += [Task(path, path, output, is_sound(path, model)) for path in paths]
    if output is None:
        if len(tasks) > 1 and not segments:
            raise InvalidInput(f"found {len(tasks)} files and no place for their outputs; expected -o FOLDER")
        return tasks
    to_folder = output.is_dir() or len(inputs) > 1 or inputs[0].is_dir()
    if to_folder:
        if not output.is_dir() and (output.exists() or output.suffix.lower() in (*ARRAY_SUFFIXES, ".wav")):
            raise InvalidInput(f"the output {str(output)!r} is one file; expected -o FOLDER for several inputs")
        tasks = [task._replace(output=output / (task.name.stem + _suffix(task, model))) for task in tasks]
    _check_apart(tasks)
    if to_folder:
        output.mkdir(exist_ok=True)
    return tasks


def _copy_pipe(pipe: Path, copy: Path) -> Path:
    with nullcontext(sys.stdin.buffer) if str(pipe) == "-" else pipe.open("rb") as source:
        head = source.read(8)
        # A recording is known by its content, whatever the copy's name.
        copy = copy.with_suffix(next((end for start, end in _ARRAY_HEADERS.items() if head.startswith(start)), ".csv"))
        with copy.open("wb") as file:
            file.write(head)
            shutil.copyfileobj(source, file)
    return copy


def _files_in(folder: Path, model: Model) -> list[Path]:
    """An audio model takes the recordings, if there are any, and leaves the tables that often describe them."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path for path in entries if path.is_file()]
    sounds = [path for path in files if path.suffix.lower() in _SOUND_SUFFIXES or has_sound_header(path)]
    taken = (
        sounds if sounds and model.sample_rate else [path for path in files if path.suffix.lower() in ARRAY_SUFFIXES]
    )
    if not taken:
        raise InvalidInput(f"{folder}: the folder has no file for this model; expected recordings, tables or arrays")
    if left := sorted(path.name for path in set(entries) - set(taken)):
        print_note(folder, f"left out {', '.join(left[:5])}" + f" and {len(left) - 5:,} more" * (len(left) > 5))
    return taken


def _suffix(task: Task, model: Model) -> str:
    if task.is_sound:
        return ".wav" if model.gives_audio else ".csv"
    return suffix if (suffix := task.input.suffix.lower()) in (".npy", ".npz") else ".csv"


def _check_apart(tasks: list[Task]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    inputs = {identity(task.input) for task in tasks}
    writers: dict[str, Task] = {}
    for task in tasks:
        if task.output and task.output.exists() and identity(task.output) in inputs:
            raise InvalidInput(f"the output {str(task.output)!r} is the input; expected another file")
        # Some file systems take names that differ only in capitals for one.
        if (other := writers.setdefault(str(task.output).casefold(), task)) is not task:
            raise InvalidInput(f"{other.name} and {task.name} would both write {task.output}; expected other names")
