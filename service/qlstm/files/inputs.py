"""A .npy, .npz, .csv or .wav file to the steps of a model."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qlstm import wire
from qlstm.errors import InvalidInput
from qlstm.files.columns import check_count, find_column
from qlstm.files.table import Inputs, Table, read_table
from qlstm.files.timeline import Timeline
from qlstm.files.wav import mix, read_sound
from qlstm.model import Array, Model, Port

# No recording is beyond these, and a damaged header must not turn a small file into gigabytes.
_MAX_UPSAMPLING, _MAX_SAMPLE_RATE = 16, 768_000
_SUFFIXES = (".npy", ".npz", ".csv", ".tsv", ".wav")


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


def read_streams(path: str | Path, model: Model) -> list[Array]:
    """The file's streams, each [steps, inputs] and accepted by `model.encode`."""
    return read_recording(path, model).streams


def read_input(path: str | Path, model: Model) -> Array:
    """The file as [steps, inputs], or as [streams, steps, inputs] where it holds arrays of that shape."""
    return read_recording(path, model).steps


def read_recording(
    path: str | Path, model: Model, columns: Sequence[str] = (), channel: int | None = None, by: str | None = None
) -> Recording:
    """`columns` picks from a table or an array, and `channel` from a WAV file. Both count from 1."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if suffix not in _SUFFIXES:
            raise InvalidInput(f"the name ends in {path.suffix!r}; expected one of {', '.join(_SUFFIXES)}")
        if columns and suffix in (".wav", ".npz"):
            raise InvalidInput(f"a {suffix} file has no columns; expected --columns with a .csv, .tsv or .npy")
        if by is not None and (suffix not in (".csv", ".tsv") or takes_samples(model)):
            raise InvalidInput("found --by; expected it only with a .csv or .tsv, for a model that takes no audio")
        if suffix == ".wav":
            sound = _parse_wav(path.read_bytes(), model.sample_rate, model.inputs, channel)
            return sound._replace(steps=checked_steps(sound.steps, model))
        if channel is not None:
            raise InvalidInput(f"a {suffix} file has no channels; expected --channel with a .wav")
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


def _parse_wav(data: bytes, sample_rate: int | None, ports: Sequence[Port], channel: int | None) -> Recording:
    """For a model with this rate and these inputs. Its `steps` are still to go through `checked_steps`."""
    import soxr

    sample_rate = _audio_rate(sample_rate)
    channels, rate, wide, notes = read_sound(data)
    if channel is not None:
        if not 1 <= channel <= channels.shape[1]:
            raise InvalidInput(f"there is no channel {channel}; expected a number from 1 to {channels.shape[1]}")
        channels = channels[:, [channel - 1]]
    _check_rate(rate, sample_rate)
    samples = mix(channels) if len(ports) == 1 else _a_channel_each(channels, ports)
    if rate != sample_rate:
        samples = soxr.resample(samples, rate, sample_rate)
    if samples.ndim == 2:
        hop = ports[0].size
        blocks = np.pad(samples, ((0, -len(samples) % hop), (0, 0))).reshape(-1, hop, len(ports))
        samples = blocks.transpose(0, 2, 1).reshape(-1, hop * len(ports))
    return Recording(samples, len(channels), rate, wide, notes)


def _check_rate(rate: int, model_rate: int) -> None:
    if rate * _MAX_UPSAMPLING < model_rate:
        raise InvalidInput(f"the sample rate is {rate} Hz; expected at least {model_rate / _MAX_UPSAMPLING:g} Hz")
    if rate > (highest := max(model_rate, _MAX_SAMPLE_RATE)):
        raise InvalidInput(f"the sample rate is {rate} Hz; expected at most {highest} Hz")


def _audio_rate(model_rate: int | None) -> int:
    if not model_rate:
        raise InvalidInput(
            "the model has no sample rate, so it takes no audio. If its input is audio samples, convert it with "
            "`qlstm convert --sample-rate HZ`; if it takes features, give those as .npy or .csv"
        )
    return model_rate


def _a_channel_each(channels: Array, ports: Sequence[Port]) -> Array:
    names = ", ".join(port.name for port in ports)
    if len({port.size for port in ports}) > 1:
        raise InvalidInput(f"the model's inputs ({names}) are not all audio; expected a .npz with an array for each")
    if channels.shape[1] != len(ports):
        raise InvalidInput(f"found {channels.shape[1]} channel(s); expected one for each of the inputs {names}")
    return channels
