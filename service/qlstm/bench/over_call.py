"""A WebSocket to /v1/audio for each call, with raw audio both ways."""

import asyncio
import io
import math
import time
from array import array
from collections import deque
from difflib import SequenceMatcher
from http import HTTPStatus
from urllib.parse import urlencode

import httpx
import msgspec
import numpy as np
import picows
import soundfile

from qlstm.bench.check import Check, check_tokens
from qlstm.bench.load import CALL_PERIOD, PREPARED, Share
from qlstm.bench.over_stream import IN_FLIGHT, StreamLoad
from qlstm.bench.socket import Socket
from qlstm.bench.tally import Sample, Tally
from qlstm.client.calls import Array, Fields
from qlstm.errors import QlstmError

_BINARY, _TEXT = picows.WSMsgType.BINARY, picows.WSMsgType.TEXT
_SUBTYPES = {"pcm": "PCM_16", "float32": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}
_CHECKED_FRAMES = 250
# Batches round floats differently, and G.711 may then give the next code.
_AUDIO_TOLERANCE, _PROBABILITY_TOLERANCE = 0.04, 0.02
_SETTLE_SECONDS, _ENDING_TICKS = 0.3, 50  # Calls end gradually and after a pause, so as not to delay timed text.
_RESAMPLING_SECONDS = 0.01  # More than the server's resampler looks ahead


class CallSocket(Socket):
    """It is its own caller, which saves a method call for each frame."""

    def __init__(self, share: Share, tally: Tally, inputs: Array, late: int) -> None:
        super().__init__()
        self._share, self._tally, self._late = share, tally, late
        self._messages = [_encoded(share, frame) for frame in inputs]
        self._size, self._has_filter = len(self._messages[0]), "filter" in share.call_query
        self._steps = share.frame_seconds / share.step_seconds
        self._sent = self._delay = 0
        self._is_done = False
        self._first_due = 0.0
        self._lag_seconds = share.described["lag"] / share.described["sample_rate"]
        self._transcribes, self._heard = "transcribe" in share.call_query, 0.0
        self.due: deque[float] = deque()  # Of the frames whose audio has not come back
        self.replies = array("d")
        self.socket: Socket | None = None
        self.sample: Sample | None = None

    async def dial(self) -> None:
        """Leaves `socket` as None if the server has no capacity."""
        query = self._share.call_query
        if "detect" in query and (self.sample or not (self._has_filter or self._transcribes)):
            query = query | {"probabilities": "true"}
        try:
            await self.open(self._share.settings, f"/v1/audio?{urlencode(query)}")
        except picows.WSInvalidStatusError as error:
            if error.response is None or error.response.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise QlstmError(f"the server refused a call: {error} {error.raw_body or b''!r:.300}") from None
        else:
            self.socket = self

    def fall_due(self, due: float) -> None:
        if self._late:
            self._late -= 1
        elif self.socket and not self.lost:
            self._first_due = self._first_due or due
            if self._has_filter:
                self.due.append(due)
            if len(self.due) <= IN_FLIGHT:
                self._send_next()

    def end(self) -> None:
        """Only `done` shows that a recogniser has kept up, since it owes no reply to any frame."""
        if self._sent and not self.lost:
            self.due.append(time.monotonic())
            if self.sample:
                self.sample.frames = self._sent
            self._transport.send(_TEXT, b'{"type":"end"}')

    def _send_next(self) -> None:
        self._transport.send(_BINARY, self._messages[self._sent % PREPARED])
        self._sent += 1

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if frame.msg_type == _BINARY:
            self.replies.extend((self.due.popleft(), time.monotonic(), 1, self._steps))
            if frame.payload_size != self._size:
                self._tally.fail(f"a reply has {frame.payload_size} bytes; expected {self._size}")
            if self.sample and len(self.sample.outputs) < _CHECKED_FRAMES:
                self.sample.outputs.append(np.frombuffer(frame.get_payload_as_bytes(), np.uint8))
            if len(self.due) >= IN_FLIGHT:
                self._send_next()
        elif frame.msg_type == _TEXT:
            self._hear(msgspec.json.decode(frame.get_payload_as_memoryview()))
        elif not self._is_done:
            super().on_ws_frame(transport, frame)

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        if not self._is_done:
            super().on_ws_disconnected(transport)

    def _due_with(self, heard: float) -> float:
        """When the frame was due that completed so many seconds of audio."""
        seconds = self._share.frame_seconds
        return self._first_due + (math.ceil(heard / seconds - 1e-4) - 1) * seconds

    def _hear(self, event: Fields) -> None:
        share, kind = self._share, event["type"]
        if kind == "text":
            # A partial event ends with its newest token. Those after the last frame come of the closing silence.
            heard = event["end"] + self._lag_seconds
            if not event["final"] and heard < self._sent * share.frame_seconds + 1e-6:
                steps, self._heard = (heard - self._heard) / share.step_seconds, heard
                step_end = math.ceil(heard / share.step_seconds - 1e-4) * share.step_seconds
                self.replies.extend((self._due_with(step_end), time.monotonic(), 1, steps))
            if self.sample and event["time"] < _CHECKED_FRAMES * share.frame_seconds:
                self.sample.texts.append(event)
        elif kind == "done":
            self._is_done = True
            self.due.clear()
            self._transport.disconnect()
        elif kind == "ready":
            self._delay = int(event["delay"])
            if self.sample:
                self.sample.delay = self._delay
        elif kind == "probability" and not (self._transcribes and self.due):  # After `end` it hears silence.
            # It was due with the frame that completed its window, and the filter's delay.
            heard = event["time"] + share.window_seconds + self._delay / share.call_rate
            due = self._due_with(heard)
            if self._has_filter or self._transcribes:
                self._tally.detector_delays.append(max(time.monotonic() - due, 0))
            else:
                self.replies.extend((due, time.monotonic(), 1, 1))
            if self.sample and heard < _CHECKED_FRAMES * share.frame_seconds:
                self.sample.probabilities.append(event["value"])


