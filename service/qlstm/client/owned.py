"""Plans that list an owner's sessions, and delete or move many at once."""

import re
import string
from bisect import bisect_right
from collections.abc import Iterable

from qlstm.client.calls import Fields, call, with_query
from qlstm.client.plans import Plan, Settings
from qlstm.errors import InvalidInput

_PAGE = 1000  # The most ids that a server takes in one request
_LONGEST_ID = 128
_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.:@+=~-]{0,127}")


def list_sessions(settings: Settings) -> Plan[list[Fields]]:
    sessions: list[Fields] = []
    after = ""
    while after is not None:
        page = yield from _page(settings, after)
        sessions += page["sessions"]
        after = page["next"]
    return sessions


def delete_sessions(settings: Settings, sessions: Iterable[str | Fields]) -> Plan[list[str]]:
    """Every delete names a token, so that a late one leaves a later session with that id alone."""
    if isinstance(sessions, str | dict):
        raise InvalidInput("delete_sessions was given one session; expected a list of them")
    given = list(sessions)
    tokens = yield from _look_up(settings, {each for each in given if isinstance(each, str)})
    tokens |= {each["id"]: each["token"] for each in given if not isinstance(each, str)}
    ids = list(tokens)
    for start in range(0, len(ids), _PAGE):
        part = ids[start : start + _PAGE]
        yield from call(settings, "POST", "/v1/sessions:delete", ids=part, tokens=[tokens[each] for each in part])
    return ids  # Not the replies' own lists, which lack what an attempt whose reply was lost had deleted


def move_sessions(
    settings: Settings, model: str, version: str | None, ids: Iterable[str] | None, real_values: bool
) -> Plan[Fields]:
    if isinstance(ids, str):
        raise InvalidInput("move_sessions was given one id; expected a list of them")
    named = None if ids is None else list(ids)
    parts = [named[start : start + _PAGE] for start in range(0, len(named), _PAGE)] if named else [named]
    moved, missing = 0, []
    for part in parts:
        reply = yield from call(
            settings, "POST", "/v1/sessions:move", model=model, version=version, ids=part, real_values=real_values
        )
        version, moved = reply["version"], moved + reply["moved"]
        missing += reply["missing"]
    return {"version": version, "moved": moved, "missing": missing}


def _look_up(settings: Settings, ids: set[str]) -> Plan[dict[str, int]]:
    """The tokens of those that are open. The list has damaged sessions too, and takes none from its stream."""
    tokens: dict[str, int] = {}
    waiting = sorted(filter(_ID.fullmatch, ids))
    while waiting:
        page = yield from _page(settings, _id_before(waiting[0]), min(len(waiting), _PAGE))
        tokens |= {each["id"]: each["token"] for each in page["sessions"] if each["id"] in ids}
        waiting = [] if page["next"] is None else waiting[bisect_right(waiting, page["next"]) :]
    return tokens


def _id_before(session_id: str) -> str:
    """The last possible id before this one, so that a page after it starts with this one."""
    start = session_id[:-1]
    earlier = [start + each for each in string.printable if each < session_id[-1] and _ID.fullmatch(start + each)]
    return max(earlier).ljust(_LONGEST_ID, "~") if earlier else start


def _page(settings: Settings, after: str, limit: int | None = None) -> Plan[Fields]:
    return call(settings, "GET", with_query("/v1/sessions", after=after or None, limit=limit))
