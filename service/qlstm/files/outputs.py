"""A model's output to a .npy, .npz, .csv or .wav file."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import orjson

from qlstm import wire
from qlstm.errors import InvalidInput
from qlstm.files.inputs import Recording
from qlstm.files.text import is_text
from qlstm.model import Array, Model

_MOST_WAV_BYTES = (1 << 32) - 4096  # RF64 is the form of WAV that holds more.
_ROWS_AT_ONCE = 4096


def is_wav(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".wav"


def check_output(path: Path | None, dimensions: int, model: Model) -> None:
    """Refuse a destination before the work is done. None is standard output, which takes CSV or text."""
    suffix = ".txt" if is_text(path, model) else path.suffix.lower() if path else ".csv"
    last = ".txt" if model.tokens else ".wav"
    if suffix not in (".npy", ".npz", ".csv", last):
        raise InvalidInput(f"the output is {str(path)!r}; expected a name that ends in .npy or .csv, .npz or {last}")
    if suffix == ".wav" and not model.gives_audio:
        cause = "does not give as many values as it takes samples" if model.sample_rate else "has no sample rate"
        raise InvalidInput(f"the model {cause}, so it gives no audio; expected -o NAME.npy or NAME.csv")
    if suffix in (".csv", ".wav", ".txt") and dimensions > 2:
        kind = suffix[1:].upper()
        raise InvalidInput(f"the input is [streams, steps, inputs], and {kind} holds one stream; expected -o NAME.npy")
    if path and not path.parent.is_dir():
        raise InvalidInput(f"the output's folder {str(path.parent)!r} does not exist; expected one that does")


def write_output(path: str | Path, values: Array) -> None:
    path = Path(path)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as binary:
            np.save(binary, values, allow_pickle=False)
    else:
        with path.open("w", encoding="utf-8") as text:
            write_csv(text, values)


def write_ports(path: Path, values: Array, model: Model) -> None:
    """numpy.savez would take a port named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, port in model.split_output(values).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, port, allow_pickle=False)


def write_wav(path: Path, steps: Array, model: Model, like: Recording) -> None:
    """A channel for each output."""
    write_audio(path, [steps], model, len(model.outputs), like.samples, like.sample_rate or 0, like.wide)


def write_audio(
    path: Path, pieces: Iterable[Array], model: Model, channels: int, length: int, rate: int, wide: bool
) -> None:
    """Each piece is [steps, channels * samples]. They must go on past `length` for the lag, which is left out."""
    import soundfile

    form = "WAV" if length * channels * (4 if wide else 2) < _MOST_WAV_BYTES else "RF64"
    subtype = "FLOAT" if wide else "PCM_16"
    with path.open("wb") as binary, soundfile.SoundFile(binary, "w", rate, channels, subtype, format=form) as file:
        for samples in _lined_up(pieces, model, channels, rate):
            kept = samples[:length]
            file.write(kept if wide else wire.to_pcm(kept))
            length -= len(kept)
        file.write(np.zeros((length, channels), np.float32))


def _lined_up(pieces: Iterable[Array], model: Model, channels: int, rate: int) -> Iterator[Array]:
    import soxr

    resampler = None if rate == model.sample_rate else soxr.ResampleStream(model.sample_rate, rate, channels)
    early = model.lag
    for steps in pieces:
        samples = steps.reshape(len(steps), channels, -1).transpose(0, 2, 1).reshape(-1, channels)
        samples, early = np.ascontiguousarray(samples[early:]), max(0, early - len(samples))
        yield resampler.resample_chunk(samples) if resampler else samples
    if resampler:
        yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def write_csv(file: TextIO, values: Array) -> None:
    """One row for each step."""
    file.writelines(f"{line}\n" for line in csv_lines(values))


def csv_lines(values: Array) -> Iterator[str]:
    """Each number has the fewest digits that read back as the same value. orjson finds them far sooner than NumPy."""
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = np.ascontiguousarray(values[start : start + _ROWS_AT_ONCE])
        yield from orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY).decode()[2:-2].split("],[")
