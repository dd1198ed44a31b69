"""POST /v1/audio: a recording takes a call's way, as fast as the server has time for it."""

import asyncio
import io
from typing import Annotated, Any

import numpy as np
import soundfile
from fastapi import Query, Response
from pydantic import BaseModel, Field

from qlstm.api.audio.call import Call
from qlstm.api.audio.formats import FILE_HEADER
from qlstm.api.audio.query import MOST_CHANNELS, AudioQuery, parse_query
from qlstm.api.audio.turns import Event
from qlstm.api.codec import Raw
from qlstm.api.http.messages import BINARY, RawResponse, WireRequest
from qlstm.api.http.routing import bytes_content, new_router
from qlstm.errors import InvalidInput, QlstmError
from qlstm.files.wav import Sound, measure_sound, read_sound
from qlstm.sessions.messages import REVIEW_SECONDS
from qlstm.wire import to_pcm

MAX_SAMPLES = 1 << 25  # Over all channels: as many as 64 MiB of 16-bit audio hold
_PIECE_BYTES, _ROW_STEPS = 1 << 18, 256
_WAV = "audio/wav"

router = new_router()


class Speech(BaseModel):
    start: float
    end: float


class Probability(BaseModel):
    time: float
    value: float


class AudioReply(BaseModel):
    speech: list[Speech] = Field(description="In seconds")
    probabilities: list[Probability] | None = Field(None, description="Present if the query asks for them")


@router.post(
    "/v1/audio",
    response_model=AudioReply,
    responses={200: bytes_content(_WAV)},
    openapi_extra={"requestBody": {"required": True, **bytes_content(BINARY)}},
)
async def run_audio(_: Annotated[AudioQuery, Query()], request: WireRequest) -> Response:
    """Clean a recording, or find its speech. With only `filter` the answer is audio"""
    query, body = parse_query(request.scope["query_string"], needs_rate=False), await request.read_bytes()
    return await request.while_connected(_answer(request, query, body))


async def _answer(request: WireRequest, query: AudioQuery, body: bytes) -> Response:
    if request.raw_headers.get(b"content-type", b"").lower().startswith(b"multipart/") or not body:
        found = "a form" if body else "empty"
        raise InvalidInput(f"the body is {found}; expected the file itself, as `curl --data-binary @FILE` sends it")
    sound, audio = None, memoryview(body)
    if query.sample_rate is None or FILE_HEADER.match(body):
        sound = await _decode(request, query, body)
        own = {"sample_rate": sound.rate, "channels": sound.channels.shape[1], "encoding": "float32"}
        query, audio = query.model_copy(update=own), sound.channels.reshape(-1).view(np.uint8).data
    request.hold(len(audio) * (query.detect is None))
    recording = _Recording(request, query)
    output = await recording.run(audio)
    if query.detect is not None:
        return await request.reply(recording.findings())
    if sound is None:
        return RawResponse(Raw(b"", BINARY, memoryview(output)))
    wav = await request.service.codec.uploads.in_thread(request.owner, _encode, output, sound)
    return RawResponse(Raw(b"", _WAV, wav))


async def _decode(request: WireRequest, query: AudioQuery, body: bytes) -> Sound:
    uploads, owner = request.service.codec.uploads, request.owner
    extent = await uploads.in_process(owner, measure_sound, body, MAX_SAMPLES)
    for name, found in (("sample_rate", extent.rate), ("channels", extent.channels)):
        if name in query.model_fields_set and getattr(query, name) != found:
            message = (
                f"{name} is {getattr(query, name)}, but the file's is {found}; expected none, for a file with a header"
            )
            raise InvalidInput(message, code="invalid_field")
    if not extent.length or extent.channels > MOST_CHANNELS:
        found_text = f"{extent.length} samples of {extent.channels} channels"
        raise InvalidInput(f"the file has {found_text}; expected some samples, of up to {MOST_CHANNELS} channels")
    request.hold(4 * extent.length * extent.channels)
    return await uploads.in_process(owner, read_sound, body)


def _encode(output: bytearray, like: Sound) -> memoryview:
    samples, file = np.frombuffer(output, np.float32).reshape(like.channels.shape), io.BytesIO()
    subtype = "FLOAT" if like.wide else "PCM_16"
    soundfile.write(file, samples if like.wide else to_pcm(samples), like.rate, subtype, format="WAV")
    return file.getbuffer()


class _Recording:
    """The caller of a file's call."""

    def __init__(self, request: WireRequest, query: AudioQuery) -> None:
        self._service, self._query, self._call = (
            request.service,
            query,
            Call(request.service, request.owner, query, self),
        )
        self._events: list[Event] = []
        self._progressed = asyncio.Event()
        self._error: QlstmError | None = None

    async def run(self, audio: memoryview) -> bytearray:
        """Gives the filter's output, lined up with the input."""
        call, output = self._call, bytearray()
        if len(audio) % call.frame_bytes:
            message = f"the body has {len(audio)} bytes; expected whole samples of {call.frame_bytes} bytes"
            raise InvalidInput(message, code="wrong_shape")
        try:
            await call.open(is_live=False)
            call.most_steps = _ROW_STEPS
            for start in range(0, len(audio), _PIECE_BYTES):
                if self._service.live.is_late:
                    await asyncio.sleep(REVIEW_SECONDS)
                call.feed(piece := audio[start : start + _PIECE_BYTES])
                output += await self._take(len(piece))
            output += await self._take(call.end())
            while not call.has_heard_all:
                await self._wait()
        finally:
            call.close()
        del output[: call.delay * call.frame_bytes]
        return output

    def findings(self) -> dict[str, Any]:
        times = [event["time"] for event in self._events if event["type"] != "probability"]
        found: dict[str, Any] = {
            "speech": [{"start": a, "end": b} for a, b in zip(times[::2], times[1::2], strict=True)]
        }
        if self._query.probabilities:
            found["probabilities"] = [{"time": e["time"], "value": e["value"]} for e in self._events if "value" in e]
        return found

    def on_progress(self) -> None:
        self._progressed.set()

    def on_event(self, event: Event) -> None:
        self._events.append(event)

    def fail(self, error: QlstmError) -> None:
        self._error = error
        self._call.close()
        self._progressed.set()

    async def _take(self, size: int) -> bytes | bytearray:
        while (reply := self._call.take(size)) is None:
            await self._wait()
        return reply if self._query.detect is None else b""

    async def _wait(self) -> None:
        self._progressed.clear()
        await self._progressed.wait()
        if self._error is not None:
            raise self._error
