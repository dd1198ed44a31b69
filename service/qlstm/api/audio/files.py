"""POST /v1/audio: a recording takes a call's way, as fast as the server has time for it."""

import asyncio
import io
import math
from array import array
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated, Any

import msgspec
import numpy as np
import soundfile
from fastapi import Query, Response
from pydantic import BaseModel, Field

from qlstm import wire
from qlstm.api.audio.call import Call
from qlstm.api.audio.formats import FILE_HEADER
from qlstm.api.audio.query import MOST_CHANNELS, AudioQuery, parse_query
from qlstm.api.codec import INLINE_VALUES, Raw
from qlstm.api.http.messages import BINARY, RawResponse, WireRequest, reply_type
from qlstm.api.http.routing import bytes_content, new_router
from qlstm.errors import InvalidInput, QlstmError
from qlstm.files.sound import Extent, Sound, measure_sound, read_sound
from qlstm.model.transcript import in_order, tail_samples, whole_text
from qlstm.model.turns import Event
from qlstm.sessions.messages import REVIEW_SECONDS

MAX_SAMPLES = 1 << 25  # Over all channels: as many as 64 MiB of 16-bit audio hold
_SAMPLE_BYTES = 8  # A float32, and its copy: first from the process that decodes it, and later in the answer
_WINDOW_BYTES = 128  # What a detector's window may add to the findings and to their JSON
_TOKEN_BYTES = 384  # The same for a recogniser's frame, which may be a whole utterance
_TOKEN_COPIES = 5  # Of its text: two in the findings, and three in their JSON
_PIECE_BYTES, _ROW_STEPS = 1 << 18, 256
_PIECE_SECONDS = 4  # This bounds what a piece at a low rate grows to at the model's rate.
_WAV = "audio/wav"

router = new_router()


class Speech(BaseModel):
    start: float
    end: float


class Probability(BaseModel):
    time: float
    value: float


class Word(BaseModel):
    text: str
    time: float


class Utterance(BaseModel):
    text: str
    start: float
    end: float
    words: list[Word]
    channel: int | None = Field(None, description="From 1. Present if there are several")
    joins: bool | None = Field(None, description="Present if no space belongs between it and its channel's last one")


class AudioReply(BaseModel):
    speech: list[Speech] | None = Field(None, description="In seconds. Present with `detect`")
    text: str | None = Field(None, description="Present with `transcribe`, as are the utterances")
    utterances: list[Utterance] | None = None
    probabilities: list[Probability] | None = Field(None, description="Present if the query asks for them")
    clipped: int = Field(0, description="Present if values were clipped to a model's calibrated range")


@router.post(
    "/v1/audio",
    response_model=AudioReply,
    responses={200: bytes_content(_WAV)},
    openapi_extra={"requestBody": {"required": True, **bytes_content(BINARY)}},
)
async def run_audio(_: Annotated[AudioQuery, Query()], request: WireRequest) -> Response:
    """Clean a recording, find its speech or transcribe it. With only `filter` the answer is audio"""
    query, body = parse_query(request.scope["query_string"], needs_rate=False), await request.read_bytes()
    return RawResponse(await request.while_connected(_answer(request, query, body)))


