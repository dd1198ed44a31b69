"""The `/v1` routes that read and write WAV files with the code of `qlstm run`. They run no model."""

import base64
from typing import Annotated

import numpy as np
from fastapi import Query, Response
from pydantic import BaseModel, Field

from qlstm import wire
from qlstm.api.codec import Raw
from qlstm.api.http.messages import BINARY, RawResponse, WireRequest
from qlstm.api.http.recordings import decode_recording, encode_recording
from qlstm.api.http.routing import TheService, bytes_content, new_router
from qlstm.api.schemas import VersionQuery
from qlstm.errors import InvalidInput
from qlstm.files import Recording

_BASE64_SAMPLE_BYTES = 4 * 4 / 3
_PIECE_SAMPLES = 3 << 14  # A multiple of three, so that base64 pads only the last piece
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
    sample_rate: int = Field(ge=1, description="Of the file")
    wide: bool = Field(False, description=_WIDE)


@router.post("/v1/models/{name}/wav", response_model=WavReply, openapi_extra=_TAKES_BYTES)
async def read_wav(
    name: str, query: Annotated[WavQuery, Query()], request: WireRequest, service: TheService
) -> Response:
    """Read a WAV file as a model's input [T,I], by the rules of `qlstm run`. Runs nothing"""
    model = (await service.engine.find_model(name, query.version)).model
    sound = await decode_recording(request, await request.read_bytes(), model, query.channel, _BASE64_SAMPLE_BYTES)
    return RawResponse(await request.while_connected(service.codec.uploads.in_thread(request.owner, _reply, sound)))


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
    model = (await service.engine.find_model(name, query.version)).model
    if not model.gives_audio or not model.sample_rate:
        raise InvalidInput("the model gives no audio; expected one whose description has `gives_audio`")
    body, step_bytes = await request.read_bytes(), 4 * model.output.size
    if not body or len(body) % step_bytes:
        raise InvalidInput(f"the body has {len(body)} bytes; expected steps of {step_bytes} each", code="wrong_shape")
    steps = np.frombuffer(body, "<f4").reshape(-1, model.output.size)
    output = Recording(steps, query.samples, query.sample_rate, query.wide)
    return RawResponse(Raw(await encode_recording(request, output, model), _WAV))


def _reply(sound: Recording) -> Raw:
    """Encodes the samples piece by piece, since base64 holds the GIL."""
    fields = {"samples": sound.samples, "sample_rate": sound.sample_rate, "wide": sound.wide, "notes": sound.notes}
    samples, data = np.ascontiguousarray(sound.steps, "<f4").ravel(), bytearray()
    for start in range(0, len(samples), _PIECE_SAMPLES):
        data += base64.b64encode(samples[start : start + _PIECE_SAMPLES].data)
    data += b'"}'
    return Raw(wire.encode_body(fields, wire.JSON).removesuffix(b"}") + b',"data":"', wire.JSON, memoryview(data))
