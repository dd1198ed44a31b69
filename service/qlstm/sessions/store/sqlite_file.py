"""Opening the SQLite file: private, locked to one process, and of a format that we know."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from qlstm.sessions.store.interface import UnusableStore

APPLICATION_ID = int.from_bytes(b"qlst")
FORMAT = 1
# Long enough for a server that was just killed to let go.
_LOCK_WAIT_SECONDS = 1
_SMALLEST_DATABASE = 512

# A slot is a key that was claimed. Its kind is 'vacant', 'session' or 'expired', and at `due` it moves on.
# The tally lets counts and the search for unused bundles do without a scan.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE epoch (latest INTEGER NOT NULL);
INSERT INTO epoch VALUES (0);
CREATE TABLE bundles (version TEXT PRIMARY KEY, kept_until REAL NOT NULL);
CREATE TABLE bundle_files (version TEXT PRIMARY KEY REFERENCES bundles ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE slots (
    key TEXT NOT NULL UNIQUE, epoch INTEGER, due REAL NOT NULL, kind TEXT NOT NULL DEFAULT 'vacant',
    version TEXT NOT NULL DEFAULT '', data BLOB NOT NULL DEFAULT x''
);
CREATE INDEX slots_by_due ON slots (due);
CREATE TABLE tally (kind TEXT, version TEXT, slots INTEGER NOT NULL, PRIMARY KEY (kind, version)) WITHOUT ROWID;
CREATE TRIGGER tally_change AFTER UPDATE OF kind, version ON slots
WHEN old.kind != new.kind OR old.version != new.version BEGIN
    UPDATE tally SET slots = slots - 1 WHERE kind = old.kind AND version = old.version;
    INSERT INTO tally SELECT new.kind, new.version, 1 WHERE new.kind != 'vacant'
    ON CONFLICT (kind, version) DO UPDATE SET slots = slots + 1;
END;
CREATE TRIGGER tally_delete AFTER DELETE ON slots BEGIN
    UPDATE tally SET slots = slots - 1 WHERE kind = old.kind AND version = old.version;
END;
COMMIT;
"""

# NORMAL hands each commit to the operating system, so it outlives the process. Power loss can cost the last commits.
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 67108864;
PRAGMA cache_size = -32768;
PRAGMA temp_store = MEMORY;
PRAGMA foreign_keys = ON;
"""


def connect(path: Path) -> sqlite3.Connection:
    """A connection without implicit transactions, which holds the file's lock until it closes."""
    if sqlite3.sqlite_version_info < (3, 33):
        raise UnusableStore(f"this Python has SQLite {sqlite3.sqlite_version}; the state store needs 3.33 or later")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # An existing file must not be opened here: closing it would drop every lock that this process has on it.
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
        # SQLite would take a file of one byte for an empty one, and overwrite it.
        if not path.is_file() or 0 < path.stat().st_size < _SMALLEST_DATABASE:
            raise _foreign(path)
        connection = sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            _prepare(connection, path)
        except BaseException:
            connection.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise _explain(error, path) from error
    return connection


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 8192; BEGIN EXCLUSIVE")
    application, found, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    connection.rollback()
    empty = not (application or found or tables)
    if not empty and application != APPLICATION_ID:
        raise _foreign(path)
    if not empty and found != FORMAT:
        raise UnusableStore(
            f"the state file {path} has format {found}, but this qlstm reads format {FORMAT}; "
            "run the release that wrote it, or give --state another file"
        )
    # SQLite gives a new log the permissions of its database, but a restored pair may have any.
    for file in (path, Path(f"{path.resolve()}-wal")):
        if file.exists() and file.stat().st_mode & 0o077:
            file.chmod(0o600)
    connection.executescript(_SETTINGS + (_SCHEMA if empty else ""))


def _foreign(path: Path) -> UnusableStore:
    return UnusableStore(
        f"{path} is not a qlstm state file, and was left as it is; give --state the name of a new file"
    )


def _explain(error: Exception, path: Path) -> UnusableStore:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return _foreign(path)
    if name.startswith("SQLITE_BUSY"):
        return UnusableStore(
            f"another process uses the state file {path}; stop it, give this server its own file with --state FILE, "
            "or let both share their sessions with --state redis://HOST"
        )
    return UnusableStore(f"cannot open the state file {path}: {error}; repair that, or give --state another file")
