"""Makes the SQLite file fit for use: upgrades an earlier format, and mends or refuses a damaged file."""

import logging
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from qlstm.sessions.durability.store import sqlite_rows as rows
from qlstm.sessions.durability.store.checksums import checksum, seal, unseal
from qlstm.sessions.durability.store.interface import UnusableStore
from qlstm.sessions.durability.store.sqlite_contents import Contents, LostContents, read_contents
from qlstm.sessions.durability.store.sqlite_file import FORMAT, beside, create_private, damaged
from qlstm.sessions.durability.store.sqlite_rows import Head, Progress, Timed
from qlstm.sessions.durability.store.sqlite_tables import SCHEMA, Change, Table, Tables, batches

log = logging.getLogger(__name__)

_SESSIONS_OF_FORMAT_1 = """
SELECT CAST(key AS TEXT), CAST(version AS TEXT), CAST(due AS REAL), CAST(data AS BLOB) FROM slots WHERE kind = 'session'
"""


class Witness:
    """A small file beside the store with the number of its latest synced commit, which is there until a clean stop.

    SQLite takes damage in its log for a write that a crash cut short, and silently goes back to before it. This file
    shows that. It needs no sync: a power loss can only make it claim less.
    """

    def __init__(self, store: Path) -> None:
        self.path = beside(store, "latest")
        create_private(self.path)
        with suppress(PermissionError):
            shutil.copymode(store, self.path)
        self._file = self.path.open("r+b", buffering=0)
        self.commits = int.from_bytes(unseal(self._file.read(64)) or b"", "little")

    def note(self, commits: int) -> None:
        with suppress(OSError):  # The commit stands all the same.
            self._file.seek(0)
            self._file.write(seal(commits.to_bytes(8, "little")))

    def close(self, *, remove: bool) -> None:
        self._file.close()
        if remove:
            self.path.unlink(missing_ok=True)


def recover(connection: sqlite3.Connection, path: Path, found_format: int, witness: Witness) -> Contents:
    tables = Tables(connection)
    beside(path, "draft").unlink(missing_ok=True)  # That a crash left
    if found_format == 1:
        if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise damaged(path, "SQLite's own check fails, and format 1 has no checksums to mend it by")
        _replace(connection, path, _rows_of_format_1(connection))
        log.info("Upgraded the state file %s from format 1 to %d, which earlier releases cannot open", path, FORMAT)
    try:
        contents = read_contents(tables)
        if found_format == FORMAT and contents.commits < witness.commits:
            raise UnusableStore(
                f"the state file {path} lacks its latest {witness.commits - contents.commits} commits, so its log is "
                f"damaged or missing, or it is an older copy; to go on with older sessions, delete {witness.path}"
            )
        if not (contents.sound and tables.is_sound()):
            with closing(_new_database(copy := beside(path, "damaged"))) as original:
                connection.backup(original)
            _replace(connection, path, _readable_rows(tables, contents))
            contents = read_contents(tables)
            log.warning("Rebuilt the damaged state file %s, and kept the original as %s; check its disk", path, copy)
    except LostContents as lost:
        raise damaged(path, lost) from None
    # A server that was killed may have left a commit that is not synced yet, and a retry could be answered from it.
    with suppress(sqlite3.OperationalError):  # A full disk stops the copying, which comes after that sync.
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    witness.note(contents.commits)
    return contents


def _replace(connection: sqlite3.Connection, path: Path, changes: Iterable[Change]) -> None:
    """Builds a new file, and copies it over the store in one transaction. A crash leaves the old store or the new."""
    draft = beside(path, "draft")
    try:
        with closing(_new_database(draft)) as new:
            (page_size,) = connection.execute("PRAGMA page_size").fetchone()
            new.executescript(f"PRAGMA page_size = {page_size}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            new.executescript(f"PRAGMA temp_store = MEMORY; {SCHEMA}")
            tables = Tables(new)
            for batch in batches((change, len(change[2] or b"")) for change in changes):
                tables.apply(batch)
            new.backup(connection)
    finally:
        draft.unlink(missing_ok=True)


def _new_database(path: Path) -> sqlite3.Connection:
    path.unlink(missing_ok=True)
    create_private(path)
    return sqlite3.connect(path, isolation_level=None)


def _rows_of_format_1(old: sqlite3.Connection) -> Iterator[Change]:
    numbers, heads = count(1), 0
    for key, version, due, data in old.execute(_SESSIONS_OF_FORMAT_1):
        head = Head(next(numbers), version, due, len(data), checksum(data))
        yield from (rows.put_head(key, head), rows.put_name(key, head.row), (Table.RECORDS, head.row, data))
        heads += 1
    for key, due in old.execute("SELECT key, due FROM slots WHERE kind = 'expired' ORDER BY +due"):
        yield rows.put_timed(Table.EXPIRED, Timed(next(numbers), due), key.encode())
    for until, data in old.execute("SELECT kept_until, data FROM bundles JOIN bundle_files USING (version)"):
        yield rows.put_timed(Table.BUNDLES, Timed(next(numbers), until), data)
    yield rows.put_progress(Progress(0, heads))


def _readable_rows(tables: Tables, contents: Contents) -> Iterator[Change]:
    """A record that cannot be read becomes an empty one. Its head is kept, so it stays a damaged session."""
    numbers = count(1)

    def value(table: Table, row: int) -> bytes:
        return tables.read(table, [(row, 0)]).get(row, b"")

    for (key, head), row in zip(contents.heads.items(), numbers, strict=False):
        yield from (rows.put_head(key, head._replace(row=row)), rows.put_name(key, row))
        yield Table.RECORDS, row, value(Table.RECORDS, head.row)
        if key in contents.answers:
            yield Table.ANSWERS, row, value(Table.ANSWERS, head.row)
    for key, timed in contents.expired.items():
        yield rows.put_timed(Table.EXPIRED, Timed(next(numbers), timed.until), key.encode())
    for timed in contents.bundles.values():
        yield Table.BUNDLES, next(numbers), value(Table.BUNDLES, timed.row)
    yield rows.put_progress(Progress(contents.commits, len(contents.heads)))
