"""The `/v1` routes, the probes and the metrics."""

import asyncio
import uuid
from typing import Any

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from qlstm import wire
from qlstm.api import schemas
from qlstm.api.clipped import clipped_field
from qlstm.api.codec import Raw
from qlstm.api.http import csv_file, owned
from qlstm.api.http.endpoint import BINARY, Action, Call, Reply
from qlstm.api.http.query import Query
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.errors import DeviceError, InvalidInput
from qlstm.model import Array, Model
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.errors import Conflict, OverLimit, Unavailable, UnknownSession
from qlstm.sessions.lifecycle import SessionInfo
from qlstm.sessions.table import Key, Operation

_JSON_NUMBER_BYTES = 24
_VERSION_QUERY = {"version": {"type": "string"}}
_TOKEN_QUERY = {"token": {"type": "integer", "minimum": 0, "maximum": schemas.MAX_TOKEN}}
_IMPORT_QUERY = {"step": {"type": "integer", "minimum": 0}, **_TOKEN_QUERY}
_PAGE_QUERY: dict[str, dict[str, Any]] = {
    "after": {"type": "string"},
    "limit": {"type": "integer", "minimum": 1, "maximum": schemas.PAGE},
}


async def step(call: Call) -> Reply:
    """Advance a session by one step: input [I], output [O]"""
    return await _advance(call, Operation.STEP, 1, "[{}]; several steps go to /sequence")


async def sequence(call: Call) -> Reply:
    """Advance a session by several steps, all or none: input [T,I], output [T,O]"""
    return await _advance(call, Operation.SEQUENCE, 2, "[steps, {}]")


async def infer(call: Call) -> Reply:
    """Run sequences from a fresh state: input [T,I] or [B,T,I]"""
    request = await call.fields(schemas.InferRequest)
    schemas.check_one_input(request)
    served = call.sessions.catalog.find(call.path["name"])
    shapes = "[steps, {0}] or [sequences, steps, {0}]"
    values, inputs, form = await _read_input(call, served.model, request, (2, 3), shapes)
    batch = inputs if inputs.ndim == 3 else inputs[None]
    output = await call.while_connected(call.sessions.infer(served, batch, owner=call.owner))
    output = await call.service.codec.convert(form.decode, output)
    return form.fields(output if inputs.ndim == 3 else output[0]) | await clipped_field(call.service, served, values)


async def create_session(call: Call) -> Reply:
    """Open a session under an id that the server chooses"""
    request = await call.fields(schemas.CreateRequest)
    return _session(await call.sessions.create(_new_key(call), request.model, request.version, request.ttl))


async def put_session(call: Call) -> Reply:
    """Open a session under this id. If it is open already, nothing changes"""
    request = await call.fields(schemas.CreateRequest)
    return _session(await call.sessions.create(_key(call), request.model, request.version, request.ttl))


async def get_session(call: Call) -> Reply:
    """Describe a session, after the requests that came before"""
    return _session(await call.sessions.describe(_key(call), token=_token(call)))


async def delete_session(call: Call) -> Reply:
    """Close a session and free its state"""
    key = _key(call)
    deleted = await call.sessions.delete(key, token=_token(call))
    return {"id": key.id, "damaged": True} if deleted is None else _session(deleted)


async def reset(call: Call) -> Reply:
    """Give a session a fresh state. Counts as one step"""
    request = await call.fields(schemas.ResetRequest)
    return _session(await call.sessions.reset(_key(call), request.step, token=request.token or 0))


async def fork(call: Call) -> Reply:
    """Open a new session with this one's state and step"""
    request = await call.fields(schemas.ForkRequest)
    child = _new_key(call) if request.id is None else Key(call.owner, request.id)
    return _session(await call.sessions.fork(_key(call), child, request.step, token=request.token or 0))


async def export_state(call: Call) -> Reply:
    """Export a session's state as a snapshot"""
    snapshot = await call.sessions.export_state(_key(call), token=_token(call))
    return Raw(snapshot.to_bytes(), BINARY)


