"""The state store: SQLite for one process, or Redis or Valkey for several. interface.py has the contract."""

import re
from pathlib import Path

from platformdirs import user_state_path

from qlstm.sessions.store.interface import (
    Claim,
    Counts,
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
    "MissingBundle",
    "Record",
    "Store",
    "StoreUnavailable",
    "Swept",
    "UnusableStore",
    "Write",
    "default_location",
    "open_store",
]


def default_location() -> Path:
    return user_state_path("qlstm", appauthor=False) / "state.db"


def open_store(location: str | Path | None = None) -> Store:
    """Opens a redis:// or rediss:// URL, or an SQLite file: by default the one in the user's state directory."""
    if isinstance(location, str) and "://" in location:
        from qlstm.sessions.store.redis import RedisStore

        return RedisStore(location)
    if isinstance(location, str) and re.fullmatch(r"rediss?:.*|[^/\\]+:\d+(/\d+)?", location):
        raise UnusableStore("--state looks like an address, but is no URL; expected redis://HOST:PORT, or a file")
    from qlstm.sessions.store.sqlite import SqliteStore

    return SqliteStore(Path(location).expanduser() if location else default_location())
