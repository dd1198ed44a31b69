"""A WAV stream that a recorder is still writing to a pipe. Its header states no length."""

import struct
from collections.abc import Iterator
from io import BufferedIOBase

from qlstm.errors import InvalidInput
from qlstm.files.sound import Decoder, read_sound
from qlstm.model import Array

_MOST_HEADER_BYTES = 1 << 16
_UNKNOWN_LENGTHS = (0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)  # What recorders write in its place
_ROUNDING = 64  # SoX rounds its number down to whole samples.


def read_head(pipe: BufferedIOBase) -> tuple[bytes, int]:
    """The pipe's first bytes. If they are such a stream's header, also the size of its blocks, and otherwise 0."""
    head, block_bytes = pipe.read(12), 0
    while head[:4] + head[8:12] == b"RIFFWAVE":
        head += (start := pipe.read(8))
        if len(start) < 8:
            break
        name, size = struct.unpack("<4sI", start)
        if name == b"data":
            return head, block_bytes if any(0 <= each - size < _ROUNDING for each in _UNKNOWN_LENGTHS) else 0
        if len(head) + size > _MOST_HEADER_BYTES:
            break
        head += (content := pipe.read(size + size % 2))
        if name == b"fmt ":
            block_bytes = int.from_bytes(content[12:14], "little")
    return head, 0


class LiveWav(Decoder):
    """Whatever has arrived is decoded as a file of its own."""

    def __init__(self, pipe: BufferedIOBase, header: bytes, block_bytes: int) -> None:
        super().__init__(pipe)  # type: ignore[arg-type]
        self._pipe, self._header, self._block_bytes = pipe, header, block_bytes

    def blocks(self) -> Iterator[Array]:
        data = b""
        while arrived := self._pipe.read1(1 << 16):
            data += arrived
            if whole := len(data) - len(data) % self._block_bytes:
                sound, data = read_sound(self._header[:-4] + struct.pack("<I", whole) + data[:whole]), data[whole:]
                self.rate, self.channels = sound.rate, sound.channels.shape[1]
                self.length += len(sound.channels)
                yield sound.channels
        if not self.length:
            raise InvalidInput("the stream has 0 samples; expected some")
