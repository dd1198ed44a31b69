"""Backs up and restores the SQLite file. Both go through SQLite, so a log never meets a file that it is not for."""

import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qlstm.sessions.store import sqlite_blocks as blocks
from qlstm.sessions.store.checksums import checksum
from qlstm.sessions.store.interface import UnusableStore
from qlstm.sessions.store.sqlite_file import (
    FORMAT,
    LOCK_WAIT_SECONDS,
    READ_ERRORS,
    TAKE_LOCK,
    beside,
    create_private,
    format_of,
    is_damage,
    may_be_database,
    sync_directory,
)
from qlstm.sessions.store.sqlite_reading import LostContents, read_contents
from qlstm.sessions.store.sqlite_recovery import read_commit_count
from qlstm.sessions.store.sqlite_tables import Tables

_START_WAIT_SECONDS = 10  # A server admits no reader while it starts.
_SIDE_FILES = ("wal", "shm", "journal", "latest")


class Summary(NamedTuple):
    sessions: int
    damaged: int = 0

    def __str__(self) -> str:
        damaged = f" ({self.damaged} damaged)" if self.damaged else ""
        return f"{self.sessions} session{'' if self.sessions == 1 else 's'}{damaged}"


class Backup(NamedTuple):
    """A file that a server could start on. It cannot change while the connection is open."""

    path: Path
    connection: sqlite3.Connection
    summary: Summary


def back_up(store: Path, file: Path) -> Summary:
    """Writes the store as it is at one moment. The file appears only once it is whole, checked and synced."""
    for each in (file, *(beside(file, suffix) for suffix in _SIDE_FILES)):
        if each.exists():
            raise UnusableStore(f"{each} exists already; give the backup a new name")
    if not file.parent.is_dir():
        raise UnusableStore(f"{file.parent} is not a folder; put the backup in one that exists")
    temporary = beside(file, f"draft-{secrets.token_hex(4)}")
    try:
        with _explained(f"cannot back up {store}"):
            least_commits = read_commit_count(store)  # This is read first, since the server may go on committing.
            with _reading(store, "mode=rw") as source:
                _copy(source, temporary)
            with _reading(temporary, "immutable=1") as copy:
                summary = _check(copy, least_commits)
        temporary.rename(file)
        sync_directory(file.parent)
    finally:
        temporary.unlink(missing_ok=True)
    return summary


@contextmanager
def open_backup(file: Path) -> Iterator[Backup]:
    """Opens a backup or a plain copy of a store, with or without its log. It does not change the file."""
    has_log = any(beside(file, suffix).exists() for suffix in ("wal", "journal"))
    with _explained(f"cannot restore {file}"), _reading(file, "mode=ro" if has_log else "immutable=1") as connection:
        yield Backup(file, connection, _check(connection, read_commit_count(file)))


def restore(backup: Backup, store: Path) -> Path | None:
    """Replaces the store's contents in one transaction. Gives the file that keeps the former ones, if it had any."""
    if store.exists() and store.samefile(backup.path):
        raise _Refusal("it is the store itself")
    kept = beside(store, f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    try:
        _overwrite(store, backup.connection, kept)
    except READ_ERRORS as error:
        if _code(error) == "SQLITE_NOTADB":
            raise _not_a_store(store) from None
        if isinstance(error, MemoryError) or not is_damage(error):
            raise
        # SQLite cannot write to this file, so no server can start on it either.
        store.resolve().replace(kept)
        for suffix in _SIDE_FILES:
            with suppress(FileNotFoundError):
                beside(store, suffix).replace(beside(kept, suffix))
        _overwrite(store, backup.connection, kept)
    return kept if kept.exists() else None


class _Refusal(Exception):
    """Why nothing was changed."""


def _overwrite(store: Path, source: sqlite3.Connection, kept: Path) -> None:
    create_private(store.resolve())
    if not may_be_database(store):
        raise _not_a_store(store)
    with closing(sqlite3.connect(store, timeout=LOCK_WAIT_SECONDS, isolation_level=None)) as target:
        target.executescript(TAKE_LOCK)
        if (found := format_of(target)) is None:
            raise _not_a_store(store)
        if found:
            _copy(target, kept)
        # This ends the old log, and lets the file take the backup's size of page.
        target.executescript("PRAGMA fullfsync = ON; PRAGMA journal_mode = DELETE")
        source.backup(target)
        for suffix in ("latest", "shm"):
            beside(store, suffix).unlink(missing_ok=True)
    sync_directory(store.resolve().parent)


@contextmanager
def _reading(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    """A connection within one read transaction."""
    if not path.is_file():
        raise _Refusal("there is no such file")
    address = f"{path.resolve().as_uri()}?{mode}"
    with closing(sqlite3.connect(address, timeout=_START_WAIT_SECONDS, isolation_level=None, uri=True)) as connection:
        connection.executescript("PRAGMA cell_size_check = ON; BEGIN")
        if not (found := format_of(connection)):
            raise _Refusal("it is not a qlstm state file")
        if not 1 <= found <= FORMAT:
            raise _Refusal(f"it has format {found}, but this qlstm reads formats up to {FORMAT}")
        yield connection


def _copy(source: sqlite3.Connection, path: Path) -> None:
    """Copies the database to a private file that needs no log."""
    create_private(path)
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as target:
            target.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA fullfsync = ON")
            source.backup(target)
    except BaseException:
        path.unlink()
        raise


def _check(connection: sqlite3.Connection, least_commits: int) -> Summary:
    """Refuses what a server would refuse, and compares every session with its checksum."""
    if format_of(connection) == 1:
        if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise LostContents("SQLite's own check fails")
        return Summary(*connection.execute("SELECT count(*) FROM slots WHERE kind = 'session'").fetchone())
    contents = read_contents(tables := Tables(connection))
    if contents.commits < least_commits:
        raise LostContents(f"its log has lost the latest {least_commits - contents.commits} commits")
    heads = contents.heads_at([contents.places[key] for keys in contents.owners.values() for key in keys])
    expected = heads[["size", "checksum"]].tolist()
    found = blocks.read(tables, contents.blocks, heads)
    return Summary(
        len(heads), len(heads) - sum(expected[index] == (len(data), checksum(data)) for index, data in found)
    )


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        yield
    except LostContents as error:
        raise UnusableStore(f"{task}: it is damaged: {error}") from None
    except (_Refusal, *READ_ERRORS) as error:
        is_busy = _code(error).startswith("SQLITE_BUSY")
        cause = "another process has locked the store; stop its server first" if is_busy else str(error) or repr(error)
        raise UnusableStore(f"{task}: {cause}") from error


def _code(error: BaseException) -> str:
    return str(getattr(error, "sqlite_errorname", ""))


def _not_a_store(store: Path) -> _Refusal:
    return _Refusal(
        f"{store} is not a qlstm state file, or its start is damaged; check --state, or move that file away and "
        "restore again"
    )
