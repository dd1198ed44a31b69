"""The files that `qlstm run` is given, and where the output of each goes."""

import shutil
import sys
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

from qlstm.cli.input_files import print_note
from qlstm.errors import InvalidInput
from qlstm.files.inputs import ARRAY_SUFFIXES, has_sound_header, is_sound
from qlstm.files.live_wav import LiveWav, read_head
from qlstm.model import Model

# A folder's file with such a name is meant to be a recording, so it is an error if it is not.
_SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm", ".aif", ".aiff", ".caf")
_ARRAY_HEADERS = {b"\x93NUMPY": ".npy", b"PK\x03\x04": ".npz"}


class Task(NamedTuple):
    name: Path  # as the user knows it
    input: Path
    output: Path | None  # None is standard output.
    is_sound: bool
    live: LiveWav | None = None  # This is read in place of `input`.


def plan(inputs: list[Path], output: Path | None, model: Model, stack: ExitStack, *, segments: bool) -> list[Task]:
    """A pipe is copied to a file, since some formats are read from their end. Only live audio for a recogniser is not.

    The copies and the pipes last as long as `stack`.
    """
    tasks, scratch = [], Path(stack.enter_context(TemporaryDirectory()))
    for index, given in enumerate(inputs):
        if (is_stdin := str(given) == "-") or given.is_fifo():
            pipe = cast(BufferedIOBase, sys.stdin.buffer if is_stdin else stack.enter_context(given.open("rb")))
            head, block_bytes = read_head(pipe)
            live = LiveWav(pipe, head, block_bytes) if block_bytes and model.tokens and len(inputs) == 1 else None
            copy = _copy(head, None if live else pipe, scratch / str(index))
            tasks.append(Task(Path("stdin") if is_stdin else given, copy, output, is_sound(copy, model), live))
        else:
            paths = _files_in(given, model) if given.is_dir() else [given]
            tasks += [Task(path, path, output, is_sound(path, model)) for path in paths]
    if output is None:
        if len(tasks) > 1 and not (segments or model.tokens):
            raise InvalidInput(f"found {len(tasks)} files and no place for their outputs; expected -o FOLDER")
        return tasks
    to_folder = output.is_dir() or len(inputs) > 1 or inputs[0].is_dir()
    if to_folder:
        if not output.is_dir() and (output.exists() or output.suffix.lower() in (*ARRAY_SUFFIXES, ".wav", ".txt")):
            raise InvalidInput(f"the output {str(output)!r} is one file; expected -o FOLDER for several inputs")
        tasks = [task._replace(output=output / (task.name.stem + _suffix(task, model))) for task in tasks]
    _check_apart(tasks)
    if to_folder:
        output.mkdir(exist_ok=True)
    return tasks


def _copy(head: bytes, rest: BufferedIOBase | None, copy: Path) -> Path:
    # A recording is known by its content, whatever the copy's name.
    copy = copy.with_suffix(next((end for start, end in _ARRAY_HEADERS.items() if head.startswith(start)), ".csv"))
    with copy.open("wb") as file:
        file.write(head)
        if rest:
            shutil.copyfileobj(rest, file)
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
    if model.tokens:
        return ".txt"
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
