"""Inference. A Triton sequence is a session, named after its model and its id."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from fastapi import Response

from qlstm import wire
from qlstm.api.access import Forbidden
from qlstm.api.engine_client import EngineClient
from qlstm.api.http.messages import MODEL, RawResponse, WireRequest, body_type
from qlstm.api.http.routing import Owner, WireRoute, new_router
from qlstm.api.http.steps import Stepped, advance, check_shape, clipped_field, reply_bytes
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.api.schemas import SESSION_ID
from qlstm.api.service import Service
from qlstm.api.v2.bodies import InferFields, read_request, write_reply
from qlstm.api.v2.metadata import MODEL_PATHS, find_model, named_version
from qlstm.api.v2.schemas import V2InferReply, V2InferRequest
from qlstm.api.v2.tensors import check_names, means_all, wanted_outputs
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array, Model
from qlstm.sessions.errors import (
    Conflict,
    EndedOnOtherVersion,
    ModelBuilding,
    SessionExpired,
    UnknownModel,
    UnknownSession,
    version_mismatch,
)
from qlstm.sessions.inputs import encode_values
from qlstm.sessions.messages import ANY_TOKEN, Key, ModelView, Operation

INFER_PATHS = [f"{path}/infer" for path in MODEL_PATHS]
_BOUNDARIES = {(True, False): Operation.START, (False, True): Operation.END, (True, True): Operation.START_AND_END}


class CheckedInput(NamedTuple):
    """A request that has been checked against one version of its model."""

    served: ModelView
    fields: InferFields
    values: Array  # All ports, as they were sent
    form: ReplyForm
    binary: dict[str, bool]  # Whether each tensor of the reply is binary
    reply_bytes: int


class _InferRoute(WireRoute):
    async def decode(self, request: WireRequest, schema: Any) -> object:
        # This route needs no Content-Type, so a page on any site could make a browser post to it, unasked.
        if b"origin" in request.raw_headers and body_type(request.raw_headers) != wire.JSON:
            message = f"the request has an Origin header; from a web page, expected Content-Type: {wire.JSON}"
            raise Forbidden(message, code="forbidden_origin")
        try:
            body, request.state.tensors = await read_request(request)
        except InvalidInput as error:
            raise as_triton_answers(error) from None
        return body


router = new_router(route_class=_InferRoute)


@router.post(INFER_PATHS[0], response_model=V2InferReply)
async def v2_infer(name: str, body: V2InferRequest, request: WireRequest, owner: Owner) -> Response:
    """Advance a sequence or, without a sequence_id, run from a fresh state. Binary tensors may follow the JSON"""
    return await v2_infer_of_version(name, "1", body, request, owner)


@router.post(INFER_PATHS[1], response_model=V2InferReply)
async def v2_infer_of_version(
    name: str, version: str, body: V2InferRequest, request: WireRequest, owner: Owner
) -> Response:
    """The same, for one version of the model"""
    fields = InferFields(body, body.id, body.parameters.sequence_id, body.parameters.step, body.parameters.token)
    try:
        return await _Inference(request, name, version, fields).run(owner)
    except (InvalidInput, UnknownSession, SessionExpired) as error:
        raise as_triton_answers(error) from None


def session_id(model: str, sequence_id: int | str) -> str:
    """Returns `MODEL:ID`, since Triton's ids are per model. If that is ambiguous or invalid, it uses a hash."""
    plain = f"{model}:{sequence_id}"
    if ":" not in model and SESSION_ID.fullmatch(plain):
        return plain
    return "v2-" + hashlib.sha256(ascii((model, str(sequence_id))).encode()).hexdigest()


def guess_model(
    engine: EngineClient, key: Key, name: str, version: str | None, fields: InferFields
) -> ModelView | None:
    """A running sequence keeps its version. One that starts gets the current version, even if its id was used."""
    known = None if fields.body.parameters.sequence_start else engine.guess_model(key)
    served = known if known is not None and known.name == name else engine.current.get(name)
    return served if served is not None and named_version(version) in (None, served.version) else None


def check_input(service: Service, served: ModelView, fields: InferFields, values: Array) -> CheckedInput:
    model, parameters = served.model, fields.body.parameters
    check_sample_rate(model, parameters.sample_rate)
    binary = wanted_outputs(model, fields.body)
    twice = len(binary) > 1 and "output" in binary  # The reply has the whole output, and named ports too.
    form = ReplyForm(model, values, parameters.output_dtype, twice, named=False)
    check_shape(model, values, (1, 2, 3), "[{0}], [steps, {0}] or [batch, steps, {0}]")
    if fields.sequence_id and values.ndim == 3 and len(values) != 1:
        message = f"input has shape {list(values.shape)}; expected a batch of 1 with a sequence_id"
        raise InvalidInput(message, code="wrong_shape")
    size = reply_bytes(service, model, values, form, not all(binary.values()))
    return CheckedInput(served, fields, values, form, binary, size)


def operation(checked: CheckedInput) -> Operation:
    parameters = checked.fields.body.parameters
    plain = Operation.STEP if checked.values.size == checked.values.shape[-1] else Operation.SEQUENCE
    return _BOUNDARIES.get((parameters.sequence_start, parameters.sequence_end), plain)


