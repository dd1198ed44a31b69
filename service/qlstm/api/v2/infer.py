"""Inference. A Triton sequence is a session, named after its model and its id."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from qlstm.api.clipped import clipped_field
from qlstm.api.http.endpoint import Call, Reply
from qlstm.api.http.routes import check_input
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.api.schemas import SESSION_ID
from qlstm.api.v2.bodies import read_request, write_reply
from qlstm.api.v2.metadata import find_model, named_version
from qlstm.api.v2.schemas import V2InferRequest
from qlstm.api.v2.tensors import check_names, means_all, wanted_outputs
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array, Model
from qlstm.sessions.catalog.versions import ServedModel, version_mismatch
from qlstm.sessions.errors import Conflict, EndedOnOtherVersion, SessionExpired, UnknownModel, UnknownSession
from qlstm.sessions.table import Key, Operation

_BOUNDARIES = {(True, False): Operation.START, (False, True): Operation.END, (True, True): Operation.START_AND_END}


class FromWebPage(QlstmError):
    status = 403
    code = "forbidden_origin"


class _Checked(NamedTuple):
    """A request, as one version of its model takes it."""

    served: ServedModel
    sent: Array
    inputs: Array
    form: ReplyForm
    binary: dict[str, bool]  # For each tensor of the reply


async def v2_infer(call: Call) -> Reply:
    """Advance a sequence or, without a sequence_id, run from a fresh state. Binary tensors may follow the JSON"""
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
    request, tensors = await read_request(call)
    parameters = request.parameters
    fields: dict[str, Any] = {} if request.id is None else {"id": request.id}
    if parameters.sequence_id:
        key = Key(call.owner, session_id(call.path["name"], parameters.sequence_id))
        checked, output, step = await _advance_on_its_version(call, key, request, tensors)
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
        checked = await _check(call, find_model(call), request, tensors)
        batch = checked.inputs[(None,) * (3 - checked.inputs.ndim)]
        output = await call.while_connected(call.sessions.infer(checked.served, batch, owner=call.owner))
    served, sent, inputs, form, binary = checked
    if clipped := await clipped_field(call.service, served, sent):
        fields.setdefault("parameters", {}).update(clipped)
    if form.converts:
        output = await call.service.codec.convert(form.decode, output)
    fields["model_name"], fields["model_version"] = served.name, served.version
    return await write_reply(call, fields, _named(served.model, output.reshape(*inputs.shape[:-1], -1), binary), binary)


def _named(model: Model, output: Array, names: Collection[str]) -> dict[str, Array]:
    whole = "output" in names and means_all(model, "output", "output")
    if whole and len(names) == 1:
        return {"output": output}
    ports = model.split_output(output)
    return {name: output if whole and name == "output" else ports[name] for name in names}


async def _advance_on_its_version(
    call: Call, key: Key, request: V2InferRequest, tensors: dict[str, Array]
) -> tuple[_Checked, Array, int]:
    """A sequence that is not resident is tried on the current version, and on its own if that was another."""
    tried = None
    try:
        tried = _model_of(call, key)
        return await _advance(call, key, tried, request, tensors)
    except EndedOnOtherVersion as ended:
        with suppress(Conflict, UnknownModel):
            served = await call.sessions.stored_model(call.path["name"], ended.version)
            return await _advance(call, key, served, request, tensors)
        raise
    except (InvalidInput, UnknownModel, UnknownSession, Conflict):
        actual = None
        with suppress(UnknownSession, SessionExpired):
            actual = (await call.sessions.describe(key)).model
        if actual is None or actual is tried:
            raise
    return await _advance(call, key, _model_of(call, key), request, tensors)


async def _advance(
    call: Call, key: Key, served: ServedModel, request: V2InferRequest, tensors: dict[str, Array]
) -> tuple[_Checked, Array, int]:
    checked, parameters = await _check(call, served, request, tensors), request.parameters
    shape = checked.inputs.shape
    if len(shape) == 3 and shape[0] != 1:
        message = f"input has shape {list(shape)}; expected a batch of 1 with a sequence_id"
        raise InvalidInput(message, code="wrong_shape")
    inputs = checked.inputs.reshape(-1, shape[-1])
    plain = Operation.STEP if len(inputs) == 1 else Operation.SEQUENCE
    operation = _BOUNDARIES.get((parameters.sequence_start, parameters.sequence_end), plain)
    try:
        return checked, *await call.sessions.advance(key, served, operation, inputs, parameters.step)
    except EndedOnOtherVersion:
        raise
    except UnknownSession:
        raise UnknownSession(
            f"model {served.name!r} has no sequence {parameters.sequence_id!r}: it has ended or never started; "
            "set sequence_start (the START flag) on its first request"
        ) from None


async def _check(call: Call, served: ServedModel, request: V2InferRequest, tensors: dict[str, Array]) -> _Checked:
    model, codec = served.model, call.service.codec
    check_sample_rate(model, request.parameters.sample_rate)
    if len(tensors) == 1 and means_all(model, "input", request.inputs[0].name):
        values = tensors["input"]
    else:
        check_names(model, "input", list(tensors))
        values = await join_inputs(codec, model, tensors)
    binary = wanted_outputs(model, request)
    twice = len(binary) > 1 and "output" in binary  # All ports, and some of them again
    form = ReplyForm(model, values, request.parameters.output_dtype, twice, named=False)
    shapes = "[{0}], [steps, {0}] or [batch, steps, {0}]"
    check_input(call, model, values, form, (1, 2, 3), shapes, as_json=not all(binary.values()))
    return _Checked(served, values, await codec.convert(model.encode, values), form, binary)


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
