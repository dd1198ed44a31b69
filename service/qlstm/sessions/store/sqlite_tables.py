"""The tables of the SQLite file. Each maps a row number to bytes, and has no index that could disagree with it.

Python gives up the GIL for each statement and each row of a result, and then waits for it behind the event loop. So
the changes to all tables go in by the thousand in one statement, and rows come out gathered into one.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import TypeVar

from qlstm.sessions.store.sqlite_file import APPLICATION_ID, FORMAT, READ_ERRORS, empty_log, is_damage

_STATEMENT_ROWS = 2048
_STATEMENT_BYTES = 4 << 20

T = TypeVar("T")


class Table(IntEnum):
    """A session is a record, which holds its state, and a small head, which says where the record is."""

    HEADS = 0  # The heads of several sessions in each row
    BLOCKS = 1  # The records of one commit, side by side
    MEMBERS = 2  # The heads that a block was written for, which shows when a head is out of date
    NAMES = 3  # The key and model version that belong to the head of the same number
    SPARE_NAMES = 4  # A second copy, so that a damaged session is still known by name
    ANSWERS = 5  # Parts of the answers that are kept for retries
    EXPIRED = 6  # The key of an expired session, and until when it is remembered
    BUNDLES = 7  # A model version's file
    PROGRESS = 8  # The number of commits and of heads, which shows when rows are missing


# A table, a row number, and the row's new value or None to delete it
Change = tuple[int, int, bytes | memoryview | None]

_DEFINITIONS = [f"CREATE TABLE {table.name.lower()} (id INTEGER PRIMARY KEY, value BLOB)" for table in Table]
SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
VACUUM;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
{";".join(_DEFINITIONS)};
COMMIT;
"""
_TRIGGERS = """
CREATE TEMP TRIGGER put_{name} INSTEAD OF INSERT ON changes WHEN new.target = {number} AND new.value NOT NULL BEGIN
    INSERT INTO {name} VALUES (new.id, new.value) ON CONFLICT (id) DO UPDATE SET value = excluded.value;
END;
CREATE TEMP TRIGGER drop_{name} INSTEAD OF INSERT ON changes WHEN new.target = {number} AND new.value IS NULL BEGIN
    DELETE FROM {name} WHERE id = new.id;
END;
"""
_READ = """
SELECT json_group_array(json_array(id, length(bytes))), CAST(group_concat(bytes, '') AS BLOB)
FROM (SELECT id, CAST(value AS BLOB) AS bytes FROM {name} WHERE id IN (SELECT value FROM json_each(?)))
WHERE bytes NOT NULL
"""


class Tables:
    def __init__(self, connection: sqlite3.Connection, *, checked: bool = False) -> None:
        """Once the file's structure is `checked`, a MemoryError means that the host lacks memory, and not damage."""
        self._db = connection
        self._read_errors = tuple(each for each in READ_ERRORS if not (checked and each is MemoryError))
        self._writable = False

    def apply(self, changes: Sequence[Change]) -> None:
        """Makes the changes in order, as one transaction."""
        if not self._writable:
            triggers = "".join(_TRIGGERS.format(name=table.name.lower(), number=table.value) for table in Table)
            self._db.executescript(f"CREATE TEMP VIEW changes (target, id, value) AS SELECT 0, 0, 0; {triggers}")
            self._writable = True
        size = sum(map(len, filter(None, map(itemgetter(2), changes))))
        is_small = 0 < len(changes) <= _STATEMENT_ROWS and size <= _STATEMENT_BYTES
        parts = [changes] if is_small else list(batches((change, len(change[2] or b"")) for change in changes))
        with self._db:
            if not is_small:  # A lone statement is a transaction already.
                self._db.execute("BEGIN")
            for part in parts:
                table, row, value = part[0]
                if value is not None and len(value) > _STATEMENT_BYTES:  # It is alone in its part.
                    self._put_long(Table(table).name.lower(), row, value)
                    continue
                # Rows of NULL pad it to a power of two, so that few statements are ever compiled.
                height = 1 << (len(part) - 1).bit_length()
                self._db.execute(_insert(height), [*chain.from_iterable(part), *[None] * (3 * (height - len(part)))])

    def read(self, table: Table, sizes: Iterable[tuple[int, int]]) -> dict[int, bytes]:
        """Reads rows, each given with its expected size. It leaves out those that cannot be read."""
        found: dict[int, bytes] = {}
        for rows in batches(sizes):
            if not self._gather(table, rows, found):
                for row in rows:
                    self._gather(table, [row], found)
        return found

    def rows(self, table: Table) -> list[int]:
        """The table's row numbers, as far as they can be read."""
        found = []
        try:
            for (row,) in self._db.execute(f"SELECT rowid FROM {table.name.lower()}"):
                found.append(row)
        except self._read_errors as error:
            if not is_damage(error):
                raise
        return found

    def is_sound(self) -> bool:
        """Whether SQLite's own structure is whole, so that writing does no further harm. This reads every page."""
        with suppress(*READ_ERRORS):
            definitions = [sql for (sql,) in self._db.execute("SELECT sql FROM sqlite_master")]
            return definitions == _DEFINITIONS and self._db.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
        return False

    def give_back_space(self, most_pages: int, wanted_bytes: int = 0) -> None:
        """Shrinks the file, unless the next writes would soon use its free pages."""
        query = "SELECT * FROM pragma_freelist_count, pragma_page_count, pragma_page_size"
        free, total, page_bytes = self._db.execute(query).fetchone()
        if free > 64 + total // 8 + wanted_bytes // page_bytes:
            self._db.executescript(f"PRAGMA incremental_vacuum({most_pages})")
            empty_log(self._db)

    def _put_long(self, table: str, row: int, value: bytes | memoryview) -> None:
        """A statement would copy the value several times in memory."""
        self._db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, zeroblob(?))", (row, len(value)))
        with self._db.blobopen(table, "value", row) as blob:
            blob.write(value)

    def _gather(self, table: Table, rows: list[int], found: dict[int, bytes]) -> bool:
        try:
            sizes, data = self._db.execute(_READ.format(name=table.name.lower()), (json.dumps(rows),)).fetchone()
        except self._read_errors as error:
            if not is_damage(error):
                raise
            return False
        data, end = data or b"", 0
        for row, size in json.loads(sizes):
            end += size
            found[row] = data[end - size : end]
        return True


def batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Groups items, each given with its size in bytes, into as much as one statement should carry."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        if batch and (total + size > _STATEMENT_BYTES or len(batch) == _STATEMENT_ROWS):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


@cache
def _insert(height: int) -> str:
    return "INSERT INTO changes VALUES " + ",".join(["(?,?,?)"] * height)
