"""How a caller's audio is written, and its way to real samples and back."""

import io
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy.typing import NDArray

from qlstm import wire
from qlstm.client.resampler import Samples
from qlstm.errors import InvalidInput

Encoding = Literal["pcm", "mulaw", "alaw"]
Bytes = bytes | bytearray | memoryview
BYTES = "bytes"  # In place of an array's type

_G711 = {"mulaw": "ULAW", "alaw": "ALAW"}
_RANGES = {"sample_rate": (100, 768_000), "channels": (1, 64)}
_MAX_SAMPLE = (
    8  # The server's limit. Checked here too, since the resampler would pass a bad sample on to later packets.
)
# These start WAV, AIFF, AU, FLAC, Ogg, MP3, MP4 and WebM files, and are too long to turn up in samples by chance.
_FILE_HEADER = re.compile(
    rb"(RIF[FX]|RF64)....WAVE|FORM....AIF|\.snd\0\0|fLaC.\0\0|OggS\0\x02|ID3[\x02-\x04]\0.\0|\0\0\0.ftyp"
    rb"|\x1aE\xdf\xa3.{1,8}B\x86",
    re.DOTALL,
)


def check_no_header(packet: Bytes) -> None:
    if _FILE_HEADER.match(bytes(packet[:16])):
        raise InvalidInput(
            "the audio starts with a file's header; expected bare samples. Read the file first, as soundfile.read "
            "does, and state its sample_rate and channels",
            code="wrong_type",
        )


def is_raw(values: object) -> TypeGuard[Bytes]:
    """A view of wider items is an array, and keeps their type."""
    return isinstance(values, bytes | bytearray) or (isinstance(values, memoryview) and values.format == "B")


@dataclass(frozen=True)
class AudioFormat:
    """None is not stated: the model's rate, one channel, PCM."""

    sample_rate: int | None = None
    channels: int | None = None
    encoding: Encoding | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and least <= int(value) <= most):
                raise InvalidInput(f"{name} is {value!r}; expected a whole number from {least} to {most}")
        if self.encoding not in (None, "pcm", *_G711):
            raise InvalidInput(f"encoding is {self.encoding!r}; expected 'pcm', 'mulaw' or 'alaw'")

    @property
    def stated(self) -> bool:
        return (self.sample_rate, self.channels, self.encoding) != (None, None, None)

    def is_native(self, model_rate: int | None) -> bool:
        """Whether the model takes such audio as it is."""
        return self.sample_rate in (None, model_rate) and self.channels in (None, 1) and self.encoding not in _G711

    def split(self, data: bytes) -> tuple[NDArray[Any], bytes]:
        """The whole frames in `data`, and the start of the next. A frame is one sample of each channel."""
        dtype = np.dtype("u1" if self.encoding in _G711 else "<i2")
        end = len(data) - len(data) % (dtype.itemsize * (self.channels or 1))
        return np.frombuffer(data[:end], dtype), data[end:]

    def decode(self, values: NDArray[Any]) -> Samples:
        """From [frames, channels], or interleaved samples, to real [frames, channels]."""
        channels = self.channels or 1
        if values.ndim == 0 or values.size % channels or (values.ndim > 1 and values.shape[-1] != channels):
            message = (
                f"the audio has shape {list(values.shape)}; expected [frames, {channels}], or whole frames in a row"
            )
            raise InvalidInput(f"{message}, since channels is {channels}", code="wrong_shape")
        return self._real(values.ravel()).reshape(-1, channels)

    def encode(self, samples: Samples, form: str) -> NDArray[Any] | bytes:
        """As bytes, or as an array of the type `form`. Every channel gets the same samples."""
        channels = self.channels or 1
        values: NDArray[Any] = samples if form.startswith("float") else wire.to_pcm(samples)
        if self.encoding in _G711 and form in (BYTES, "uint8"):
            values = _compress(values, _G711[self.encoding])
        if channels > 1:
            values = np.repeat(values[:, None], channels, axis=1)
        return values.astype(values.dtype.newbyteorder("<")).tobytes() if form == BYTES else values

    def _real(self, values: NDArray[Any]) -> Samples:
        if self.encoding in _G711:
            if values.dtype != np.uint8:
                message = f"the audio is {values.dtype}; expected bytes or uint8, since encoding is {self.encoding}"
                raise InvalidInput(message, code="wrong_type")
            values = _expand(values, _G711[self.encoding])
        if values.dtype.name == "int16":
            return values.astype(np.float32) / np.float32(32768)
        if values.dtype.kind != "f":
            raise InvalidInput(f"the audio is {values.dtype}; expected bytes, int16 or real values", code="wrong_type")
        if not np.isfinite(values).all():
            raise InvalidInput("the audio holds NaN or infinity; expected finite values", code="not_finite")
        if (peak := np.abs(values).max(initial=0)) > _MAX_SAMPLE:
            message = f"the audio holds a sample of size {peak:g}; expected real samples within +-{_MAX_SAMPLE}"
            raise InvalidInput(f"{message}. Send PCM as int16, or divide it by 32768", code="out_of_range")
        return values.astype(np.float32)


def _expand(codes: NDArray[Any], law: str) -> NDArray[Any]:
    import soundfile  # It loads libsndfile, which only G.711 needs.

    file = io.BytesIO(codes.tobytes())
    pcm: NDArray[Any] = soundfile.read(file, dtype="int16", samplerate=8000, channels=1, format="RAW", subtype=law)[0]
    return pcm


def _compress(pcm: NDArray[Any], law: str) -> NDArray[Any]:
    import soundfile

    # libsndfile negates a sample, which -32768 does not survive.
    soundfile.write(file := io.BytesIO(), pcm.clip(-32767), 8000, law, format="RAW")
    return np.frombuffer(file.getvalue(), np.uint8).copy()
