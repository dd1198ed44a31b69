"""The `/v1` routes that open, describe, copy and close sessions."""

import asyncio
import uuid
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from fastapi import Query, Response

from qlstm.api import schemas
from qlstm.api.codec import Raw
from qlstm.api.http.messages import BINARY, RawResponse, WireRequest
from qlstm.api.http.routing import Owner, PathId, bytes_content, new_router
from qlstm.api.http.steps import TheSessions
from qlstm.api.service import when_queue_has_room
from qlstm.errors import InvalidInput
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.errors import Conflict, SessionExpired, UnknownModel, UnknownSession
from qlstm.sessions.messages import ANY_TOKEN, Key, SessionInfo

_DELETES_AT_ONCE = 256  # They share a commit, and other requests may have to wait behind them.
_Token = Annotated[schemas.TokenQuery, Query()]
_NO_RESET_FIELDS, _NO_FORK_FIELDS = schemas.ResetRequest(), schemas.ForkRequest.model_validate({})

router = new_router()


@router.post("/v1/sessions", response_model=schemas.SessionReply)
async def create_session(
    fields: schemas.CreateRequest, request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """Open a session under an id that the server chooses"""
    return await put_session(uuid.uuid4().hex, fields, request, owner, sessions)


@router.get("/v1/sessions", response_model=schemas.SessionsReply)
async def list_sessions(
    query: Annotated[schemas.PageQuery, Query()], request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """List this owner's sessions in the order of their ids, a page at a time"""
    page = await sessions.list_sessions(owner, query.after, query.limit)
    following = page[-1].id if len(page) == query.limit else None
    return await request.reply({"sessions": [each._asdict() for each in page], "next": following})


@router.put("/v1/sessions/{id}", response_model=schemas.SessionReply)
async def put_session(
    id: PathId, fields: schemas.CreateRequest, request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """Open a session under this id. If it is open already, nothing changes"""
    if fields.version is not None:
        await _load_version(sessions, fields.model, fields.version, owner)
    return await request.reply(_fields(await sessions.create(Key(owner, id), fields.model, fields.version, fields.ttl)))


@router.get("/v1/sessions/{id}", response_model=schemas.SessionReply)
async def get_session(id: PathId, query: _Token, request: WireRequest, owner: Owner, sessions: TheSessions) -> Response:
    """Describe a session, after the requests that came before"""
    return await request.reply(_fields(await sessions.describe(Key(owner, id), query.token)))


@router.delete("/v1/sessions/{id}", response_model=schemas.ClosedReply)
async def delete_session(
    id: PathId, query: _Token, request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """Close a session and free its state"""
    deleted = await sessions.delete(Key(owner, id), query.token)
    return await request.reply({"id": id, "damaged": True} if deleted is None else _fields(deleted))


@router.post("/v1/sessions:delete", response_model=schemas.DeleteReply)
async def delete_sessions(
    fields: schemas.DeleteRequest, request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """Close many of this owner's sessions. Those that are not open, or have another token, are left out"""
    ids, tokens = fields.ids, [ANY_TOKEN] * len(fields.ids) if fields.tokens is None else fields.tokens
    if len(tokens) != len(ids):
        raise InvalidInput(f"the body has {len(tokens)} tokens; expected {len(ids)}, as it has ids", code="wrong_shape")
    named, deleted = list(zip(ids, tokens, strict=True)), []
    width = max(1, min(_DELETES_AT_ONCE, request.service.limits.max_queue // 8))
    for start in range(0, len(named), width):
        part = named[start : start + width]
        done = await asyncio.gather(*(_delete(sessions, Key(owner, name), token) for name, token in part))
        deleted += [name for (name, _), was_open in zip(part, done, strict=True) if was_open]
    return await request.reply({"deleted": deleted})


@router.post("/v1/sessions:move", response_model=schemas.MoveReply)
async def move_sessions(
    fields: schemas.MoveRequest, request: WireRequest, owner: Owner, sessions: TheSessions
) -> Response:
    """Move some or all of this owner's sessions of a model to another version. Safe to repeat"""
    moved = await sessions.move(owner, fields.model, fields.version, fields.ids, fields.real_values)
    return await request.reply(moved._asdict())


@router.post("/v1/sessions/{id}/reset", response_model=schemas.SessionReply)
async def reset(
    id: PathId,
    request: WireRequest,
    owner: Owner,
    sessions: TheSessions,
    fields: schemas.ResetRequest = _NO_RESET_FIELDS,
) -> Response:
    """Give a session a fresh state. Counts as one step"""
    return await request.reply(_fields(await sessions.reset(Key(owner, id), fields.step, fields.token or ANY_TOKEN)))


@router.post("/v1/sessions/{id}/fork", response_model=schemas.SessionReply)
async def fork(
    id: PathId, request: WireRequest, owner: Owner, sessions: TheSessions, fields: schemas.ForkRequest = _NO_FORK_FIELDS
) -> Response:
    """Open a new session with this one's state and step"""
    parent, child = Key(owner, id), Key(owner, fields.id or uuid.uuid4().hex)
    return await request.reply(_fields(await sessions.fork(parent, child, fields.step, fields.token or ANY_TOKEN)))


@router.get("/v1/sessions/{id}/state", response_class=Response, responses={200: bytes_content(BINARY)})
async def export_state(id: PathId, query: _Token, owner: Owner, sessions: TheSessions) -> Response:
    """Export a session's state as a snapshot"""
    snapshot = await sessions.export_state(Key(owner, id), query.token)
    return RawResponse(Raw(snapshot.to_bytes(), BINARY))


@router.put(
    "/v1/sessions/{id}/state",
    response_model=schemas.SessionReply,
    openapi_extra={"requestBody": {"required": True, **bytes_content(BINARY)}},
)
async def import_state(
    id: PathId,
    query: Annotated[schemas.ImportQuery, Query()],
    request: WireRequest,
    owner: Owner,
    sessions: TheSessions,
) -> Response:
    """Replace a session's state with a snapshot, opening the session if need be. Counts as one step"""
    snapshot = await asyncio.to_thread(Snapshot.parse, await request.read_bytes())
    await _load_version(sessions, snapshot.model, snapshot.version, owner)
    only_new = request.headers.get("if-none-match") == "*"
    try:
        info = await sessions.import_state(Key(owner, id), snapshot, query.step, query.token, only_new)
    except Conflict as error:
        if error.code == "session_exists":
            error.status = 412  # What HTTP gives to a failed If-None-Match
        raise
    return await request.reply(_fields(info))


@router.get("/v1/sessions/{id}/cells", response_model=schemas.CellsReply)
async def get_cells(id: PathId, query: _Token, request: WireRequest, owner: Owner, sessions: TheSessions) -> Response:
    """The cell state of each of a session's LSTM layers, as real values"""
    snapshot = await sessions.export_state(Key(owner, id), query.token)
    served = await request.service.engine.find_model(snapshot.model, snapshot.version)
    states = served.model.cell_states(np.frombuffer(snapshot.state, np.uint8))
    layers = [{"layer": index, "cell_state": cells.tolist()} for index, cells in states.items()]
    return await request.reply({"layers": layers})


async def _load_version(sessions: TheSessions, name: str, version: str, owner: str) -> None:
    """Refuses a version that this owner may not name."""
    with suppress(UnknownModel):  # The request itself has a better error if its session exists.
        await sessions.find_model(name, version, owner)


async def _delete(sessions: TheSessions, key: Key, token: int) -> bool:
    try:  # Wait for room in the queue, since a 429 would wrongly say that no session had been deleted.
        await when_queue_has_room(lambda: sessions.delete(key, token))
    except (UnknownSession, SessionExpired):
        return False
    return True


def _fields(info: SessionInfo) -> dict[str, Any]:
    fields = {"id": info.key.id, "model": info.model, "version": info.version, "step": info.step, "token": info.token}
    return fields | {"steps_lost": True} if info.steps_lost else fields