async def import_state(call: Call) -> Reply:
    """Replace a session's state with a snapshot, opening the session if need be. Counts as one step"""
    body, query = await call.body(), Query(call, *_IMPORT_QUERY)
    named, token = query.number("step", 0, schemas.MAX_STEP), query.number("token", 0, schemas.MAX_TOKEN) or 0
    only_new = call.headers.get(b"if-none-match") == b"*"
    snapshot = await asyncio.to_thread(Snapshot.parse, body)
    try:
        return _session(await call.sessions.import_state(_key(call), snapshot, named, token=token, only_new=only_new))
    except Conflict as error:
        if error.code == "session_exists":
            error.status = 412  # What HTTP gives to a failed If-None-Match
        raise


async def get_cells(call: Call) -> Reply:
    """The cell state of each of a session's LSTM layers, as real values"""
    snapshot = await call.sessions.export_state(_key(call), token=_token(call))
    model = call.sessions.catalog.find(snapshot.model, snapshot.version).model
    states = model.cell_states(np.frombuffer(snapshot.state, np.uint8))
    return {"layers": [{"layer": index, "cell_state": cells.tolist()} for index, cells in states.items()]}


async def list_models(call: Call) -> Reply:
    """List the served models, and the bundles that could not be loaded"""
    catalog = call.sessions.catalog
    return {
        "models": [_model(served) for _, served in sorted(catalog.current.items())],
        "broken": [{"name": name, "error": error} for name, error in sorted(catalog.broken.items())],
    }


async def get_model(call: Call) -> Reply:
    """Describe a model: sizes, types, scales, layers and version"""
    return _model(call.sessions.catalog.find(call.path["name"], Query(call, "version").text("version")))


async def health(call: Call) -> Reply:
    """200 while the device works, and 503 once the server needs a restart"""
    if isinstance(refusal := call.sessions.refusal, DeviceError):
        raise DeviceError(str(refusal))
    device = call.sessions.catalog.device
    return {"status": "ok", "device": device.info.name, "kernels": device.kernels}


async def readiness(call: Call) -> Reply:
    """200 while the server accepts work, and 503 otherwise"""
    call.sessions.check_ready()
    if call.service.draining:
        raise Unavailable("the server is shutting down")
    return await health(call)


async def metrics(call: Call) -> Reply:
    """Metrics in Prometheus's text format"""
    call.sessions.update_metrics()
    for name in call.sessions.catalog.current:  # Prometheus sees no increase in a series that starts above zero.
        call.sessions.metrics.clipped.labels(name)
    return Raw(generate_latest(call.sessions.metrics.registry), CONTENT_TYPE_LATEST)


async def _advance(call: Call, operation: Operation, axes: int, expected: str) -> Reply:
    request = await call.fields(schemas.AdvanceRequest)
    schemas.check_one_input(request)
    key, token = _key(call), request.token or 0
    served = await call.sessions.model_of(key)
    while True:
        try:
            values, inputs, form = await _read_input(call, served.model, request, (axes,), expected)
            inputs = inputs.reshape(-1, inputs.shape[-1])
            output, reached = await call.sessions.advance(key, served, operation, inputs, request.step, token=token)
        except (InvalidInput, UnknownSession):
            # The session may have been made anew with another model: by another replica, or since this token.
            if not (token or call.sessions.store.shared):
                raise
            if (actual := (await call.sessions.describe(key, token=token)).model) is served:
                raise
            served = actual
        else:
            if form.converts:
                output = await call.service.codec.convert(form.decode, output)
            reply = form.fields(output[0] if axes == 1 else output)
            reply["step"] = reached
            return reply | await clipped_field(call.service, served, values)


async def _read_input(
    call: Call, model: Model, request: schemas.InferRequest, axes: tuple[int, ...], expected: str
) -> tuple[Array, Array, ReplyForm]:
    """The input as it was sent, and as the model takes it."""
    check_sample_rate(model, request.sample_rate)
    named = request.inputs
    values = request.input if named is None else await join_inputs(call.service.codec, model, named)
    form = ReplyForm(model, values, request.output_dtype, request.by_name, named is not None)
    check_input(call, model, values, form, axes, expected, as_json=call.media_type == wire.JSON)
    return values, await call.service.codec.convert(model.encode, values), form


