"""The store of a single server: one SQLite file.

Python gives up the GIL for each statement and each row of a result, and then waits for it behind the event loop. So
rows go in by the thousand in one statement, and come out gathered into one row.
"""

import json
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from threading import Lock
from typing import Any

from qlstm.sessions.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    NO_VERSION,
    SWEEP_KEYS,
    TOMBSTONE_SECONDS,
    Claim,
    Counts,
    MissingBundle,
    Record,
    Store,
    StoreUnavailable,
    Swept,
    Write,
)
from qlstm.sessions.store.sqlite_file import connect

_STATEMENT_ROWS = 1024

# ROWS stands for a list of values, whose columns SQLite calls column1, column2 and so on.
_WRITE = """
UPDATE slots SET kind = 'session', version = column3, due = column4, data = column5
FROM (ROWS) WHERE key = column1 AND epoch = column2
"""
_FENCED = """
SELECT json_group_array(column1) FROM (ROWS) LEFT JOIN slots ON key = column1 AND epoch = column2
WHERE column1 NOT NULL AND key IS NULL
"""
_DELETE = (
    "DELETE FROM slots WHERE rowid IN (SELECT slots.rowid FROM (ROWS) JOIN slots ON key = column1 AND epoch = column2)"
)
_CLAIM = f"""
INSERT INTO slots (key, epoch, due) SELECT column1, column2, column3 + {CLAIM_SECONDS}
FROM (ROWS) WHERE column1 NOT NULL
ON CONFLICT (key) DO UPDATE SET epoch = excluded.epoch, due = iif(kind = 'session', due, max(due, excluded.due))
"""
_READ = """
SELECT json_group_array(json_array(key, kind, version, min(due, 1e300), length(data))),
    CAST(group_concat(data, '') AS BLOB)
FROM (ROWS) JOIN slots ON key = column1 WHERE kind != 'vacant'
"""
_EXPIRE = f"""
UPDATE slots SET kind = 'expired', version = '', data = x'', epoch = column2, due = column3 + {TOMBSTONE_SECONDS}
FROM (ROWS) WHERE key = column1
"""
_DUE = f"SELECT key, iif(version = '', '', kind) AS kind FROM slots WHERE due <= ? ORDER BY due LIMIT {SWEEP_KEYS}"
_DROP_BUNDLES = "DELETE FROM bundles WHERE kept_until <= ? AND version NOT IN (SELECT version FROM tally)"
_COUNTS = """
SELECT total(iif(kind = 'session' AND version != '', slots, 0)), total(iif(kind = 'expired', slots, 0)),
    (SELECT count(*) FROM bundles)
FROM tally
"""


