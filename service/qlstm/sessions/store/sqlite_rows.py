"""What the rows of the SQLite file mean."""

import struct
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.store.checksums import seal, unseal
from qlstm.sessions.store.sqlite_tables import Change, Table

Integers = NDArray[np.int64]
Heads = NDArray[Any]

# A head says where a key's record and answer are, and holds their checksums.
HEAD = np.dtype(
    [
        ("expires_at", "<f8"),
        ("block", "<i8"),  # 0 if the record was lost
        ("answer", "<i8"),  # The row of its first part, or 0. These rise, so they tell which answer is the oldest.
        ("offset", "<u4"),
        ("size", "<u4"),
        ("checksum", "<u4"),
        ("answer_size", "<u4"),
        ("answer_checksum", "<u4"),
        ("seal", "<u4"),  # The checksum of its name and of the fields above
    ]
)
PAGE_HEADS = 40  # One row holds this many heads. Four such rows fill an SQLite page.
PAGE_BYTES = PAGE_HEADS * HEAD.itemsize
NAME_TABLES = Table.NAMES, Table.SPARE_NAMES
# The version of a session whose head was damaged. Unlike NO_VERSION, it counts as a session.
UNKNOWN_VERSION = "?"

_TIME = struct.Struct("<d")
_TOTALS = struct.Struct("<qq")


class Name(NamedTuple):
    key: str
    version: str

    def encode(self) -> bytes:
        return f"{self.version} {self.key}".encode()


class Timed(NamedTuple):
    """The row of an expired key or of a bundle, and until when it stays."""

    row: int
    until: float


class Totals(NamedTuple):
    """How many commits the file has taken, and how many heads it must hold."""

    commits: int
    heads: int


def as_bytes(heads: Heads) -> NDArray[np.uint8]:
    """Views each head as plain bytes, which NumPy copies many times faster than fields."""
    return heads.view(np.uint8).reshape(len(heads), HEAD.itemsize)


def seals(heads: Heads, name_checksums: list[int]) -> list[int]:
    fields = as_bytes(heads)[:, :-4].view(f"V{HEAD.itemsize - 4}")[:, 0].tolist()
    return list(map(crc32, fields, name_checksums))


def put_name(place: int, name: Name | None) -> list[Change]:
    """Writes the name twice, so that the session is still known when either copy is damaged."""
    return [(table, place, name and seal(name.encode(), _checksum_seed(table, place))) for table in NAME_TABLES]


def parse_name(table: Table, place: int, value: bytes) -> Name | None:
    if (data := unseal(value, _checksum_seed(table, place))) is None:
        return None
    version, _, key = data.decode().partition(" ")
    return Name(key, version)


def put_members(block: int, size: int, places: bytes) -> Change:
    return Table.MEMBERS, block, seal(size.to_bytes(4, "little") + places, _checksum_seed(Table.MEMBERS, block))


def parse_members(block: int, value: bytes) -> tuple[int, NDArray[np.uint32]] | None:
    """A block's size, and the places of the heads that it was written for."""
    if (data := unseal(value, _checksum_seed(Table.MEMBERS, block))) is None:
        return None
    numbers = np.frombuffer(data, "<u4")
    return numbers.item(0), numbers[1:]


def put_timed(table: Table, timed: Timed, content: bytes) -> Change:
    return table, timed.row, seal(_TIME.pack(timed.until) + content, table)


def parse_timed(table: Table, row: int, value: bytes) -> tuple[Timed, bytes] | None:
    if (data := unseal(value, table)) is None:
        return None
    return Timed(row, *_TIME.unpack_from(data)), data[_TIME.size :]


def put_totals(totals: Totals) -> Change:
    return Table.PROGRESS, 0, seal(_TOTALS.pack(*totals), Table.PROGRESS)


def parse_totals(value: bytes) -> Totals | None:
    return None if (data := unseal(value, Table.PROGRESS)) is None else Totals(*_TOTALS.unpack(data))


def _checksum_seed(table: Table, row: int) -> int:
    """With this seed, a checksum is valid only in this row of this table."""
    return (row << 4 | table) & 0xFFFFFFFF
