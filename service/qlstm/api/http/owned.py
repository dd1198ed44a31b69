"""The routes that list an owner's sessions, and delete many at once."""

import asyncio
from functools import partial

from qlstm.api import schemas
from qlstm.api.http.endpoint import Call, Reply
from qlstm.api.http.query import Query
from qlstm.api.stream.uses import queued
from qlstm.errors import InvalidInput
from qlstm.sessions.errors import SessionExpired, UnknownSession
from qlstm.sessions.table import Key

_MOST_AT_ONCE = 256  # Deletes that share a commit, and that other requests may have to wait behind


async def list_sessions(call: Call) -> Reply:
    """List this owner's sessions in the order of their ids, a page at a time"""
    query = Query(call, "after", "limit")
    after, limit = query.text("after") or "", query.number("limit", 1, schemas.PAGE) or schemas.PAGE
    if after and not schemas.SESSION_ID.fullmatch(after):
        raise InvalidInput(f"after is {after[:140]!r}; expected {schemas.SESSION_ID_RULE}", code="invalid_field")
    page = await call.sessions.list_sessions(call.owner, after, limit)
    return {"sessions": [each._asdict() for each in page], "next": page[-1].id if len(page) == limit else None}


async def delete_sessions(call: Call) -> Reply:
    """Close many of this owner's sessions. Those that are not open, or have another token, are left out"""
    request = await call.fields(schemas.DeleteRequest)
    ids, tokens = request.ids, [0] * len(request.ids) if request.tokens is None else request.tokens
    if len(tokens) != len(ids):
        raise InvalidInput(f"the body has {len(tokens)} tokens; expected {len(ids)}, as it has ids", code="wrong_shape")
    named, deleted = list(zip(ids, tokens, strict=True)), []
    width = max(1, min(_MOST_AT_ONCE, call.sessions.limits.max_queue // 8))
    for start in range(0, len(named), width):
        part = named[start : start + width]
        done = await asyncio.gather(*(_delete(call, *each) for each in part))
        deleted += [session_id for (session_id, _), was_open in zip(part, done, strict=True) if was_open]
    return {"deleted": deleted}


async def _delete(call: Call, session_id: str, token: int) -> bool:
    try:
        # It waits for room, since a 429 would say that none of the request had applied.
        await (await queued(partial(call.sessions.delete, Key(call.owner, session_id), token=token)))
    except (UnknownSession, SessionExpired):
        return False
    return True