async def _answer(request: WireRequest, query: AudioQuery, body: bytes) -> Raw:
    """The models, the rate and the memory are all checked before a file's samples are kept."""
    if request.raw_headers.get(b"content-type", b"").lower().startswith(b"multipart/") or not body:
        found = "a form" if body else "empty"
        raise InvalidInput(f"the body is {found}; expected the file itself, as `curl --data-binary @FILE` sends it")
    extent = None
    if query.sample_rate is None or FILE_HEADER.match(body):
        extent = await _measure(request, query, body)
        own = {"sample_rate": extent.rate, "channels": extent.channels, "encoding": "float32"}
        query = query.model_copy(update=own)
    recording = _Recording(request, query)
    with closing(recording.call) as call:
        if extent is None and len(body) % call.frame_bytes:
            message = f"the body has {len(body)} bytes; expected whole samples of {call.frame_bytes} bytes"
            raise InvalidInput(message, code="wrong_shape")
        await call.open(is_live=False)
        seconds = (extent.length if extent else len(body) // call.frame_bytes) / call.rate
        gives_audio = query.detect is None and query.transcribe is None
        request.hold(await _findings_bytes(request, query, seconds))
        if extent is None:
            request.hold(len(body) if gives_audio else 0)
            sound, audio = None, memoryview(body)
        else:
            request.hold(_SAMPLE_BYTES * extent.length * extent.channels)
            sound = await request.service.codec.uploads.in_process(request.owner, read_sound, body)
            audio = sound.channels.reshape(-1).view(np.uint8).data
        if not gives_audio:
            return await recording.findings(audio)
        if sound is not None:
            media_type, output = _WAV, await _as_wav(recording.run(audio), sound)
        else:
            media_type, output = BINARY, await _as_samples(recording.run(audio))
        return Raw(b"", media_type, output, ((b"x-clipped", b"%d" % call.clipped),) if call.clipped else ())


async def _findings_bytes(request: WireRequest, query: AudioQuery, seconds: float) -> int:
    total = 0
    for name in filter(None, (query.detect, query.transcribe)):
        model = (await request.service.engine.find_model(name)).model
        samples, step_bytes = seconds * (model.sample_rate or 0), _WINDOW_BYTES
        if model.tokens:
            longest = max(len(token.encode()) for token in model.tokens)
            samples += tail_samples(model)
            step_bytes = (_TOKEN_BYTES + _TOKEN_COPIES * longest) * model.output.size * query.channels
        total += step_bytes * math.ceil(samples / model.input.size)
    return total


async def _measure(request: WireRequest, query: AudioQuery, body: bytes) -> Extent:
    extent = await request.service.codec.uploads.in_process(request.owner, measure_sound, body, MAX_SAMPLES)
    for name, found in (("sample_rate", extent.rate), ("channels", extent.channels)):
        if name in query.model_fields_set and getattr(query, name) != found:
            message = (
                f"{name} is {getattr(query, name)}, but the file's is {found}; expected none, for a file with a header"
            )
            raise InvalidInput(message, code="invalid_field")
    if extent.channels > MOST_CHANNELS:
        raise InvalidInput(f"the file has {extent.channels} channels; expected up to {MOST_CHANNELS} channels")
    return extent


async def _as_samples(pieces: AsyncIterator[bytearray]) -> memoryview:
    output = bytearray()
    async for piece in pieces:
        output += piece
    return memoryview(output)


async def _as_wav(pieces: AsyncIterator[bytearray], like: Sound) -> memoryview:
    data, channels = io.BytesIO(), like.channels.shape[1]
    with soundfile.SoundFile(data, "w", like.rate, channels, "FLOAT" if like.wide else "PCM_16", format="WAV") as file:
        async for piece in pieces:
            samples = np.frombuffer(piece, np.float32).reshape(-1, channels)
            file.write(samples if like.wide else wire.to_pcm(samples))
    return data.getbuffer()


def _encode_findings(
    asked: set[str],
    turns: "array[float]",
    probabilities: "array[float]",
    finals: bytearray,
    clipped: int,
    media_type: str,
) -> bytes:
    def pairs(numbers: "array[float]", *names: str) -> list[dict[str, float]]:
        return [dict(zip(names, pair, strict=True)) for pair in zip(numbers[::2], numbers[1::2], strict=True)]

    found: dict[str, Any] = {"clipped": clipped} if clipped else {}
    if "detect" in asked:
        found["speech"] = pairs(turns, "start", "end")
        if "probabilities" in asked:
            found["probabilities"] = pairs(probabilities, "time", "value")
    if "transcribe" in asked:
        events = in_order(msgspec.json.Decoder().decode_lines(finals))
        found["text"] = whole_text(events)
        found["utterances"] = [
            {"start" if name == "time" else name: each[name] for name in each if name not in ("type", "final")}
            for each in events
        ]
    return wire.encode_body(found, media_type)


class _Recording:
    """The caller of a file's call."""

    def __init__(self, request: WireRequest, query: AudioQuery) -> None:
        self._request, self._query = request, query
        self.call = Call(request.service, request.owner, query, self)
        self.call.most_steps = _ROW_STEPS
        self._turns = array("d")  # A start and an end for each
        self._probabilities = array("d")  # A time and a value for each
        self._finals = bytearray()  # A line of JSON for each utterance, which is far smaller than its objects
        self._progressed = asyncio.Event()
        self._error: QlstmError | None = None

    async def run(self, audio: memoryview) -> AsyncIterator[bytearray]:
        """Yields the filter's output in whole samples, lined up with the input."""
        call = self.call
        size = min(_PIECE_BYTES // call.frame_bytes, _PIECE_SECONDS * call.rate) * call.frame_bytes
        early = call.delay * call.frame_bytes
        for start in range(0, len(audio), size):
            # Even a piece that needs no step, at a very high rate, must let other requests in.
            await asyncio.sleep(REVIEW_SECONDS if self._request.service.live.is_late else 0)
            self._check()
            call.feed(piece := audio[start : start + size])
            yield (await self._take(len(piece)))[early:]
            early = max(early - len(piece), 0)
        yield (await self._take(call.end()))[early:]
        while not call.has_heard_all:
            await self._wait()

    async def findings(self, audio: memoryview) -> Raw:
        async for _ in self.run(audio):
            pass
        request, media_type = self._request, reply_type(self._request.raw_headers)
        asked = {name for name, value in self._query if value}
        found = asked, self._turns, self._probabilities, self._finals, self.call.clipped, media_type
        if len(self._turns) + len(self._probabilities) + len(self._finals) // 8 <= INLINE_VALUES:
            return Raw(_encode_findings(*found), media_type)
        return Raw(await request.service.codec.uploads.in_process(request.owner, _encode_findings, *found), media_type)

    def on_progress(self) -> None:
        self._progressed.set()

    def on_event(self, event: Event) -> None:
        if event["type"] == "probability":
            self._probabilities.extend((event["time"], event["value"]))
        elif event["type"] == "text":
            self._finals += msgspec.json.encode(event) + b"\n"
        else:
            self._turns.append(event["time"])

    def fail(self, error: QlstmError) -> None:
        self._error = error
        self.call.close()
        self._progressed.set()

    async def _take(self, size: int) -> bytearray:
        while (reply := self.call.take(size)) is None:
            await self._wait()
        return reply

    async def _wait(self) -> None:
        self._progressed.clear()
        await self._progressed.wait()
        self._check()

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
