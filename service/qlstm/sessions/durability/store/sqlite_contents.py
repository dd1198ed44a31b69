"""What the SQLite file holds, but for the large values. It is read and checked once, and then kept in memory."""

import time
from collections import Counter, OrderedDict

from qlstm.sessions.durability.store import sqlite_rows as rows
from qlstm.sessions.durability.store.checksums import version_of
from qlstm.sessions.durability.store.interface import NO_VERSION, TOMBSTONE_SECONDS, owner_of
from qlstm.sessions.durability.store.sqlite_rows import UNKNOWN_VERSION, Head, Timed
from qlstm.sessions.durability.store.sqlite_tables import Table, Tables


class LostContents(Exception):
    """Damage after which nobody can tell which sessions there were."""


class Contents:
    def __init__(self) -> None:
        self.heads: dict[str, Head] = {}
        self.owners: dict[str, set[str]] = {}  # The keys of each one's sessions
        self.users: Counter[str] = Counter()  # The number of records of each version
        self.answers: OrderedDict[str, int] = OrderedDict()  # The size of each key's answer, oldest first
        self.answer_bytes = 0
        self.expired: OrderedDict[str, Timed] = OrderedDict()  # Oldest first
        self.bundles: dict[str, Timed] = {}
        self.commits = 0
        self.last_row = 0
        self.sound = True  # Whether all these rows were as they were written

    def put(self, key: str, head: Head) -> None:
        old = self.heads.get(key)
        if old is None or old.version != head.version:
            if old is not None:
                self.remove(key)
            self.expired.pop(key, None)
            self.users[head.version] += 1
            if head.version != NO_VERSION:
                self.owners.setdefault(owner_of(key), set()).add(key)
        elif old.answer_size:
            self.drop_answer(key)
        self.heads[key] = head
        if head.answer_size:
            self.answers[key] = head.answer_size
            self.answer_bytes += head.answer_size

    def remove(self, key: str) -> None:
        head = self.heads.pop(key)
        self.drop_answer(key)
        self.users[head.version] -= 1
        if not self.users[head.version]:
            del self.users[head.version]
        if head.version != NO_VERSION:
            owner = owner_of(key)
            self.owners[owner].remove(key)
            if not self.owners[owner]:
                del self.owners[owner]

    def drop_answer(self, key: str) -> None:
        self.answer_bytes -= self.answers.pop(key, 0)

    def new_row(self) -> int:
        self.last_row += 1
        return self.last_row


def read_contents(tables: Tables) -> Contents:
    contents = Contents()
    numbers = {table: tables.rows(table) for table in Table}
    contents.last_row = max(max(each, default=0) for each in numbers.values())

    def whole(table: Table) -> dict[int, bytes]:
        return tables.read(table, ((row, 0) for row in numbers[table]))

    progress = rows.parse_progress(tables.read(Table.PROGRESS, [(0, 0)]).get(0, b""))
    if progress is None and (contents.last_row or numbers[Table.PROGRESS] or not tables.is_sound()):
        raise LostContents("its count of sessions cannot be read")
    contents.commits, expected = progress or (0, 0)

    for row, value in whole(Table.EXPIRED).items():
        if timed := rows.parse_timed(Table.EXPIRED, row, value):
            contents.expired[timed[1].decode()] = timed[0]
    for row in numbers[Table.BUNDLES]:
        if timed := rows.parse_timed(Table.BUNDLES, row, tables.read(Table.BUNDLES, [(row, 0)]).get(row, b"")):
            contents.bundles[version_of(timed[1])] = timed[0]
    _read_heads(contents, whole(Table.HEADS), whole(Table.NAMES))
    if (missing := expected - len(contents.heads)) > 0:
        raise LostContents(f"the ids of {missing} of its {expected} sessions cannot be read")
    answered = set(numbers[Table.ANSWERS])
    for key in [key for key in contents.answers if contents.heads[key].row not in answered]:
        contents.drop_answer(key)

    kept = dict.fromkeys((Table.HEADS, Table.RECORDS, Table.NAMES), len(contents.heads))
    kept |= {
        Table.ANSWERS: len(contents.answers),
        Table.EXPIRED: len(contents.expired),
        Table.BUNDLES: len(contents.bundles),
    }
    contents.sound &= all(len(numbers[table]) == count for table, count in kept.items())
    return contents


def _read_heads(contents: Contents, values: dict[int, bytes], names: dict[int, bytes]) -> None:
    """Each key is written twice, so that a session is still known by name when either copy is damaged."""
    heads = [parsed for row, value in values.items() if (parsed := rows.parse_head(row, value))]
    named = {row: key for row, value in names.items() if (key := rows.parse_name(value)) is not None}
    contents.sound = named == {head.row: key for key, head in heads}
    doubted = set()
    for key, head in sorted(heads, key=lambda pair: pair[1].commit):
        if key in contents.heads:
            doubted.add(key)
        contents.put(key, head)
    for key in doubted | (set(named.values()) - contents.heads.keys()):
        contents.put(key, Head(0, UNKNOWN_VERSION, time.time() + TOMBSTONE_SECONDS))
        contents.sound = False
