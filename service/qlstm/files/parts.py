"""Where each recording lies in a file. A decoder alone would stop at a wrong length, or at the first of several."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

_ID3 = rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}"
# An MP3 file's first frame may state its length. One that was written to a pipe has no such frame.
_MP3_LENGTH = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\x00{7,32}(Xing|Info)"
# How a file starts, by FFmpeg's name for its format
_HEADERS = {
    "wav": rb"R(IFF|IFX|F64)....WAVE",
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "ogg": rb"OggS\x00\x02",
    "mov": rb"\x00\x00\x00.ftyp",
    "matroska": rb"\x1aE\xdf\xa3.{1,40}\x42\x82.{1,8}(webm|matroska)",
    "mp3": _MP3_LENGTH,
}
_BARE_FRAME = rb"\xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]"  # of MP3 or AAC
_HEADER_BYTES, _SEARCH_BYTES = 64, 1 << 16
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAGS = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")  # Taggers append some of these without a chunk around them.
_MOST_PADDING = 512  # zero bytes, to fill a disk sector
_RF64_LENGTH = slice(28, 36)


class Part(NamedTuple):
    """One of the files that were joined, or the only one."""

    start: int
    end: int
    format: str | None  # None leaves it to the decoder to say what the file is.
    mended: str | None = None  # what was wrong with its header
    is_big_endian: bool = False
    states_length: bool = False  # in a way that the decoder can be held to


def starts_as_sound(head: bytes) -> bool:
    return bool(_format_of(head) or re.match(_ID3 + b"|" + _BARE_FRAME, head, re.DOTALL))


def find_parts(file: BinaryIO) -> Iterator[Part]:
    size, start = file.seek(0, io.SEEK_END), 0
    while (start := _past_tags(file, start)) < size:
        head = _read(file, start, _HEADER_BYTES)
        name = _format_of(head)
        samples = _find_samples(file, start, head) if name == "wav" else None
        end = _search(file, _following(name), samples or start + 1, size)
        part = _wav_part(file, head, start, samples, end) if samples else Part(start, end, name)
        states_length = _mp3_states(head, end - start) if name == "mp3" else name not in (None, "wav")
        yield part._replace(is_big_endian=_byte_order(head) == "big", states_length=states_length)
        start = next((after for after in (part.end, part.end + 1) if after < end and _starts_file(file, after)), end)


def _following(name: str | None) -> bytes:
    """The headers that end a file of this format. Any other could be a part of it."""
    if name == "wav":
        return _HEADERS[name]
    if name in (None, "mp3", "flac"):
        return b"|".join([*_HEADERS.values(), _ID3])
    return b"|".join(header for other, header in _HEADERS.items() if other not in ("flac", "mp3"))


def _past_tags(file: BinaryIO, start: int) -> int:
    while re.match(_ID3, head := _read(file, start, 10), re.DOTALL):
        has_footer = bool(head[5] & 0x10)
        start += 10 + 10 * has_footer + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        if _read(file, start, 4) == bytes(4):  # Some taggers do not count their padding.
            start = _search(file, rb"[^\x00]", start, file.seek(0, io.SEEK_END))
    return start


def _starts_file(file: BinaryIO, start: int) -> bool:
    head = _read(file, untagged := _past_tags(file, start), _HEADER_BYTES)
    return starts_as_sound(head) if untagged > start else bool(_format_of(head))


def _mp3_states(head: bytes, size: int) -> bool:
    """FFmpeg guesses the length of a file that is a sixteenth larger than its first frame says."""
    fields = re.split(b"Xing|Info", head, maxsplit=1)[1]
    return int.from_bytes(fields[:4]) & 3 == 3 and size <= int.from_bytes(fields[8:12]) * 17 // 16


def _format_of(head: bytes) -> str | None:
    return next((name for name, header in _HEADERS.items() if re.match(header, head, re.DOTALL)), None)


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _search(file: BinaryIO, header: bytes, start: int, size: int) -> int:
    for position in range(start, size, _SEARCH_BYTES):
        if found := re.search(header, _read(file, position, _SEARCH_BYTES + _HEADER_BYTES), re.DOTALL):
            return position + found.start()
    return size


def _byte_order(head: bytes) -> Literal["big", "little"]:
    return "big" if head.startswith(b"RIFX") else "little"


def _find_samples(file: BinaryIO, start: int, head: bytes) -> int | None:
    position = start + 12
    while len(chunk := _read(file, position, 8)) == 8 and _CHUNK_NAME.match(chunk):
        if chunk.startswith(b"data"):
            return position + 8
        size = int.from_bytes(chunk[4:], _byte_order(head))
        position += 8 + size + size % 2
    return None


def _wav_part(file: BinaryIO, head: bytes, start: int, samples: int, end: int) -> Part:
    """It ends with its last sample, wherever the header says that is."""
    order, present = _byte_order(head), end - samples
    stated = int.from_bytes(head[_RF64_LENGTH] if head.startswith(b"RF64") else _read(file, samples - 4, 4), order)
    if stated >= present:
        return Part(start, end, "wav")
    # A chunk of odd size should be followed by a byte of padding, which some writers leave out.
    for after in {samples + stated, samples + stated + stated % 2}:
        rest = _read(file, after, min(_MOST_PADDING, end - after))
        is_chunk = _CHUNK_NAME.match(rest) and after + 8 + int.from_bytes(rest[4:8], order) <= end
        is_padding = len(rest) < _MOST_PADDING and not any(rest)
        if is_chunk or is_padding or rest.startswith(_TAGS) or _starts_file(file, after):
            return Part(start, samples + stated, "wav")
    return Part(start, end, "wav", f"its header states {stated:,} bytes of samples, but {present:,} follow")