class SqliteStore(Store):
    shared = False

    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._db = connect(path)
        self._lock = Lock()
        # Nobody else can change the file, so these need no query.
        with self._turn():
            (self._epoch,) = self._db.execute("SELECT latest FROM epoch").fetchone()
            self._bundles = self._stored_bundles()

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        now = time.time() if now is None else now
        with self._transaction():
            epoch = self._epoch = self._epoch + 1
            self._db.execute("UPDATE epoch SET latest = ?", (epoch,))
            rows = [(key, epoch, now) for key in keys]
            vacant, expired = Claim(epoch, None, False), Claim(epoch, None, True)
            claims, overdue = {}, []
            for key, kind, record in self._read(rows):
                if kind == "session" and (record.expires_at > now or record.version == NO_VERSION):
                    claims[key] = Claim(epoch, record, False)
                    continue
                claims[key] = expired
                if kind == "session":
                    overdue.append((key, epoch, now))
            self._run(_EXPIRE, overdue)
            self._run(_CLAIM, rows)
        return [claims.get(key, vacant) for key in keys]

    def commit(
        self,
        writes: Sequence[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        if len(set(map(itemgetter(0), writes))) < len(writes):
            writes = list({write[:2]: write for write in writes}.values())
        # A lone statement is a transaction already.
        with self._transaction() if deletes or len(writes) > _STATEMENT_ROWS else self._turn():
            if missing := set(map(itemgetter(2), writes)) - self._bundles - {NO_VERSION}:
                raise MissingBundle(min(missing))
            compared = [*deletes, *checks]
            if sum(cursor.rowcount for cursor in self._run(_WRITE, writes)) < len(writes):
                compared += [write[:2] for write in writes]
            fenced = {key for cursor in self._run(_FENCED, compared) for key in json.loads(cursor.fetchone()[0])}
            self._run(_DELETE, deletes)
        return fenced

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        until = (time.time() if now is None else now) + BUNDLE_SECONDS
        with self._transaction():
            self._db.execute(
                "INSERT INTO bundles VALUES (?, ?) "
                "ON CONFLICT (version) DO UPDATE SET kept_until = max(kept_until, excluded.kept_until)",
                (version, until),
            )
            self._db.execute("INSERT OR IGNORE INTO bundle_files VALUES (?, ?)", (version, data))
            self._db.commit()
            self._bundles.add(version)

    def get_bundle(self, version: str) -> bytes | None:
        with self._turn():
            row = self._db.execute("SELECT data FROM bundle_files WHERE version = ?", (version,)).fetchone()
        return row[0] if row else None

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        now = time.time() if now is None else now
        with self._transaction():
            gathered = self._db.execute(f"SELECT json_group_array(json_array(key, kind)) FROM ({_DUE})", (now,))
            due = json.loads(gathered.fetchone()[0])
            expired = [key for key, kind in due if kind == "session"]
            self._db.execute(
                f"DELETE FROM slots WHERE key IN (SELECT key FROM ({_DUE}) WHERE kind != 'session')", (now,)
            )
            self._run(_EXPIRE, [(key, None, now) for key in expired])
            self._run(
                "UPDATE bundles SET kept_until = max(kept_until, column2) FROM (ROWS) WHERE version = column1",
                [(version, now + BUNDLE_SECONDS) for version in keep],
            )
            self._db.execute("DELETE FROM tally WHERE slots = 0")
            self._db.execute(_DROP_BUNDLES, (now,))
            left = self._stored_bundles()
            self._db.commit()
            self._bundles = left
        return Swept(expired, len(due) == SWEEP_KEYS)

    def counts(self) -> Counts:
        with self._turn():
            return Counts(*map(int, self._db.execute(_COUNTS).fetchone()))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise StoreUnavailable(f"the state store failed: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._turn(), self._db:
            self._db.execute("BEGIN")
            yield

    def _run(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[sqlite3.Cursor]:
        """Runs a statement over all the rows. Rows of NULL pad it to a power of two, so that few are ever compiled."""
        cursors = []
        for start in range(0, len(rows), _STATEMENT_ROWS):
            part = rows[start : start + _STATEMENT_ROWS]
            height, width = 1 << (len(part) - 1).bit_length(), len(part[0])
            values = [*chain.from_iterable(part), *[None] * ((height - len(part)) * width)]
            cursors.append(self._db.execute(_with_rows(statement, height, width), values))
        return cursors

    def _read(self, rows: Sequence[tuple[Any, ...]]) -> Iterator[tuple[str, str, Record]]:
        for cursor in self._run(_READ, rows):
            slots, data = cursor.fetchone()
            data, end = data or b"", 0
            for key, kind, version, due, size in json.loads(slots):
                end += size
                yield key, kind, Record(version, due, data[end - size : end])

    def _stored_bundles(self) -> set[str]:
        return {version for (version,) in self._db.execute("SELECT version FROM bundles")}


@cache
def _with_rows(statement: str, height: int, width: int) -> str:
    row = f"({','.join('?' * width)})"
    return statement.strip().replace("ROWS", "VALUES " + ",".join([row] * height))
