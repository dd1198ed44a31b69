"""Checksums, with which the stores detect damaged data."""

import hashlib
from collections.abc import Sequence
from zlib import crc32

# zlib gives up the GIL for more than 5 KiB, and getting it back from a busy event loop takes far longer than the sum.
_PIECE = 5 * 1024
# From this size on, the sum takes long enough to be worth giving up the GIL.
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
    """Prefixes the data with its checksum. The checksum's bits are inverted, or a run of zeros would be valid."""
    return (checksum(data, start) ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little") + data


def unseal(sealed: bytes, start: int = 0) -> bytes | None:
    data = sealed[SEAL_BYTES:]
    sound = sealed[:SEAL_BYTES] == (checksum(data, start) ^ 0xFFFFFFFF).to_bytes(SEAL_BYTES, "little")
    return data if sound else None


def version_of(bundle: bytes) -> str:
    return hashlib.sha256(bundle).hexdigest()[:16]
