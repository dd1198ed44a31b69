"""Plans that list an owner's sessions, and delete many at once."""

from collections.abc import Iterable

from qlstm.client.calls import Fields, call, with_query
from qlstm.client.plans import Plan, Settings
from qlstm.errors import InvalidInput

_PAGE = 1000  # The most that a server deletes in one request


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


def _look_up(settings: Settings, ids: set[str]) -> Plan[dict[str, int]]:
    """The tokens of those that are open. The list has damaged sessions too, and takes none from its stream."""
    tokens: dict[str, int] = {}
    after, last = "", max(ids, default="")
    while after is not None and after < last:
        page = yield from _page(settings, after)
        tokens |= {each["id"]: each["token"] for each in page["sessions"] if each["id"] in ids}
        after = page["next"]
    return tokens


def _page(settings: Settings, after: str) -> Plan[Fields]:
    return call(settings, "GET", with_query("/v1/sessions", after=after or None))
