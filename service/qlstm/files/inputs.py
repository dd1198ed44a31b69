"""A .npy, .csv or .wav file to the steps of a model."""

import io
from pathlib import Path

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.table import read_table
from qlstm.model import Array, Model

MAX_UPSAMPLING = 64  # a damaged header must not turn a small file into gigabytes


def read_streams(path: str | Path, model: Model) -> list[Array]:
    """The file's streams, each [steps, inputs] and accepted by `model.encode`."""
    values = read_input(path, model)
    return list(values) if values.ndim == 3 else [values]


def read_input(path: str | Path, model: Model) -> Array:
    """The file as [steps, inputs], or as [streams, steps, inputs] where it is a .npy of that shape."""
    path = Path(path)
    try:
        reader = _READERS.get(path.suffix.lower())
        if reader is None:
            raise InvalidInput(f"the name ends in {path.suffix!r}; expected one of {', '.join(_READERS)}")
        return checked_steps(reader(path, model), model)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}", code=error.code) from error


def checked_steps(values: Array, model: Model) -> Array:
    """A file's values as steps that `model.encode` accepts."""
    steps = _as_steps(values, model)
    model.encode(steps)
    return steps


def _as_steps(values: Array, model: Model) -> Array:
    size = model.input.size
    if values.size == 0:
        raise InvalidInput("the file holds no values; expected at least one step")
    if values.ndim == 1 and model.sample_rate:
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


def _read_npy(path: Path, model: Model) -> Array:
    try:
        # Mapping never unpickles, and checks the header's shape against the file's size before it allocates.
        mapped = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{error}; expected one array of numbers, as numpy.save writes it") from error
    return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def _read_csv(path: Path, model: Model) -> Array:
    return parse_csv(path.read_bytes(), model.input.size, bool(model.sample_rate))


def parse_csv(data: bytes, input_size: int, audio: bool) -> Array:
    """A row for each step or, for audio, one run of samples."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InvalidInput(f"byte {error.start} is not UTF-8; expected a file saved as CSV UTF-8") from error
    return read_table(text, {1, input_size}).ravel() if audio else read_table(text, {input_size})


def _read_wav(path: Path, model: Model) -> Array:
    import soundfile
    import soxr

    if not model.sample_rate:
        raise InvalidInput(
            "the model has no sample rate, so it takes no audio. If its input is audio samples, convert it with "
            "`qlstm convert --sample-rate HZ`; if it takes features, give those as .npy or .csv"
        )
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InvalidInput(f"{error.error_string.rstrip('.')}; expected a WAV file") from error
    if rate * MAX_UPSAMPLING < model.sample_rate:
        raise InvalidInput(f"the sample rate is {rate} Hz; expected at least {model.sample_rate / MAX_UPSAMPLING:g} Hz")
    samples: Array = channels.mean(axis=1)
    if rate != model.sample_rate:
        samples = soxr.resample(samples, rate, model.sample_rate)
    return samples


_READERS = {".npy": _read_npy, ".csv": _read_csv, ".tsv": _read_csv, ".wav": _read_wav}
