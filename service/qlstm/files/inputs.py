"""A .npy, .npz or .csv file, or a recording, to the steps of a model."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qlstm import wire
from qlstm.errors import InvalidInput
from qlstm.files.audio_steps import AudioSteps
from qlstm.files.columns import check_count, find_column
from qlstm.files.parts import starts_as_sound
from qlstm.files.table import Inputs, Table, read_table
from qlstm.files.timeline import Timeline
from qlstm.model import Array, Model

ARRAY_SUFFIXES = (".npy", ".npz", ".csv", ".tsv")


class Recording(NamedTuple):
    """A file's steps, and what audio made from them needs to be like it."""

    steps: Array
    samples: int  # of the first input, without the silence that fills the last step
    sample_rate: int | None  # that `samples` counts at
    wide: bool  # whether its samples had more than 16 bits
    notes: Sequence[str] = ()  # on what was left out or mended unasked
    names: Sequence[str] = ()  # of a table's columns that were read
    timeline: Timeline | None = None  # of a table, whose steps are oldest first, one device after another

    @property
    def streams(self) -> list[Array]:
        """Each is [steps, inputs]."""
        if self.timeline and len(self.timeline.streams) > 1:
            return np.split(self.steps, np.cumsum([len(rows) for rows in self.timeline.streams[:-1]]))
        return list(self.steps) if self.steps.ndim == 3 else [self.steps]


def takes_samples(model: Model) -> bool:
    """Whether one run of samples can be cut into the model's steps."""
    return bool(model.sample_rate) and len(model.inputs) == 1


def has_sound_header(path: Path) -> bool:
    with path.open("rb") as file:
        return starts_as_sound(file.read(64))


def is_sound(path: Path, model: Model) -> bool:
    """Whether to give the file to the decoder, which knows a few more formats than their headers show here."""
    return has_sound_header(path) or (bool(model.sample_rate) and path.suffix.lower() not in ARRAY_SUFFIXES)


def read_streams(path: str | Path, model: Model) -> list[Array]:
    """The file's streams, each [steps, inputs] and accepted by `model.encode`."""
    return read_recording(path, model).streams


def read_input(path: str | Path, model: Model) -> Array:
    """The file as [steps, inputs], or as [streams, steps, inputs] where it holds arrays of that shape."""
    return read_recording(path, model).steps


def read_recording(
    path: str | Path, model: Model, columns: Sequence[str] = (), channel: int | None = None, by: str | None = None
) -> Recording:
    """`columns` picks from a table or an array, and `channel` from a recording. Both count from 1."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if by is not None and (suffix not in (".csv", ".tsv") or takes_samples(model)):
            raise InvalidInput("found --by; expected it only with a .csv or .tsv, for a model that takes no audio")
        if is_sound(path, model):
            return _read_sound(path, model, columns, channel)
        if suffix not in ARRAY_SUFFIXES:
            raise InvalidInput(f"the name ends in {path.suffix!r}; expected one of {', '.join(ARRAY_SUFFIXES)}")
        if columns and suffix == ".npz":
            raise InvalidInput(f"a {suffix} file has no columns; expected --columns with a .csv, .tsv or .npy")
        if channel is not None:
            raise InvalidInput(f"a {suffix} file has no channels; expected --channel with a recording")
        if suffix == ".npz":
            values = _read_npz(path, model)
        elif suffix == ".npy":
            values = _pick_columns(_read_npy(path), model, columns)
        else:
            return _table_recording(parse_csv(path.read_bytes(), Inputs.of(model), columns, by), model)
        steps = checked_steps(values, model)
        samples = values.size // model.input.size * model.inputs[0].size if len(model.inputs) > 1 else values.size
        return Recording(steps, samples, model.sample_rate, values.dtype.kind == "f")
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}", code=error.code) from error


def _table_recording(table: Table, model: Model) -> Recording:
    steps = checked_steps(table.values, model)
    samples = len(steps) * model.inputs[0].size if len(model.inputs) > 1 else table.values.size
    timeline = None if takes_samples(model) else table.timeline
    return Recording(steps, samples, model.sample_rate, True, table.notes, table.names, timeline)


def checked_steps(values: Array, model: Model) -> Array:
    """A file's values as steps that `model.encode` accepts."""
    steps = _as_steps(values, model)
    model.encode(steps)
    return steps


def _as_steps(values: Array, model: Model) -> Array:
    size = model.input.size
    if values.size == 0:
        raise InvalidInput("the file holds no values; expected at least one step")
    if values.ndim == 1 and takes_samples(model):
        silence = model.input.zero_point if values.dtype == model.input.dtype else 0
        return np.pad(values, (0, -len(values) % size), constant_values=silence).reshape(-1, size)
    if values.ndim == 1 and size in (1, len(values)):
        return values.reshape(-1, size)
    if values.ndim not in (2, 3) or values.shape[-1] != size:
        raise InvalidInput(
            f"the array has shape {list(values.shape)}; expected [steps, {size}] or [streams, steps, {size}]",
            code="wrong_shape",
        )
    return values


def _read_npy(path: Path) -> Array:
    try:
        # Mapping never unpickles, and checks the header's shape against the file's size before it allocates.
        mapped = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{error}; expected one array of numbers, as numpy.save writes it") from error
    return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def _pick_columns(values: Array, model: Model, columns: Sequence[str]) -> Array:
    if not columns:
        return values
    if values.ndim < 2:
        raise InvalidInput(f"the array has shape {list(values.shape)}; expected [steps, columns] to pick columns from")
    samples = takes_samples(model) and values.ndim == 2
    check_count(columns, {1, model.input.size} if samples else {model.input.size})
    picked = values.take([find_column(column, [], values.shape[-1]) for column in columns], axis=-1)
    return picked.ravel() if samples else picked


def _read_npz(path: Path, model: Model) -> Array:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, OverflowError, MemoryError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"{error}; expected an array for each input, as numpy.savez writes them") from error
    ports = [port.describe() for port in model.inputs]
    arrays = {name: each.astype(each.dtype.newbyteorder("="), copy=False) for name, each in arrays.items()}
    for port in model.inputs:  # One value a step needs no axis of its own.
        if port.shape == (1,) and port.name in arrays and arrays[port.name].ndim == 1:
            arrays[port.name] = arrays[port.name][:, None]
    return wire.join_ports(arrays, ports, bool(model.sample_rate))


def parse_csv(data: bytes, inputs: Inputs, columns: Sequence[str] = (), by: str | None = None) -> Table:
    """A row for each step or, for audio, one run of samples."""
    from bs4.dammit import UnicodeDammit

    # It goes by a BOM, or else tries these in order. Statistical detectors take some short UTF-8 tables for others.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    table = read_table(text, inputs, columns, by)
    return table._replace(values=table.values.ravel()) if inputs.audio else table


def _read_sound(path: Path, model: Model, columns: Sequence[str], channel: int | None) -> Recording:
    if columns:
        raise InvalidInput("a recording has no columns; expected --columns with a .csv, .tsv or .npy")
    with path.open("rb") as file:
        audio = AudioSteps(file, model, channel)
        steps = np.concatenate([np.zeros((0, model.input.size), np.float32), *(piece[0] for piece in audio.pieces())])
    sound = audio.sound
    return Recording(checked_steps(steps, model), sound.length, sound.rate, sound.wide, sound.notes)
