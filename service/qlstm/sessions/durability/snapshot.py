"""A session's state as bytes: magic, format number, a msgpack map, and the SHA-256 of all that.

The map has a field for each part of the state, so a later format can add parts.
"""

import hashlib
import struct
from dataclasses import asdict, dataclass

import msgpack

from qlstm.sessions.errors import InvalidSnapshot

MAGIC = b"QLSTMSNP"
FORMAT = 1
_HEADER = struct.Struct("<8sH")
_CHECKSUM_BYTES = 32
_FIELDS = {"model": str, "version": str, "state": bytes, "buffered": bytes}


@dataclass(frozen=True)
class Snapshot:
    model: str
    version: str
    state: bytes
    buffered: bytes = b""  # The start of the next step's input, in the model's input type

    def to_bytes(self) -> bytes:
        content: bytes = _HEADER.pack(MAGIC, FORMAT) + msgpack.packb(asdict(self))
        return content + hashlib.sha256(content).digest()

    @classmethod
    def parse(cls, data: bytes) -> "Snapshot":
        if len(data) < _HEADER.size + _CHECKSUM_BYTES or not data.startswith(MAGIC):
            raise InvalidSnapshot("the body is not a snapshot; expected the unchanged bytes of an export")
        content = memoryview(data)[:-_CHECKSUM_BYTES]
        if hashlib.sha256(content).digest() != data[-_CHECKSUM_BYTES:]:
            raise InvalidSnapshot(
                "the snapshot's checksum is wrong: it was cut off or changed (with curl, send it with --data-binary)"
            )
        _, found = _HEADER.unpack_from(content)
        if found != FORMAT:
            raise InvalidSnapshot(f"the snapshot has format {found}; this server reads format {FORMAT}")
        try:
            fields = msgpack.unpackb(content[_HEADER.size :], max_array_len=0, max_map_len=len(_FIELDS))
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or {name: type(value) for name, value in fields.items()} != _FIELDS:
            raise InvalidSnapshot(f"the snapshot is malformed; expected the fields {', '.join(_FIELDS)}")
        return cls(**fields)
