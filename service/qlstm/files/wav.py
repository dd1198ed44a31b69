"""An audio file's samples, all of them, even where its header is wrong about their length."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array

_WIDE_SAMPLES = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_HEADER = re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL)
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAGS = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")  # Taggers append some of these without a chunk around them.
_MOST_PADDING = 512  # zero bytes, to fill a disk sector
# An MP3 file's first frame may state its length. One that was written to a pipe has no such frame.
_MP3_LENGTH = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\x00{7,32}(Xing|Info)", re.DOTALL)
_MP3_START = re.compile(rb"ID3|\xff[\xe0-\xff]")
_OGG_START = re.compile(rb"OggS\x00\x02")
_UNKNOWN_LENGTH = 1 << 40  # libsndfile gives this many samples or more for a length that it does not know.
_BLOCK_LENGTH = 576  # The least that an MP3 frame holds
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


class Extent(NamedTuple):
    length: int  # in each channel
    channels: int
    rate: int


class _Part(NamedTuple):
    """One of the files that were joined, or the only one."""

    data: bytes
    mended: str | None = None  # what was wrong with its header


def measure_sound(data: bytes, max_samples: int) -> Extent:
    """What `read_sound` would read, from the headers where they state it. `max_samples` counts all channels."""
    extents: list[Extent] = []
    for part in _parts(data):
        with _opened(part.data) as file:
            length = 0
            for more in map(len, _blocks(file)) if file.frames >= _UNKNOWN_LENGTH else [file.frames]:
                length += more
                if length * file.channels > max_samples:
                    raise TooMuchSound
            extents.append(Extent(length, file.channels, file.samplerate))
            max_samples -= max(length * file.channels, _LEAST_PART_SAMPLES)
    _check_one_form([(extent.channels, extent.rate) for extent in extents])
    return extents[0]._replace(length=sum(extent.length for extent in extents))


def read_sound(data: bytes) -> Sound:
    """Files that were joined byte by byte are read one after another."""
    parts = [_decode(part) for part in _parts(data)]
    if len(parts) == 1:
        return parts[0]
    _check_one_form([(part.channels.shape[1], part.rate) for part in parts])
    notes = [f"it is {len(parts)} files joined, which were read one after another"]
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


def _parts(data: bytes) -> Iterator[_Part]:
    if data.startswith(b"OggS") or _MP3_START.match(data):
        headers = (_MP3_LENGTH if _MP3_START.match(data) else _OGG_START).finditer(data)
        starts = chain([0], (header.start() for header in islice(headers, 1, None)), [len(data)])
        yield from (_Part(data[start:end]) for start, end in pairwise(starts))
        return
    start = 0
    while True:
        samples = _find_samples(data, start)
        following = _HEADER.search(data, samples) if samples else None
        end = following.start() if following else len(data)
        yield _mend(data[start:end], samples - start) if samples else _Part(data[start:end])
        if not following:
            return
        start = end


def _check_one_form(channels_and_rates: list[tuple[int, int]]) -> None:
    forms = [f"{channels} channel(s) at {rate} Hz" for channels, rate in channels_and_rates]
    if other := next((form for form in forms if form != forms[0]), None):
        raise InvalidInput(f"it is {len(forms)} files joined, with {forms[0]} and {other}; expected one form")


def _mend(data: bytes, samples: int) -> _Part:
    """Makes the header state the length of the samples that follow it."""
    field = _RF64_LENGTH if data.startswith(b"RF64") else slice(samples - 4, samples)
    order, field_size = _byte_order(data), field.stop - field.start
    stated, present = int.from_bytes(data[field], order), len(data) - samples
    rest = data[samples + stated :]
    # A chunk of odd size should be followed by a byte of padding, which some writers leave out.
    if _holds_no_samples(rest, order) or (stated % 2 and _holds_no_samples(rest[1:], order)):
        return _Part(data)
    length = min(present, 256**field_size - 1).to_bytes(field_size, order)
    mended = f"its header states {stated:,} bytes of samples, but {present:,} follow"
    return _Part(data[: field.start] + length + data[field.stop :], mended)


def _holds_no_samples(rest: bytes, order: Literal["big", "little"]) -> bool:
    if rest.startswith(_TAGS) or (len(rest) < _MOST_PADDING and not any(rest)):
        return True
    return bool(_CHUNK_NAME.match(rest)) and 8 + int.from_bytes(rest[4:8], order) <= len(rest)


def _decode(part: _Part) -> Sound:
    with _opened(part.data) as file:
        if file.frames >= _UNKNOWN_LENGTH:
            channels = np.concatenate(list(_blocks(file)))
        else:
            channels = file.read(file.frames, dtype="float32", always_2d=True)
        notes = [f"{part.mended}; all {len(channels) / file.samplerate:.2f} s were read"] if part.mended else []
        return Sound(channels, file.samplerate, file.subtype in _WIDE_SAMPLES, notes)


def _blocks(file: Any) -> Iterator[Array]:
    """Reads a file of unknown length. The last block is short, or empty."""
    import soundfile

    file.seekable = lambda: False  # Or soundfile would seek after each read, which fails at the end.
    try:
        while len(block := file.read(_BLOCK_LENGTH, dtype="float32", always_2d=True)) == _BLOCK_LENGTH:
            yield block
    except soundfile.LibsndfileError:
        if file.name.read(1):  # Only the last frame may be cut off, as in a recording of a broadcast.
            raise
        block = np.zeros((0, file.channels), np.float32)
    yield block


class _UnsizedFile(io.BytesIO):
    """Overstates its size. From that, libsndfile guesses an MP3 file's length, and reads no further than the guess."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(offset + (2 * _UNKNOWN_LENGTH if whence == io.SEEK_END else 0), whence)

    def readinto(self, buffer: Any, /) -> int:
        if self.tell() > _UNKNOWN_LENGTH:  # The decoder looks for a tag at the end, and must be able to read there.
            return io.BytesIO(bytes(len(buffer))).readinto(buffer)
        return super().readinto(buffer)


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import soundfile

    is_unsized = _MP3_START.match(data) and not _MP3_LENGTH.search(data)
    try:
        with soundfile.SoundFile(_UnsizedFile(data) if is_unsized else io.BytesIO(data)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise InvalidInput(f"{error.error_string.rstrip('.')}; expected a WAV, FLAC, Ogg or MP3 file") from error