def reply_parts(
    checked: CheckedInput, output: Array, clipped: dict[str, int], key: Key | None, step: int, token: int
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The reply's fields, and its tensors by name. Only a sequence has a `key`."""
    served, fields = checked.served, own_fields(checked.fields, clipped, key, step, token)
    fields["model_name"], fields["model_version"] = served.name, served.version
    return fields, _named(served.model, output.reshape(*checked.values.shape[:-1], -1), checked.binary)


def own_fields(asked: InferFields, clipped: dict[str, int], key: Key | None, step: int, token: int) -> dict[str, Any]:
    """The first fields of a reply, which differ from step to step."""
    fields: dict[str, Any] = {} if asked.id is None else {"id": asked.id}
    if key is not None:
        fields["parameters"] = {
            "sequence_id": asked.sequence_id,
            "sequence_start": asked.body.parameters.sequence_start,
            "sequence_end": asked.body.parameters.sequence_end,
            "step": step,
            "token": token,
            "session": key.id,
        }
    if clipped:
        fields.setdefault("parameters", {}).update(clipped)
    return fields


class _Inference:
    """One request, which may be tried on more than one version of its model."""

    def __init__(self, request: WireRequest, name: str, version: str, fields: InferFields) -> None:
        self._request, self._name, self._version, self._fields = request, name, version, fields
        self._engine, self._codec = request.service.engine, request.service.codec

    async def run(self, owner: str) -> Response:
        fields, key, step, token = self._fields, None, 0, ANY_TOKEN
        flags = fields.body.parameters
        if fields.sequence_id:
            key = Key(owner, session_id(self._name, fields.sequence_id))
            checked, (output, step, token, on_device) = await self._advance_on_its_version(key)
        elif flags.sequence_start or flags.sequence_end or fields.step or fields.token:
            message = (
                "the request has sequence_start, sequence_end, a step or a token, but no sequence to keep its state"
            )
            raise InvalidInput(f'{message}; expected a sequence_id other than 0 and ""', code="invalid_field")
        else:
            checked, inputs = await self._check(
                await find_model(self._engine, self._name, self._version, self._request.owner)
            )
            batch = inputs[(None,) * (3 - inputs.ndim)]
            running = self._engine.call.infer(checked.served.id, batch, owner, checked.form.dtype)
            output, on_device = await self._request.while_connected(running)
        clipped = await clipped_field(self._request.service, checked.served, checked.values, on_device)
        if checked.form.converts:
            output = await self._codec.convert(checked.form.decode, output)
        reply, outputs = reply_parts(checked, output, clipped, key, step, token)
        return RawResponse(await write_reply(self._codec, reply, outputs, checked.binary))

    async def _advance_on_its_version(self, key: Key) -> tuple[CheckedInput, Stepped]:
        engine, name = self._engine, self._name
        tried = guess_model(engine, key, name, self._version, self._fields)
        try:
            tried = tried or await find_model(engine, name, self._version, key.owner)
            return await self._advance(key, tried)
        except EndedOnOtherVersion as ended:
            with suppress(Conflict, UnknownModel, ModelBuilding):
                return await self._advance(key, engine.model(await engine.call.stored_model(name, ended.version)))
            raise
        except (InvalidInput, UnknownModel, ModelBuilding, UnknownSession, Conflict):
            actual = None
            with suppress(UnknownSession, SessionExpired):
                actual = await engine.model_of(key, self._fields.token or ANY_TOKEN)
            if actual is None or actual is tried:
                raise
        if actual.name != name:
            raise Conflict(f"session {key.id!r} exists with model {actual.name!r}", code="model_mismatch")
        if named_version(self._version) not in (None, actual.version):
            raise version_mismatch(name, actual.version, self._version)
        return await self._advance(key, actual)

    async def _advance(self, key: Key, served: ModelView) -> tuple[CheckedInput, Stepped]:
        checked, inputs = await self._check(served)
        step, token = self._fields.step, self._fields.token or ANY_TOKEN
        try:
            return checked, await advance(self._request.service, served, key, operation(checked), inputs, step, token)
        except EndedOnOtherVersion:
            raise
        except UnknownSession:
            with_token, no_token = (" with this token", " and no token") if token else ("", "")
            raise UnknownSession(
                f"model {served.name!r} has no sequence {self._fields.sequence_id!r}{with_token}: it has ended or "
                f"never started; set sequence_start (the START flag){no_token} on its first request"
            ) from None

    async def _check(self, served: ModelView) -> tuple[CheckedInput, Array]:
        """Returns the checked request, and its input in the model's own type."""
        model, tensors = served.model, self._request.state.tensors
        self._request.scope[MODEL] = served.name
        values = whole_input(model, tensors)
        if values is None:
            values = await join_inputs(self._codec, model, tensors)
        checked = check_input(self._request.service, served, self._fields, values)
        self._request.hold(checked.reply_bytes)
        return checked, await self._codec.convert(encode_values, values, model, not self._fields.sequence_id)


def whole_input(model: Model, tensors: dict[str, Array]) -> Array | None:
    """The one tensor that holds all ports, or None if the tensors are the ports."""
    if len(tensors) == 1 and "input" in tensors and means_all(model, "input", "input"):
        return tensors["input"]
    check_names(model, "input", list(tensors))
    return None


def _named(model: Model, output: Array, names: Collection[str]) -> dict[str, Array]:
    whole = "output" in names and means_all(model, "output", "output")
    if whole and len(names) == 1:
        return {"output": output}
    ports = model.split_output(output)
    return {name: output if whole and name == "output" else ports[name] for name in names}


def as_triton_answers(error: QlstmError) -> QlstmError:
    error.status = 400  # Programs that were written for Triton expect this status.
    return error
