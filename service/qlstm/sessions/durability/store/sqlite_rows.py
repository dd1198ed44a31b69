"""What the rows of the SQLite file mean."""

import struct
from typing import NamedTuple

from qlstm.sessions.durability.store.checksums import checksum, seal, unseal
from qlstm.sessions.durability.store.sqlite_tables import Change, Table

_HEAD = struct.Struct("<dqIqIqB")
_TIME = struct.Struct("<d")
_PROGRESS = struct.Struct("<qq")
# The size of a record that was found damaged, which no data has.
_LOST = -1
# The version of a session whose head was damaged. Unlike NO_VERSION, it counts as a session.
UNKNOWN_VERSION = "?"


class Head(NamedTuple):
    """All about a record but its data and its answer, which it vouches for with their checksums."""

    row: int
    version: str
    expires_at: float
    size: int = _LOST
    checksum: int = 0
    answer_size: int = 0
    answer_checksum: int = 0
    commit: int = 0  # Which wrote it, so that the oldest answer is known after a restart

    def matches(self, data: bytes) -> bool:
        return len(data) == self.size and checksum(data) == self.checksum

    def matches_answer(self, answer: bytes) -> bool:
        return len(answer) == self.answer_size and checksum(answer) == self.answer_checksum


class Timed(NamedTuple):
    """The row of an expired key or of a bundle, and until when it stays."""

    row: int
    until: float


class Progress(NamedTuple):
    """How many commits the file has taken, and how many heads it must hold."""

    commits: int
    heads: int


def put_head(key: str, head: Head) -> Change:
    version = head.version.encode()
    return Table.HEADS, head.row, seal(_HEAD.pack(*head[2:], len(version)) + version + key.encode())


def parse_head(row: int, value: bytes) -> tuple[str, Head] | None:
    if (data := unseal(value)) is None or len(data) < _HEAD.size:
        return None
    *fields, version_bytes = _HEAD.unpack_from(data)
    end = _HEAD.size + version_bytes
    return data[end:].decode(), Head(row, data[_HEAD.size : end].decode(), *fields)


def put_name(key: str, row: int) -> Change:
    return Table.NAMES, row, seal(key.encode(), Table.NAMES)


def parse_name(value: bytes) -> str | None:
    return None if (data := unseal(value, Table.NAMES)) is None else data.decode()


def drop_record(row: int) -> list[Change]:
    return [(table, row, None) for table in (Table.HEADS, Table.RECORDS, Table.NAMES, Table.ANSWERS)]


def put_timed(table: Table, timed: Timed, content: bytes) -> Change:
    return table, timed.row, seal(_TIME.pack(timed.until) + content, table)


def parse_timed(table: Table, row: int, value: bytes) -> tuple[Timed, bytes] | None:
    if (data := unseal(value, table)) is None:
        return None
    return Timed(row, *_TIME.unpack_from(data)), data[_TIME.size :]


def put_progress(progress: Progress) -> Change:
    return Table.PROGRESS, 0, seal(_PROGRESS.pack(*progress), Table.PROGRESS)


def parse_progress(value: bytes) -> Progress | None:
    return None if (data := unseal(value, Table.PROGRESS)) is None else Progress(*_PROGRESS.unpack(data))
