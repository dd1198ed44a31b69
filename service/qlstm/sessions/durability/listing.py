"""An owner's sessions as the store has them. These calls block, and claim no session."""

from collections.abc import Iterator, Sequence
from itertools import islice

from qlstm.sessions.durability import records
from qlstm.sessions.messages import Key, ListedSession
from qlstm.sessions.store import Record, Store
from qlstm.sessions.table import UNRECORDED_TOKEN

_PART = 128  # Commits wait while the store reads sessions, so a long page takes several calls.


def list_sessions(store: Store, owner: str, after: str, limit: int) -> list[ListedSession]:
    return list(islice(_sessions(store, owner, after, min(limit, _PART)), limit))


def has_session_of(store: Store, owner: str, model: str, version: str) -> bool:
    if not version.isalnum() or not store.has_bundle(version):  # This is far quicker than the search.
        return False
    return any((each.model, each.version) == (model, version) for each in _sessions(store, owner, "", _PART))


def sessions_of(store: Store, owner: str, model: str, ids: Sequence[str] | None) -> list[ListedSession]:
    """The owner's sessions of one model: those with these ids, or with None all of them."""
    if ids is None:
        found = _sessions(store, owner, "", _PART)
    else:
        parts = (ids[start : start + _PART] for start in range(0, len(ids), _PART))
        peeked = (record for part in parts for record in store.peek([Key(owner, each).stored_name for each in part]))
        found = (_describe(*each) for each in zip(ids, peeked, strict=True))
    return [each for each in found if each.model == model and each.version]


def _sessions(store: Store, owner: str, after: str, at_once: int) -> Iterator[ListedSession]:
    prefix = Key(owner, "").stored_name
    while part := store.list_sessions(owner, after, at_once):
        yield from (_describe(key.removeprefix(prefix), record) for key, record in part)
        after = part[-1].key.removeprefix(prefix)


def _describe(session_id: str, record: Record | None) -> ListedSession:
    damaged = ListedSession(session_id, None, None, None, UNRECORDED_TOKEN, None, True)
    if record is None:
        return damaged
    try:
        model = records.label(record.data)
    except records.Unreadable:
        return damaged
    header = records.headers_in([record.data])[0]
    expires_at = float(header["last_use"] + header["ttl"])
    return ListedSession(
        session_id, model, record.version, int(header["step"]), int(header["token"]), expires_at, False
    )
