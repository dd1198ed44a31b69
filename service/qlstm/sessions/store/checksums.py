"""How the stores tell what they wrote from what a bad disk gives back."""

import hashlib
from collections.abc import Sequence
from zlib import crc32

# zlib gives up the GIL for more than 5 KiB, and getting it back from a busy event loop takes far longer than the sum.
_PIECE = 5 * 1024
# So much takes long enough to be worth that wait.
_LONG = 1 << 20
SEAL_BYTES = 4


def checksum(data: bytes | memoryview, start: int = 0) -> int:
    """CRC-32, going on from the checksum `start`."""
    if not _PIECE < len(data) < _LONG:
        return crc32(data, start)
    view = memoryview(data)
    for offset in range(0, len(data), _PIECE):
        start = crc32(view[offset : offset + _PIECE], start)
    return start


def checksums(records: Sequence[bytes]) -> list[int]:
    return list(map(crc32 if max(map(len, records), default=0) <= _PIECE else checksum, records))


def seal(data: bytes | memoryview, start: int = 0) -> bytes:
    """The data behind its checksum. All bits are inverted, or a run of zeros would pass for sealed."""
    return (checksum(data, start) ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little") + data


def unseal(sealed: bytes, start: int = 0) -> bytes | None:
    data = sealed[SEAL_BYTES:]
    sound = sealed[:SEAL_BYTES] == (checksum(data, start) ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little")
    return data if sound else None


def version_of(bundle: bytes) -> str:
    return hashlib.sha256(bundle).hexdigest()[:16]