def check_input(
    call: Call, model: Model, values: Array, form: ReplyForm, axes: tuple[int, ...], expected: str, *, as_json: bool
) -> None:
    """Checks the input's shape, and that its reply could be sent, before anything advances."""
    if values.ndim not in axes or values.shape[-1] != model.input.size:
        message = f"input has shape {list(values.shape)}; expected {expected.format(model.input.size)}"
        raise InvalidInput(message, code="wrong_shape")
    outputs, limit = form.count(values.size // model.input.size), call.service.codec.max_values
    if outputs > limit and as_json:
        message = f"the reply would have {outputs} values and JSON carries at most {limit}"
        raise OverLimit(
            f"{message}; send the input in parts, or use msgpack or /v2 binary data", code="too_many_values"
        )
    call.hold(outputs * (_JSON_NUMBER_BYTES if as_json else form.itemsize))


def _key(call: Call) -> Key:
    session_id = call.path["id"]
    if not schemas.SESSION_ID.fullmatch(session_id):
        message = f"{session_id[:140]!r} is no valid session id; expected {schemas.SESSION_ID_RULE}"
        raise InvalidInput(message, code="invalid_field")
    return Key(call.owner, session_id)


def _token(call: Call) -> int:
    return Query(call, *_TOKEN_QUERY).number("token", 0, schemas.MAX_TOKEN) or 0


def _new_key(call: Call) -> Key:
    return Key(call.owner, uuid.uuid4().hex)


def _session(info: SessionInfo) -> dict[str, Any]:
    session = {"id": info.key.id, "model": info.model.name, "version": info.model.version, "step": info.step}
    session["token"] = info.token
    return session | {"steps_lost": True} if info.unsure else session


def _model(served: ServedModel) -> dict[str, Any]:
    return {"name": served.name, "version": served.version, **served.model.describe()}


# Paths are tried in order, so the busiest come first.
ROUTES: dict[str, dict[str, Action]] = {
    "/v1/sessions/{id}/step": {"POST": Action(step, schemas.AdvanceReply, schemas.AdvanceRequest)},
    "/v1/sessions/{id}/sequence": {"POST": Action(sequence, schemas.AdvanceReply, schemas.AdvanceRequest)},
    "/v1/models/{name}/infer": {"POST": Action(infer, schemas.InferReply, schemas.InferRequest)},
    "/v1/sessions": {
        "POST": Action(create_session, schemas.SessionReply, schemas.CreateRequest),
        "GET": Action(owned.list_sessions, schemas.SessionsReply, query=_PAGE_QUERY),
    },
    "/v1/sessions/{id}": {
        "PUT": Action(put_session, schemas.SessionReply, schemas.CreateRequest),
        "GET": Action(get_session, schemas.SessionReply, query=_TOKEN_QUERY),
        "DELETE": Action(delete_session, schemas.ClosedReply, query=_TOKEN_QUERY),
    },
    "/v1/sessions:delete": {"POST": Action(owned.delete_sessions, schemas.DeleteReply, schemas.DeleteRequest)},
    "/v1/sessions/{id}/reset": {"POST": Action(reset, schemas.SessionReply, schemas.ResetRequest)},
    "/v1/sessions/{id}/fork": {"POST": Action(fork, schemas.SessionReply, schemas.ForkRequest)},
    "/v1/sessions/{id}/state": {
        "GET": Action(export_state, BINARY, query=_TOKEN_QUERY),
        "PUT": Action(import_state, schemas.SessionReply, BINARY, _IMPORT_QUERY),
    },
    "/v1/sessions/{id}/cells": {"GET": Action(get_cells, schemas.CellsReply, query=_TOKEN_QUERY)},
    "/v1/models/{name}/csv": {"POST": Action(csv_file.read_csv, schemas.CsvReply, "text/csv", csv_file.QUERY)},
    "/v1/models": {"GET": Action(list_models, schemas.ModelsReply)},
    "/v1/models/{name}": {"GET": Action(get_model, schemas.ModelReply, query=_VERSION_QUERY)},
    "/healthz": {"GET": Action(health, schemas.HealthReply, public=True)},
    "/readyz": {"GET": Action(readiness, schemas.HealthReply, public=True)},
    "/metrics": {"GET": Action(metrics, "text/plain", public=True)},
}