class CallLoad(StreamLoad):
    def new_caller(self, number: int, late: int) -> CallSocket:
        return CallSocket(self._share, self._tally, self._inputs[number], late)

    async def open(self) -> None:
        self.choose_samples()  # Only those calls ask for the detector's values.
        await self.dial_all()

    async def wind_up(self) -> None:
        if "transcribe" in self._share.call_query:
            await asyncio.sleep(_SETTLE_SECONDS)
            calls = [each for each in self._callers if isinstance(each, CallSocket)]
            for tick in range(min(_ENDING_TICKS, len(calls))):
                for call in calls[tick::_ENDING_TICKS]:
                    call.end()
                await asyncio.sleep(CALL_PERIOD)


def check_calls(share: Share, samples: list[Sample]) -> Check:
    """Compares the sampled calls with their audio as one file. The difference is a share of the tolerance."""
    settings, query, frames, worst = share.settings, share.call_query, 0, 0.0
    words = different = 0
    with httpx.Client(headers=settings.headers, verify=settings.tls or True, timeout=600, trust_env=False) as http:

        def post(sent: bytes, **fields: object) -> httpx.Response:
            address = f"{settings.url.rstrip('/')}/v1/audio?{urlencode(fields)}"
            return http.post(address, content=sent).raise_for_status()

        for sample in samples:
            sent = _encoded(share, np.resize(sample.inputs, _CHECKED_FRAMES * share.frame_values))
            if sample.outputs:
                found = _decoded(share, np.concatenate(sample.outputs).tobytes())[sample.delay :]
                unheard = {name: value for name, value in query.items() if name != "detect"}
                expected = _decoded(share, post(sent, **unheard).content)[: len(found)]
                allowed = _AUDIO_TOLERANCE * np.linalg.norm(expected) + math.sqrt(len(found) + 1) / 32768
                worst, frames = (
                    max(worst, float(np.linalg.norm(found - expected) / allowed)),
                    frames + len(sample.outputs),
                )
            if sample.texts:
                found_words, right_words = _words(share, sample, post(sent, **query).json()["utterances"])
                matches = SequenceMatcher(None, found_words, right_words, autojunk=False).get_matching_blocks()
                words += (count := max(len(found_words), len(right_words)))
                different += count - sum(match.size for match in matches)
            if values := sample.probabilities:
                right = [each["value"] for each in post(sent, **query, probabilities="true").json()["probabilities"]]
                difference = np.abs(np.subtract(values, right[: len(values)])).max()
                worst, frames = max(worst, float(difference) / _PROBABILITY_TOLERANCE), frames + len(values)
    if "transcribe" in query and worst <= 1:
        return check_tokens(share.described, words, words, different)
    return Check(frames, round(worst, 4), 1.0, frames > 0 and worst <= 1)


def _words(share: Share, sample: Sample, utterances: list[Fields]) -> tuple[list[object], list[object]]:
    """The call's words and the file's, with their times, as far as the two had the same audio."""
    seconds = min(sample.frames, _CHECKED_FRAMES) * share.frame_seconds - _RESAMPLING_SECONDS
    limit = seconds - share.step_seconds - share.described["lag"] / share.described["sample_rate"]
    found, right = (
        [(word["time"], word["text"]) for each in events for word in each.get("words", ()) if word["time"] < limit]
        for events in (sample.texts, utterances)
    )
    # The last word may go on past the limit, so the last partial event before the limit stands in for it.
    found_end, right_end = [], []
    for partial in [each for each in sample.texts if not each["final"] and each["end"] < limit][-1:]:
        found_end = [partial["text"].split()[-1]]
        same = [each["text"][: len(partial["text"])] for each in utterances if each["start"] == partial["time"]]
        right_end = [text.split()[-1] for text in same]
    return [*found[:-1], *found_end], [*right[:-1], *right_end]


def _raw(share: Share) -> dict[str, object]:
    return {"samplerate": share.call_rate, "subtype": _SUBTYPES[share.load.encoding], "format": "RAW"}


def _encoded(share: Share, pcm: Array) -> bytes:
    soundfile.write(file := io.BytesIO(), pcm / 32768, **_raw(share))
    return file.getvalue()


def _decoded(share: Share, data: bytes) -> Array:
    samples: Array = soundfile.read(io.BytesIO(data), channels=1, **_raw(share))[0]
    return samples
