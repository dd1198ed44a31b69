"""The state store: SQLite for one process, or Redis or Valkey for several. interface.py has the contract."""

import re
from pathlib import Path

from qlstm.sessions.limits import Limits
from qlstm.sessions.store.default_file import default_file
from qlstm.sessions.store.interface import (
    Bounds,
    Claim,
    Counts,
    Listed,
    MissingBundle,
    Record,
    Store,
    StoreUnavailable,
    Swept,
    UnusableStore,
    Write,
)

__all__ = [
    "Claim",
    "Counts",
    "Listed",
    "MissingBundle",
    "Record",
    "Store",
    "StoreUnavailable",
    "Swept",
    "UnusableStore",
    "Write",
    "is_url",
    "open_store",
]


def open_store(
    location: str | Path | None = None,
    *,
    folder: Path | None = None,
    max_answer_bytes: int = Limits.max_answer_bytes,
    max_expired: int = Limits.max_sessions,
) -> Store:
    """Opens a redis:// or rediss:// URL, or an SQLite file: by default the one that belongs to the model `folder`."""
    bounds = Bounds(max_answer_bytes, max_expired)
    if is_url(location):
        from qlstm.sessions.store.redis import RedisStore

        return RedisStore(str(location), bounds)
    from qlstm.sessions.store.sqlite import SqliteStore

    return SqliteStore(Path(location).expanduser() if location else default_file(folder or Path.cwd()), bounds)


def is_url(location: str | Path | None) -> bool:
    """Raises an error for a location that can only be a mistyped URL."""
    if not isinstance(location, str):
        return False
    if "://" not in location and re.fullmatch(r"rediss?:.*|[^/\\]+:\d+(/\d+)?", location):
        raise UnusableStore("--state looks like an address, but is no URL; expected redis://HOST:PORT, or a file")
    return "://" in location
