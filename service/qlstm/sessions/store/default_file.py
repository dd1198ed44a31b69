"""Which file in the user's state directory keeps the sessions of a model folder.

A register in that directory lists each file's folder. A hidden marker in the folder names the file, and moves with the
folder. A copy of the folder has the marker too, so the register also lists the marker's inode and time, which a copy
does not keep.
"""

import logging
import os
import re
import secrets
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path

from qlstm.sessions.store.interface import UnusableStore
from qlstm.sessions.store.sqlite_file import create_private

log = logging.getLogger(__name__)

_MARKER = Path(".qlstm/store")
_EARLIER_FILE = "state.db"  # Earlier releases used this file for every folder.
_ADOPTION = (
    "The model folder %s adopts the sessions in %s, which all folders used to share; other folders start with none"
)
_REGISTER = "CREATE TABLE IF NOT EXISTS folders (file TEXT PRIMARY KEY, path BLOB, inode TEXT, modified INTEGER)"


class _Folder(NamedTuple):
    """Where a folder is, with the inode and time of its marker, or its own if it has none."""

    path: bytes
    inode: str
    modified: int


def default_file(folder: Path, *, assign: bool = True) -> Path:
    """Without `assign`, this only says which file the folder would get."""
    if not folder.is_dir():
        raise UnusableStore(f"{folder} is not a folder; name the folder that holds your bundles")
    directory, folder = user_state_path("qlstm", appauthor=False), folder.resolve()
    register = directory / "folders.db"
    try:
        create_private(register)
        with closing(sqlite3.connect(register, isolation_level=None)) as database, database:
            database.execute("BEGIN EXCLUSIVE")
            database.execute(_REGISTER)
            known = {file: _Folder(*rest) for file, *rest in database.execute("SELECT * FROM folders")}
            file = _own_file(folder, known, directory) or _new_file(known, directory)
            if not assign:
                return directory / file
            if file == _EARLIER_FILE and file not in known:
                log.warning(_ADOPTION, folder, directory / file)
            _mark(folder, file)
            database.execute("UPDATE folders SET path = x'' WHERE path = ?", (bytes(folder),))
            database.execute("REPLACE INTO folders VALUES (?, ?, ?, ?)", (file, *_describe(folder)))
    except (OSError, sqlite3.Error) as error:
        raise UnusableStore(f"cannot use {register}: {error}; repair that, or name a file with --state") from error
    return directory / file


def _own_file(folder: Path, known: dict[str, _Folder], directory: Path) -> str | None:
    here, marked = _describe(folder), _marked(folder)
    for file, last in known.items():
        if marked in (file, None) and last[1:] == here[1:] and not _is_still_there(last, here):
            return file
    if marked in known:
        # A move to another file system keeps the time but not the inode, and leaves nothing behind.
        last = known[marked]
        if last.modified == here.modified and _marked(_path(last)) != marked:
            return marked
    elif marked and marked != _EARLIER_FILE and (directory / marked).exists():
        return marked  # The register was lost.
    return next((file for file, last in known.items() if last.path == here.path), None)


def _is_still_there(last: _Folder, here: _Folder) -> bool:
    """Whether the folder is also where it was, as after a copy made of hard links."""
    there = _path(last)
    return last.path != here.path and there.is_dir() and _describe(there)[1:] == last[1:]


def _new_file(known: dict[str, _Folder], directory: Path) -> str:
    if _EARLIER_FILE in known or not (directory / _EARLIER_FILE).exists():
        return f"state-{secrets.token_hex(8)}.db"
    return _EARLIER_FILE


def _path(folder: _Folder) -> Path:
    return Path(os.fsdecode(folder.path) or os.devnull)


def _describe(folder: Path) -> _Folder:
    status = (folder / _MARKER if _marked(folder) else folder).stat()
    return _Folder(bytes(folder), str(status.st_ino), status.st_mtime_ns)


def _marked(folder: Path) -> str | None:
    with suppress(OSError, UnicodeError):
        if re.fullmatch(r"state(-[0-9a-f]{16})?\.db", name := (folder / _MARKER).read_text().strip()):
            return name
    return None


def _mark(folder: Path, file: str) -> None:
    if _marked(folder) == file:
        return
    marker = folder / _MARKER
    with suppress(OSError):  # A read-only folder is known by its path, or by its own inode and time.
        marker.parent.mkdir(exist_ok=True)
        for path, text in ((marker.with_name(".gitignore"), "*"), (marker, file)):
            path.unlink(missing_ok=True)  # It may be a link to another folder's.
            path.write_text(text + "\n")
        # The time is a whole minute in the past, which every file system can store and no fresh copy has.
        os.utime(marker, (time.time() // 60 * 60 - 60,) * 2)
