"""Opening the SQLite file: private, locked to one process, and of a format that we know."""

import os
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from qlstm.sessions.durability.store.interface import UnusableStore

APPLICATION_ID = int.from_bytes(b"qlst")
FORMAT = 2
# Long enough for a server that was just killed to let go.
_LOCK_WAIT_SECONDS = 1
_SMALLEST_DATABASE = 512

# FULL syncs the log at each commit. On macOS only fullfsync reaches the disk itself. Some builds of SQLite zero every
# page that they free, which would write each checkpoint once more.
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
PRAGMA journal_size_limit = 67108864;
PRAGMA cache_size = -32768;
PRAGMA temp_store = MEMORY;
"""

# What reading a damaged file raises. SQLite's message may quote bytes that are no text, and a size may be absurd.
READ_ERRORS = (sqlite3.Error, UnicodeDecodeError, MemoryError)


def connect(path: Path, schema: str) -> tuple[sqlite3.Connection, int]:
    """A connection without implicit transactions, which holds the file's lock until it closes, and the format found.

    That is 0 for a new file, which gets the schema.
    """
    if sqlite3.sqlite_version_info < (3, 33):
        raise UnusableStore(f"this Python has SQLite {sqlite3.sqlite_version}; the state store needs 3.33 or later")
    create_private(path)
    # SQLite would take a file of one byte for an empty one, and overwrite it.
    if not path.is_file() or 0 < path.stat().st_size < _SMALLEST_DATABASE:
        raise _foreign(path)
    connection = sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        return connection, _prepare(connection, path, schema)
    except BaseException:
        connection.close()
        raise


def create_private(path: Path) -> None:
    """Creates a file and its directories unless they exist, so that they outlast a power loss."""
    new = [each for each in (path, *path.parents) if not each.exists()]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # An existing file must not be opened here: closing it would drop every lock that this process has on it.
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    if sys.platform != "win32":
        for each in new:
            directory = os.open(each.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)


def beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}-{suffix}")


def is_damage(error: BaseException) -> bool:
    """Whether one of READ_ERRORS comes from the file's content, rather than from the disk or the system."""
    name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_ERROR", "SQLITE_TOOBIG"))


def damaged(path: Path | str, cause: object) -> UnusableStore:
    return UnusableStore(
        f"the state file {path} is damaged: {cause}; restore it from a backup, or move it away to start without its "
        "sessions"
    )


def explain(error: Exception, path: Path) -> UnusableStore:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return _foreign(path)
    if name.startswith("SQLITE_BUSY"):
        return UnusableStore(
            f"another process uses the state file {path}; stop it, give this server its own file with --state FILE, "
            "or let both share their sessions with --state redis://HOST"
        )
    if not isinstance(error, OSError) and is_damage(error):
        return damaged(path, error if name else "SQLite cannot read it")
    return UnusableStore(f"cannot open the state file {path}: {error}; repair that, or give --state another file")


def _prepare(connection: sqlite3.Connection, path: Path, schema: str) -> int:
    connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 8192; BEGIN EXCLUSIVE")
    application, found, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    connection.rollback()
    # A file with more pages than its first has held something, whatever that page says.
    empty = not (application or found or tables) and connection.execute("PRAGMA page_count").fetchone()[0] <= 1
    if not empty and application != APPLICATION_ID:
        raise _foreign(path)
    if not empty and not 1 <= found <= FORMAT:
        raise UnusableStore(
            f"the state file {path} has format {found}, but this qlstm reads formats up to {FORMAT}; "
            "run the release that wrote it, or give --state another file"
        )
    # SQLite gives a new log the permissions of its database, but a restored pair may have any.
    for file in (path, beside(path, "wal")):
        # Only its owner may change a file's mode. One who shares it through a group has chosen that.
        with suppress(FileNotFoundError, PermissionError):
            if file.stat().st_mode & 0o077:
                file.chmod(0o600)
    connection.executescript((schema if empty else "") + _SETTINGS)
    return int(found)


def _foreign(path: Path) -> UnusableStore:
    return UnusableStore(
        f"{path} is not a qlstm state file, or its start is damaged, and it was left as it is; give --state the name "
        "of a new file"
    )
