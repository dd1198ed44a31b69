"""Opening the SQLite file: private, written by one process, and of a format that we know."""

import os
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from qlstm.sessions.store.interface import UnusableStore

APPLICATION_ID = int.from_bytes(b"qlst")
FORMAT = 2
# A server that was just killed releases its lock within this time.
LOCK_WAIT_SECONDS = 1
_SMALLEST_DATABASE = 512
# This fails while another connection has the file open. The lock outlasts the transaction.
TAKE_LOCK = "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK"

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

# Reading a damaged file raises these. SQLite's message may quote bytes that are no text, and a size may be absurd.
READ_ERRORS = (sqlite3.Error, UnicodeDecodeError, MemoryError)


def connect(path: Path, schema: str) -> tuple[sqlite3.Connection, int]:
    """A connection without implicit transactions, and the format found: 0 for a new file, which gets the schema.

    The connection has the file to itself until `admit_readers`.
    """
    if sqlite3.sqlite_version_info < (3, 33):
        raise UnusableStore(f"this Python has SQLite {sqlite3.sqlite_version}; the state store needs 3.33 or later")
    create_private(path)
    if not may_be_database(path):
        raise _foreign(path)
    try:
        return _open(path, schema, shares_log=True)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_IOERR_SHM"):
            raise
    # The disk is full or cannot map files. The server can do without the log's shared index, which only backups need.
    return _open(path, schema, shares_log=False)


def may_be_database(path: Path) -> bool:
    """SQLite would take a file of one byte for an empty one, and overwrite it."""
    return path.is_file() and not 0 < path.stat().st_size < _SMALLEST_DATABASE


def admit_readers(connection: sqlite3.Connection) -> None:
    """Lets backups in. The connection keeps a shared lock, so no other server or restore gets the exclusive one."""
    connection.executescript("PRAGMA locking_mode = NORMAL; BEGIN IMMEDIATE; COMMIT")


def empty_log(connection: sqlite3.Connection) -> bool:
    """Moves the log into the file. False if a backup still reads the log, since commits must not wait for that."""
    connection.execute("PRAGMA busy_timeout = 0")
    try:
        return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
    finally:
        connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000}")


def format_of(connection: sqlite3.Connection) -> int | None:
    """0 for an empty database, and None for another program's."""
    application, found, pages = (
        connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version", "page_count")
    )
    if application == APPLICATION_ID:
        return int(found) or -1
    # A file with more than one page has held data, whatever its header says.
    is_used = application or found or pages > 1 or connection.execute("SELECT 1 FROM sqlite_master").fetchall()
    return None if is_used else 0


def create_private(path: Path) -> None:
    """Creates a file and its directories unless they exist, so that they outlast a power loss."""
    new = [each for each in (path, *path.parents) if not each.exists()]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # An existing file must not be opened here: closing it would drop every lock that this process has on it.
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    for each in new:
        sync_directory(each.parent)


def sync_directory(path: Path) -> None:
    if sys.platform != "win32":
        directory = os.open(path, os.O_RDONLY)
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
        f"the state file {path} is damaged: {cause}; put a backup in its place with `qlstm store restore`, or move it "
        "away to start without its sessions"
    )


def explain(error: Exception, path: Path) -> UnusableStore:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return _foreign(path)
    if name.startswith("SQLITE_BUSY"):
        return UnusableStore(
            f"another process uses the state file {path}; let a backup or restore finish, or stop the other server, "
            "give this one its own file with --state FILE, or let both share their sessions with --state redis://HOST"
        )
    if not isinstance(error, OSError) and is_damage(error):
        return damaged(path, error if name else "SQLite cannot read it")
    return UnusableStore(f"cannot open the state file {path}: {error}; repair that, or give --state another file")


def _open(path: Path, schema: str, *, shares_log: bool) -> tuple[sqlite3.Connection, int]:
    connection = sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        return connection, _prepare(connection, path, schema, shares_log)
    except BaseException:
        connection.close()
        raise


def _prepare(connection: sqlite3.Connection, path: Path, schema: str, shares_log: bool) -> int:
    # SQLite can admit readers later only if the connection first read the log without the exclusive lock.
    first_read = "PRAGMA locking_mode = NORMAL; PRAGMA user_version" if shares_log else ""
    connection.executescript(f"PRAGMA page_size = 8192; {first_read}; {TAKE_LOCK}")
    if (found := format_of(connection)) is None:
        raise _foreign(path)
    if not 0 <= found <= FORMAT:
        raise UnusableStore(
            f"the state file {path} has format {found}, but this qlstm reads formats up to {FORMAT}; "
            "run the release that wrote it, or give --state another file"
        )
    # SQLite gives a new log the permissions of its database, but a restored pair may have any.
    for file in (path, beside(path, "wal"), beside(path, "shm")):
        # Only its owner may change a file's mode. One who shares it through a group has chosen that.
        with suppress(FileNotFoundError, PermissionError):
            if file.stat().st_mode & 0o077:
                file.chmod(0o600)
    # SQLite takes no lock on a file that it cannot write, and says so only at the first write.
    connection.executescript(f"BEGIN; PRAGMA user_version = {found}; ROLLBACK" if found else schema)
    if shares_log and connection.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
        connection.executescript(f"{first_read}; PRAGMA journal_mode = WAL; {first_read}; {TAKE_LOCK}")
    connection.executescript(_SETTINGS)
    return found


def _foreign(path: Path) -> UnusableStore:
    return UnusableStore(
        f"{path} is not a qlstm state file, or its start is damaged, and it was left as it is; give --state the name "
        "of a new file"
    )
