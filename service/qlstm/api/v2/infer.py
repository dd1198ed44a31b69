"""Inference. A Triton sequence is a session, named after its model and its id."""

import hashlib
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from qlstm.api.endpoint import Call, Reply
from qlstm.api.routes import encode_input
from qlstm.api.schemas import SESSION_ID
from qlstm.api.v2.bodies import read_request, write_reply
from qlstm.api.v2.metadata import find_model, named_version
from qlstm.api.v2.schemas import V2InferRequest, V2Parameters
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array
from qlstm.sessions.catalog import ServedModel, version_mismatch
from qlstm.sessions.errors import Conflict, EndedOnOtherVersion, SessionExpired, UnknownModel, UnknownSession
from qlstm.sessions.table import Key, Operation

_BOUNDARIES = {(True, False): Operation.START, (False, True): Operation.END, (True, True): Operation.START_AND_END}


class FromWebPage(QlstmError):
    status = 403
    code = "forbidden_origin"


async def v2_infer(call: Call) -> Reply:
    """Advance a sequence or, without a sequence_id, run from a fresh state. A binary tensor may follow the JSON"""
    # This route needs no Content-Type, so a page on any site could make a browser post to it, unasked.
    if b"origin" in call.headers:
        raise FromWebPage("the request has an Origin header; /v2 takes no requests from web pages, so use /v1")
    try:
        return await _infer(call)
    except (InvalidInput, UnknownSession, SessionExpired) as error:
        error.status = 400  # What Triton answers, and so what its users' programs test for
        raise


@lru_cache(4096)
def session_id(model: str, sequence_id: int | str) -> str:
    """`MODEL:ID`, since each model has its own ids in Triton. A hash where that is ambiguous or no valid session id."""
    plain = f"{model}:{sequence_id}"
    if ":" not in model and SESSION_ID.fullmatch(plain):
        return plain
    return "v2-" + hashlib.sha256(ascii((model, str(sequence_id))).encode()).hexdigest()


async def _infer(call: Call) -> Reply:
    request, values = await read_request(call)
    parameters, binary = request.parameters, _wants_binary(request)
    fields: dict[str, Any] = {} if request.id is None else {"id": request.id}
    if parameters.sequence_id:
        key = Key(call.owner, session_id(call.path["name"], parameters.sequence_id))
        served, output, step = await _advance_on_its_version(call, key, parameters, values, binary)
        fields["parameters"] = {
            "sequence_id": parameters.sequence_id,
            "sequence_start": parameters.sequence_start,
            "sequence_end": parameters.sequence_end,
            "step": step,
            "session": key.id,
        }
    elif parameters.sequence_start or parameters.sequence_end or parameters.step:
        message = "the request has sequence_start, sequence_end or a step, but no sequence to keep its state"
        raise InvalidInput(f'{message}; expected a sequence_id other than 0 and ""', code="invalid_field")
    else:
        served = find_model(call)
        inputs = await _encode(call, served, values, binary)
        batch = inputs[(None,) * (3 - inputs.ndim)]
        output = await call.while_connected(call.sessions.infer(served, batch, owner=call.owner))
    output = await call.service.codec.convert(served.model.decode, output, served.model.is_real(values))
    fields["model_name"], fields["model_version"] = served.name, served.version
    return await write_reply(call, fields, output.reshape(*values.shape[:-1], -1), binary)


async def _advance_on_its_version(
    call: Call, key: Key, parameters: V2Parameters, values: Array, binary: bool
) -> tuple[ServedModel, Array, int]:
    """A sequence that is not resident is tried on the current version, and on its own if that was another."""
    tried = None
    try:
        tried = _model_of(call, key)
        return tried, *await _advance(call, key, tried, parameters, values, binary)
    except EndedOnOtherVersion as ended:
        with suppress(Conflict, UnknownModel):
            served = await call.sessions.stored_model(call.path["name"], ended.version)
            return served, *await _advance(call, key, served, parameters, values, binary)
        raise
    except (InvalidInput, UnknownModel, UnknownSession, Conflict):
        actual = None
        with suppress(UnknownSession, SessionExpired):
            actual = (await call.sessions.describe(key)).model
        if actual is None or actual is tried:
            raise
    served = _model_of(call, key)
    return served, *await _advance(call, key, served, parameters, values, binary)


async def _advance(
    call: Call, key: Key, served: ServedModel, parameters: V2Parameters, values: Array, binary: bool
) -> tuple[Array, int]:
    if values.ndim == 3 and len(values) != 1:
        message = f"input has shape {list(values.shape)}; expected a batch of 1 with a sequence_id"
        raise InvalidInput(message, code="wrong_shape")
    inputs = (await _encode(call, served, values, binary)).reshape(-1, values.shape[-1])
    plain = Operation.STEP if len(inputs) == 1 else Operation.SEQUENCE
    operation = _BOUNDARIES.get((parameters.sequence_start, parameters.sequence_end), plain)
    try:
        return await call.sessions.advance(key, served, operation, inputs, parameters.step)
    except EndedOnOtherVersion:
        raise
    except UnknownSession:
        raise UnknownSession(
            f"model {served.name!r} has no sequence {parameters.sequence_id!r}: it has ended or never started; "
            "set sequence_start (the START flag) on its first request"
        ) from None


def _encode(call: Call, served: ServedModel, values: Array, binary: bool) -> Awaitable[Array]:
    shapes = "[{0}], [steps, {0}] or [batch, steps, {0}]"
    return encode_input(call, served, values, (1, 2, 3), shapes, as_json=not binary)


def _model_of(call: Call, key: Key) -> ServedModel:
    """A live sequence stays on its version. Nothing is awaited, so that a step cannot overtake its start."""
    served = call.sessions.peek_model(key)
    if served is None:
        return find_model(call)
    if served.name != call.path["name"]:
        raise Conflict(f"session {key.id!r} exists with model {served.name!r}", code="model_mismatch")
    if (version := named_version(call)) not in (None, served.version):
        raise version_mismatch(served, str(version))
    return served


def _wants_binary(request: V2InferRequest) -> bool:
    asked = request.outputs[0].parameters if request.outputs else None
    return request.parameters.binary_data_output if asked is None or asked.binary_data is None else asked.binary_data
