"""Makes the SQLite file fit for use: upgrades an earlier format, and mends or refuses a damaged file."""

import logging
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from zlib import crc32

import numpy as np

from qlstm.sessions.store import sqlite_rows as rows
from qlstm.sessions.store.checksums import seal, unseal
from qlstm.sessions.store.interface import UnusableStore
from qlstm.sessions.store.sqlite_contents import Contents
from qlstm.sessions.store.sqlite_file import FORMAT, beside, create_private, damaged, empty_log
from qlstm.sessions.store.sqlite_reading import LostContents, read_contents
from qlstm.sessions.store.sqlite_rows import PAGE_HEADS, Name, Timed, Totals
from qlstm.sessions.store.sqlite_tables import SCHEMA, Change, Table, Tables, batches

log = logging.getLogger(__name__)

_SESSIONS_OF_FORMAT_1 = """
SELECT CAST(key AS TEXT), CAST(version AS TEXT), CAST(due AS REAL), CAST(data AS BLOB) FROM slots WHERE kind = 'session'
"""


class CommitCountFile:
    """A small file beside the store that holds the number of its latest synced commit. A clean stop removes it.

    SQLite takes damage in its log for a write that a crash cut short, and silently goes back to before it. This file
    shows that. It needs no sync: a power loss can only make it claim less.
    """

    def __init__(self, store: Path) -> None:
        self.path = beside(store, "latest")
        create_private(self.path)
        with suppress(PermissionError):
            shutil.copymode(store, self.path)
        self._file = self.path.open("r+b", buffering=0)
        self.commits = read_commit_count(store)

    def note(self, commits: int) -> None:
        with suppress(OSError):  # The commit stands all the same.
            self._file.seek(0)
            self._file.write(seal(commits.to_bytes(8, "little")))

    def close(self, *, remove: bool) -> None:
        self._file.close()
        if remove:
            self.path.unlink(missing_ok=True)


def read_commit_count(store: Path) -> int:
    """The store must have at least this many commits."""
    with suppress(FileNotFoundError):
        return int.from_bytes(unseal(beside(store, "latest").read_bytes()) or b"", "little")
    return 0


def recover(connection: sqlite3.Connection, path: Path, found_format: int, count_file: CommitCountFile) -> Contents:
    tables = Tables(connection)
    beside(path, "draft").unlink(missing_ok=True)  # A crash during `_replace` leaves this file behind.
    if found_format == 1:
        if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise damaged(path, "SQLite's own check fails, and format 1 has no checksums to mend it by")
        _replace(connection, path, _rows_of_format_1(connection))
        log.info("Upgraded the state file %s from format 1 to %d, which earlier releases cannot open", path, FORMAT)
    try:
        contents = read_contents(tables)
        if found_format == FORMAT and (missing := count_file.commits - contents.commits) > 0:
            raise UnusableStore(
                f"the state file {path} lacks its latest {missing} commits, so its log is "
                f"damaged or missing, or it is an older copy; to go on with older sessions, delete {count_file.path}"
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
        empty_log(connection)
    count_file.note(contents.commits)
    return contents


def _replace(connection: sqlite3.Connection, path: Path, changes: Iterable[Change]) -> None:
    """Builds a new file, and copies it over the store in one transaction. A crash leaves the old store or the new."""
    temporary = beside(path, "draft")
    try:
        with closing(_new_database(temporary)) as new:
            (page_size,) = connection.execute("PRAGMA page_size").fetchone()
            new.executescript(f"PRAGMA page_size = {page_size}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            new.executescript(f"PRAGMA temp_store = MEMORY; {SCHEMA}")
            tables = Tables(new)
            for batch in batches((change, len(change[2] or b"")) for change in changes):
                tables.apply(batch)
            new.backup(connection)
    finally:
        temporary.unlink(missing_ok=True)


def _new_database(path: Path) -> sqlite3.Connection:
    path.unlink(missing_ok=True)
    create_private(path)
    return sqlite3.connect(path, isolation_level=None)


def _rows_of_format_1(old: sqlite3.Connection) -> Iterator[Change]:
    contents = Contents()
    for batch in batches((session, len(session[3])) for session in old.execute(_SESSIONS_OF_FORMAT_1)):
        keys, versions, expires_at, data = zip(*batch, strict=True)
        edit = contents.plan(keys, versions, expires_at, data)
        contents.apply(edit)
        yield from edit.changes
    for key, due in old.execute("SELECT key, due FROM slots WHERE kind = 'expired' ORDER BY +due"):
        yield rows.put_timed(Table.EXPIRED, Timed(contents.new_row(), due), key.encode())
    for until, data in old.execute("SELECT kept_until, data FROM bundles JOIN bundle_files USING (version)"):
        yield rows.put_timed(Table.BUNDLES, Timed(contents.new_row(), until), data)
    yield rows.put_totals(Totals(0, len(contents.places)))


def _readable_rows(tables: Tables, contents: Contents) -> Iterator[Change]:
    """A block that cannot be read becomes an empty one. Its heads are kept, so its sessions count as damaged."""

    def value(table: Table, row: int) -> bytes:
        return tables.read(table, [(row, 0)]).get(row, b"")

    places, heads = sorted(contents.places.values()), contents.heads.copy()
    names = [Name(contents.keys[place] or "", contents.versions[place] or "") for place in places]
    heads["seal"][places] = rows.seals(heads[places], [crc32(name.encode()) for name in names])
    for page in sorted({place // PAGE_HEADS for place in places}):
        yield Table.HEADS, page, heads[page * PAGE_HEADS :][:PAGE_HEADS].tobytes()
    members: dict[int, list[int]] = defaultdict(list)
    for place, name, block in zip(places, names, heads["block"][places].tolist(), strict=True):
        members[block].append(place)
        yield from rows.put_name(place, name)
    for block, size in contents.blocks.sizes.items():
        yield Table.BLOCKS, block, value(Table.BLOCKS, block)
        yield rows.put_members(block, size, np.array(members[block], "<u4").tobytes())
    for answer in contents.answers.kept.values():
        yield from ((Table.ANSWERS, row, value(Table.ANSWERS, row)) for row in answer.rows)
    for row, (key, timed) in enumerate(contents.expired.items(), 1):
        yield rows.put_timed(Table.EXPIRED, Timed(row, timed.until), key.encode())
    for row, timed in enumerate(contents.bundles.values(), 1):
        yield Table.BUNDLES, row, value(Table.BUNDLES, timed.row)
    yield rows.put_totals(Totals(contents.commits, len(places)))
