"""A WAV file's samples, all of them, even where its header is wrong about their length."""

import io
import math
import re
from typing import Literal, NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array

_WIDE_SAMPLES = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_HEADER = re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL)
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAGS = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")  # Taggers append some of these without a chunk around them.
_MOST_PADDING = 512  # zero bytes, to fill a disk sector
_RF64_LENGTH = slice(28, 36)
_CANCELLED = 0.25  # of the power that unrelated channels would mix to
_LEAST_PART_SAMPLES = 4096  # What a joined file counts as, since even an empty one takes time to open


class TooMuchSound(InvalidInput):
    status = 413
    code = "too_large"

    def __init__(self, message: str = "the recording is too long for the server; `qlstm run` takes any length") -> None:
        super().__init__(message)


class Sound(NamedTuple):
    channels: Array  # float32 [samples, channels]
    rate: int
    wide: bool  # whether its samples had more than 16 bits
    notes: list[str]


def read_sound(data: bytes, max_samples: float = math.inf) -> Sound:
    """Files that were joined byte by byte are read one after another. `max_samples` counts all channels."""
    parts: list[Sound] = []
    start = 0
    while not parts or start < len(data):
        samples = _find_samples(data, start)
        following = _HEADER.search(data, samples) if samples else None
        end = following.start() if following else len(data)
        parts.append(_read_part(data[start:end], samples and samples - start, max_samples))
        max_samples -= max(parts[-1].channels.size, _LEAST_PART_SAMPLES)
        start = end
    if len(parts) == 1:
        return parts[0]
    forms = [f"{part.channels.shape[1]} channel(s) at {part.rate} Hz" for part in parts]
    if other := next((form for form in forms if form != forms[0]), None):
        raise InvalidInput(f"it is {len(parts)} WAV files joined, with {forms[0]} and {other}; expected one form")
    notes = [f"it is {len(parts)} WAV files joined, which were read one after another"]
    notes += [note for part in parts for note in part.notes]
    channels = np.concatenate([part.channels for part in parts])
    return Sound(channels, parts[0].rate, any(part.wide for part in parts), notes)


def mix(channels: Array) -> Array:
    """The mean of the channels, unless that loses the sound."""
    mixed: Array = channels.mean(axis=1)
    count = channels.shape[1]
    if count > 1 and len(mixed) > 1 and np.isfinite(mixed).all():
        unrelated = channels.var(axis=0, dtype=np.float64).mean() / count
        if mixed.var(dtype=np.float64) < _CANCELLED * unrelated:
            raise InvalidInput(
                f"its {count} channels cancel when mixed, as they do when one is wired the other way round; "
                "pick one with --channel 1"
            )
    return mixed


def _byte_order(header: bytes) -> Literal["big", "little"]:
    return "big" if header.startswith(b"RIFX") else "little"


def _find_samples(data: bytes, start: int) -> int | None:
    """Where the samples of the file at `start` begin. None leaves it to libsndfile to say what the file is."""
    if not (header := _HEADER.match(data, start)):
        return None
    position = header.end()
    while position + 8 <= len(data) and _CHUNK_NAME.match(data, position):
        if data.startswith(b"data", position):
            return position + 8
        size = int.from_bytes(data[position + 4 : position + 8], _byte_order(header[0]))
        position += 8 + size + size % 2
    return None


def _read_part(data: bytes, samples: int | None, max_samples: float) -> Sound:
    if samples is None:
        return _decode(data, max_samples)
    field = _RF64_LENGTH if data.startswith(b"RF64") else slice(samples - 4, samples)
    order, field_size = _byte_order(data), field.stop - field.start
    stated, present = int.from_bytes(data[field], order), len(data) - samples
    rest = data[samples + stated :]
    # A chunk of odd size should be followed by a byte of padding, which some writers leave out.
    if _holds_no_samples(rest, order) or (stated % 2 and _holds_no_samples(rest[1:], order)):
        return _decode(data, max_samples)
    length = min(present, 256**field_size - 1).to_bytes(field_size, order)
    sound = _decode(data[: field.start] + length + data[field.stop :], max_samples)
    seconds = len(sound.channels) / sound.rate
    note = f"its header states {stated:,} bytes of samples, but {present:,} follow; all {seconds:.2f} s were read"
    return sound._replace(notes=[note])


def _holds_no_samples(rest: bytes, order: Literal["big", "little"]) -> bool:
    if rest.startswith(_TAGS) or (len(rest) < _MOST_PADDING and not any(rest)):
        return True
    return bool(_CHUNK_NAME.match(rest)) and 8 + int.from_bytes(rest[4:8], order) <= len(rest)


def _decode(data: bytes, max_samples: float) -> Sound:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            if sound.frames * sound.channels > max_samples:
                raise TooMuchSound
            channels = sound.read(sound.frames, dtype="float32", always_2d=True)
            return Sound(channels, sound.samplerate, sound.subtype in _WIDE_SAMPLES, [])
    except soundfile.LibsndfileError as error:
        raise InvalidInput(f"{error.error_string.rstrip('.')}; expected a WAV file") from error
