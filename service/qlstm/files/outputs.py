"""A model's output to a .npy, .npz, .csv or .wav file."""

import io
import zipfile
from pathlib import Path
from typing import TextIO

import numpy as np

from qlstm import wire
from qlstm.errors import InvalidInput
from qlstm.files.inputs import Recording
from qlstm.model import Array, Model


def is_wav(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".wav"


def check_output(path: Path | None, dimensions: int, model: Model) -> None:
    """Refuse a destination before the work is done. None is standard output, which takes CSV."""
    suffix = path.suffix.lower() if path else ".csv"
    if suffix not in (".npy", ".npz", ".csv", ".wav"):
        raise InvalidInput(f"the output is {str(path)!r}; expected a name that ends in .npy or .csv, .npz or .wav")
    if suffix == ".wav" and not model.gives_audio:
        cause = "does not give as many values as it takes samples" if model.sample_rate else "has no sample rate"
        raise InvalidInput(f"the model {cause}, so it gives no audio; expected -o NAME.npy or NAME.csv")
    if suffix in (".csv", ".wav") and dimensions > 2:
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
    """A channel for each output, without the lag. `steps` must go on for that long past the recording's end."""
    import soundfile
    import soxr

    channels = steps.reshape(len(steps), len(model.outputs), -1).transpose(0, 2, 1).reshape(-1, len(model.outputs))
    channels = channels[model.lag :]
    if like.sample_rate != model.sample_rate:
        channels = soxr.resample(channels, model.sample_rate, like.sample_rate)
    channels = np.pad(channels[: like.samples], ((0, max(0, like.samples - len(channels))), (0, 0)))
    samples, subtype = (channels, "FLOAT") if like.wide else (wire.to_pcm(channels), "PCM_16")
    file = io.BytesIO()
    soundfile.write(file, samples, like.sample_rate, subtype, format="WAV")
    path.write_bytes(file.getvalue())


def write_csv(file: TextIO, values: Array) -> None:
    """One row for each step. NumPy prints the fewest digits that read back as the same float32."""
    np.savetxt(file, values, fmt="%s", delimiter=",")
