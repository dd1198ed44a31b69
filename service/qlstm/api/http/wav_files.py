"""The `/v1` routes that read and write WAV files with the code of `qlstm run`. They run no model."""

import asyncio
import base64
from typing import Annotated

import numpy as np
from fastapi import Query, Response
from pydantic import BaseModel, Field

from qlstm import wire
from qlstm.api.codec import Raw
from qlstm.api.http.messages import BINARY, RawResponse, WireRequest
from qlstm.api.http.routing import TheService, bytes_content, new_router
from qlstm.api.schemas import VersionQuery
from qlstm.errors import InvalidInput
from qlstm.files import Recording, TooMuchSound, check_rate, checked_steps, encode_wav, parse_wav
from qlstm.model import Array

MAX_SAMPLES = 1 << 25  # Over all channels: as many as 64 MiB of 16-bit audio hold
_MAX_SAMPLE_RATE = 768_000
_WAV = "audio/wav"
_TAKES_BYTES = {"requestBody": {"required": True, **bytes_content(BINARY)}}
_WIDE = "Whether samples have more than 16 bits"

router = new_router()


class WavQuery(VersionQuery):
    channel: int | None = Field(None, ge=1, description="The channel to read, from 1. Without it they are mixed")


class WavReply(BaseModel):
    data: str = Field(description="The steps [T,I] as little-endian float32, in base64")
    samples: int = Field(description="In each channel of the file")
    sample_rate: int = Field(description="Of the file")
    wide: bool = Field(description=_WIDE)
    notes: list[str]


class WavOutputQuery(VersionQuery):
    samples: int = Field(ge=1, description="In each channel of the file")
    sample_rate: int = Field(ge=1, le=_MAX_SAMPLE_RATE, description="Of the file")
    wide: bool = Field(False, description=_WIDE)


@router.post("/v1/models/{name}/wav", response_model=WavReply, openapi_extra=_TAKES_BYTES)
async def read_wav(
    name: str, query: Annotated[WavQuery, Query()], request: WireRequest, service: TheService
) -> Response:
    """Read a WAV file as a model's input [T,I], by the rules of `qlstm run`. Runs nothing"""
    model, codec = (await service.sessions.find_model(name, query.version)).model, service.codec
    body = await request.read_bytes()
    sound = await codec.in_process(parse_wav, body, model.sample_rate, model.inputs, query.channel, MAX_SAMPLES)
    request.hold(sound.steps.nbytes * 4 // 3)
    steps = await codec.convert(checked_steps, sound.steps, model)
    return RawResponse(Raw(await codec.in_process(_encode_reply, steps, sound._replace(steps=steps[:0])), wire.JSON))


@router.post(
    "/v1/models/{name}/wav/output",
    response_class=Response,
    responses={200: bytes_content(_WAV)},
    openapi_extra=_TAKES_BYTES,
)
async def write_wav(
    name: str, query: Annotated[WavOutputQuery, Query()], request: WireRequest, service: TheService
) -> Response:
    """Make the WAV file of `qlstm run` from a model's output [T,O], sent as little-endian float32. Runs nothing"""
    model = (await service.sessions.find_model(name, query.version)).model
    if not model.gives_audio or not model.sample_rate:
        raise InvalidInput("the model gives no audio; expected one whose description has `gives_audio`")
    check_rate(query.sample_rate, model.sample_rate)
    body, step_bytes = await request.read_bytes(), 4 * model.output.size
    if not body or len(body) % step_bytes:
        raise InvalidInput(f"the body has {len(body)} bytes; expected steps of {step_bytes} each", code="wrong_shape")
    steps = np.frombuffer(body, "<f4").reshape(-1, model.output.size)
    if not await service.codec.convert(lambda values: np.isfinite(values).all(), steps):
        raise InvalidInput("the body holds NaN or infinity; expected samples", code="not_finite")
    most = max(query.samples * len(model.outputs), steps.size * query.sample_rate // model.sample_rate)
    if most > MAX_SAMPLES:
        raise TooMuchSound
    request.hold(4 * most)
    like = Recording(steps, query.samples, query.sample_rate, query.wide)
    return RawResponse(Raw(await asyncio.to_thread(encode_wav, steps, model, like), _WAV))


def _encode_reply(steps: Array, sound: Recording) -> bytes:
    data = base64.b64encode(steps.astype("<f4").tobytes()).decode()
    fields = {"samples": sound.samples, "sample_rate": sound.sample_rate, "wide": sound.wide, "notes": sound.notes}
    return wire.encode_body({"data": data, **fields}, wire.JSON)
