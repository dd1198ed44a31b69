"""A recording's samples, all of them or an error. FFmpeg decodes them, through PyAV."""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.parts import Part, find_parts
from qlstm.model import Array

_EXPECTED = "expected a WAV, FLAC, MP3, Ogg, Opus, M4A or WebM file"
_OPTIONS = {
    # FFmpeg reads only the bytes that it is given: no playlists, no other files and no network.
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # Or opening a file would decode some of its video and pictures.
}
_WAV_OPTIONS = _OPTIONS | {"ignore_length": "1"}  # The part ends where its samples do.
_LOSSLESS = ("pcm_", "flac", "alac")
_OPUS_RATES = (8000, 12_000, 16_000, 24_000)
_OPUS_RATE_FIELD = slice(12, 16)
_MOST_PLANES = 7  # PyAV miscounts the planes of a frame that has more.
_LENGTH_TOLERANCE = 0.25  # seconds, since a stated length may count an encoder's padding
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


class Decoder:
    """Files that were joined byte by byte are read one after another. Its fields fill in as `blocks` goes on."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.length = self.channels = self.rate = self.parts = 0
        self.wide = False
        self.notes: list[str] = []

    def blocks(self) -> Iterator[Array]:
        """Each is float32 [samples, channels]. A part starts with an empty one, since opening it took time."""
        import av

        # Before version 19, PyAV fails on tags that are not UTF-8 unless it is told otherwise.
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        for part in find_parts(self._file):
            self.parts += 1
            before = self.length
            yield np.zeros((0, self.channels), np.float32)
            window: Any = _Window(self._file, part)
            options = _WAV_OPTIONS if part.format == "wav" else _OPTIONS
            try:
                with av.open(window, "r", part.format, container_options=options, **lenient) as opened:
                    for block in self._decode(opened, part):
                        self.length += len(block)
                        yield block
            except av.FFmpegError as error:
                problem = "it is damaged or cut short" if part.format or self.length else "it is not a recording"
                raise InvalidInput(f"{problem} ({error.strerror}); {_EXPECTED}") from None
            if part.mended and self.rate:
                self.notes.append(f"{part.mended}; all {(self.length - before) / self.rate:.2f} s were read")
        if not self.length:
            raise InvalidInput(f"the file has 0 samples; {_EXPECTED} with some")
        if self.parts > 1:
            self.notes.insert(0, f"it is {self.parts} files joined, which were read one after another")

    def _decode(self, container: Any, part: Part) -> Iterator[Array]:
        import soxr

        if len(tracks := container.streams.audio) != 1 or tracks[0].codec_context is None:
            raise InvalidInput(f"it has {len(tracks)} audio track(s); expected one, in a common encoding")
        codec, resampler, seconds = tracks[0].codec_context, None, 0.0
        if "g726" in codec.name:  # Writers disagree on the order of its bits.
            raise InvalidInput("its samples are G.721 or G.726; expected another encoding")
        recorded_rate, stated = _recorded_rate(codec), _stated_seconds(container, part)
        # FFmpeg cuts the padding off a Vorbis file of one page in the wrong place.
        trims = bool(stated) and (part.format, codec.name) == ("ogg", "vorbis")
        for frame in _frames(container, _big_endian(codec) if part.is_big_endian else codec, untrimmed=trims):
            block = _samples(frame)
            self._check_form(block.shape[1], recorded_rate or frame.sample_rate)
            self.wide |= frame.format.bits > 16 and codec.name.startswith(_LOSSLESS)
            if trims:
                block = block[: max(0, round((stated - seconds) * frame.sample_rate))]
                if seconds > stated + 1:
                    raise InvalidInput(f"it is damaged: it goes on past the {stated:.2f} s that it states")
            if part.format == "matroska" and frame.time is not None:  # Its reader skips what is damaged.
                if seconds and frame.time > seconds + _LENGTH_TOLERANCE:
                    raise InvalidInput(f"it is damaged: it has nothing from {seconds:.2f} s to {frame.time:.2f} s")
                seconds = frame.time
            seconds += frame.samples / frame.sample_rate
            if recorded_rate:
                resampler = resampler or soxr.ResampleStream(frame.sample_rate, self.rate, self.channels)
                block = resampler.resample_chunk(block)
            yield block
        if resampler:
            yield resampler.resample_chunk(np.zeros((0, self.channels), np.float32), last=True)
        if seconds + _LENGTH_TOLERANCE < stated:
            raise InvalidInput(
                f"it is damaged or cut short: it has {seconds:.2f} s; expected the {stated:.2f} s it states"
            )

    def _check_form(self, channels: int, rate: int) -> None:
        if self.rate and (channels, rate) != (self.channels, self.rate):
            raise InvalidInput(
                f"it is {max(self.parts, 2)} files joined, with {self.channels} channel(s) at {self.rate} Hz "
                f"and {channels} channel(s) at {rate} Hz; expected one form"
            )
        self.channels, self.rate = channels, rate


def measure_sound(data: bytes, max_samples: int) -> Extent:
    """Counts what `read_sound` would read, and keeps none of it. `max_samples` counts all channels."""
    decoder = Decoder(io.BytesIO(data))
    for _ in decoder.blocks():
        if max(decoder.length * decoder.channels, decoder.parts * _LEAST_PART_SAMPLES) > max_samples:
            raise TooMuchSound
    return Extent(decoder.length, decoder.channels, decoder.rate)


def read_sound(data: bytes) -> Sound:
    decoder, samples = Decoder(io.BytesIO(data)), bytearray()
    for block in decoder.blocks():
        samples += block.tobytes()
    channels = np.frombuffer(samples, np.float32).reshape(-1, decoder.channels)
    return Sound(channels, decoder.rate, decoder.wide, decoder.notes)


def _frames(container: Any, codec: Any, *, untrimmed: bool) -> Iterator[Any]:
    """Only the last packet may be broken, as in a recording of a broadcast. Zeros may follow it."""
    import av

    broken = None
    for packet in container.demux(container.streams.audio[0]):
        if broken and any(bytes(packet)):
            raise broken
        try:
            yield from codec.decode(av.Packet(bytes(packet)) if untrimmed and packet.size else packet)
        except av.InvalidDataError as error:
            broken = error


def _big_endian(codec: Any) -> Any:
    """FFmpeg opens a RIFX file, but takes its samples for little-endian."""
    import av

    swapped: Any = av.CodecContext.create(re.sub("le$", "be", codec.name), "r")
    swapped.sample_rate, swapped.layout = codec.sample_rate, codec.layout
    return swapped


def _samples(frame: Any) -> Array:
    import av

    channels = frame.layout.nb_channels
    if frame.format.is_planar and channels > _MOST_PLANES:
        (frame,) = av.AudioResampler(frame.format.packed).resample(frame)
    if frame.format.name.startswith("s64"):
        raise InvalidInput("its samples are 64-bit integers; expected up to 32 bits, or floats")
    values = frame.to_ndarray()
    with np.errstate(over="ignore"):
        samples = np.array(values.T if frame.format.is_planar else values.reshape(-1, channels), np.float32, order="C")
    if values.dtype.kind != "f":
        samples *= 2.0 ** (1 - frame.format.bits)
        samples -= values.dtype.kind == "u"
    return samples


def _recorded_rate(codec: Any) -> int | None:
    """FFmpeg decodes Opus at 48 kHz, even where its header says that it was recorded at less."""
    rate = int.from_bytes((codec.extradata or b"")[_OPUS_RATE_FIELD], "little")
    return rate if codec.name.endswith("opus") and rate in _OPUS_RATES else None


def _stated_seconds(container: Any, part: Part) -> float:
    """Zero where the length is unknown, or is only FFmpeg's guess."""
    track = container.streams.audio[0]
    if not part.states_length:
        return 0
    if part.format == "matroska":
        return float(container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    return float((track.duration or 0) * track.time_base)


class _Window:
    """A part, as a file of its own. It has no name, so FFmpeg goes by its content."""

    def __init__(self, file: BinaryIO, part: Part) -> None:
        self._file, self._start, self._size, self._position = file, part.start, part.end - part.start, 0

    def read(self, count: int) -> bytes:
        if self._position >= self._size:
            return b""
        self._file.seek(self._start + self._position)
        data = self._file.read(min(count, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position
