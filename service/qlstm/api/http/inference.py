"""The `/v1` routes that run a model."""

from typing import Any

from fastapi import Response

from qlstm import wire
from qlstm.api import schemas
from qlstm.api.http.messages import MODEL, WireRequest, body_type
from qlstm.api.http.routing import Owner, PathId, new_router
from qlstm.api.http.steps import advance, check_shape, clipped_field, reply_bytes
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.errors import InvalidInput
from qlstm.model import Array, Model
from qlstm.sessions.errors import OverLimit, UnknownSession
from qlstm.sessions.inputs import encode_values
from qlstm.sessions.messages import ANY_TOKEN, Key, ModelView, Operation

STEP_PATH = "/v1/sessions/{id}/step"
STEP_SHAPE = (1,), "[{}]; several steps go to /sequence"  # The allowed numbers of axes, and the error's hint
_SEQUENCE_SHAPE = (2,), "[steps, {}]"
_INFER_SHAPE = (2, 3), "[steps, {0}] or [sequences, steps, {0}]"
_Shape = tuple[tuple[int, ...], str]

router = new_router()


@router.post(STEP_PATH, response_model=schemas.AdvanceReply)
async def step(id: PathId, fields: schemas.AdvanceRequest, request: WireRequest, owner: Owner) -> Response:
    """Advance a session by one step: input [I], output [O]"""
    return await request.reply(await _advance(request, Key(owner, id), fields, Operation.STEP))


@router.post("/v1/sessions/{id}/sequence", response_model=schemas.AdvanceReply)
async def sequence(id: PathId, fields: schemas.AdvanceRequest, request: WireRequest, owner: Owner) -> Response:
    """Advance a session by several steps, all or none: input [T,I], output [T,O]"""
    return await request.reply(await _advance(request, Key(owner, id), fields, Operation.SEQUENCE))


@router.post("/v1/models/{name}/infer", response_model=schemas.InferReply)
async def infer(name: str, fields: schemas.InferRequest, request: WireRequest, owner: Owner) -> Response:
    """Run sequences from a fresh state: input [T,I] or [B,T,I]"""
    schemas.check_one_input(fields)
    engine = request.service.engine
    served = engine.current.get(name) or await engine.find_model(name)
    values, inputs, form = await _read_input(request, served, fields, _INFER_SHAPE)
    batch = inputs if inputs.ndim == 3 else inputs[None]
    output, on_device = await request.while_connected(engine.call.infer(served.id, batch, owner, form.dtype))
    output = await request.service.codec.convert(form.decode, output)
    clipped = await clipped_field(request.service, served, values, on_device)
    return await request.reply(form.fields(output if inputs.ndim == 3 else output[0]) | clipped)


def check_input(model: Model, fields: schemas.InferRequest, values: Array, shape: _Shape) -> ReplyForm:
    """Checks the input, with all ports joined in `values`, and returns the form of the reply."""
    check_sample_rate(model, fields.sample_rate)
    form = ReplyForm(model, values, fields.output_dtype, fields.by_name, fields.inputs is not None)
    check_shape(model, values, *shape)
    return form


async def _advance(
    request: WireRequest, key: Key, fields: schemas.AdvanceRequest, operation: Operation
) -> dict[str, Any]:
    schemas.check_one_input(fields)
    engine, token, single = request.service.engine, fields.token or ANY_TOKEN, operation == Operation.STEP
    shape = STEP_SHAPE if single else _SEQUENCE_SHAPE
    served = engine.guess_model(key) or await engine.model_of(key, token)
    while True:
        try:
            values, inputs, form = await _read_input(request, served, fields, shape)
            output, reached, _, on_device = await advance(
                request.service, served, key, operation, inputs, fields.step, token
            )
            break
        except (InvalidInput, UnknownSession, OverLimit):
            # The model was a guess: the session may have another, or have been made anew through another worker.
            if (actual := await engine.model_of(key, token)) is served:
                raise
            served = actual
    if form.converts:
        output = await request.service.codec.convert(form.decode, output)
    clipped = await clipped_field(request.service, served, values, on_device)
    return form.fields(output[0] if single else output) | {"step": reached} | clipped


async def _read_input(
    request: WireRequest, served: ModelView, fields: schemas.InferRequest, shape: _Shape
) -> tuple[Array, Array, ReplyForm]:
    """Returns the input twice: as it was sent, and in the model's own type."""
    service, model = request.service, served.model
    request.scope[MODEL] = served.name
    values = fields.input if fields.inputs is None else await join_inputs(service.codec, model, fields.inputs)
    form = check_input(model, fields, values, shape)
    request.hold(reply_bytes(service, model, values, form, body_type(request.raw_headers) == wire.JSON))
    return values, await service.codec.convert(encode_values, values, model, shape is _INFER_SHAPE), form
