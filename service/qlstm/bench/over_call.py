"""A WebSocket to /v1/audio for each call, with raw audio both ways."""

import io
import json
import math
import time
from array import array
from collections import deque
from http import HTTPStatus
from urllib.parse import urlencode

import httpx
import numpy as np
import picows
import soundfile

from qlstm.bench.check import Check
from qlstm.bench.load import PREPARED, Share
from qlstm.bench.over_stream import IN_FLIGHT, StreamLoad
from qlstm.bench.socket import Socket
from qlstm.bench.tally import Sample, Tally
from qlstm.client.calls import Array
from qlstm.errors import QlstmError

_BINARY, _TEXT = picows.WSMsgType.BINARY, picows.WSMsgType.TEXT
_SUBTYPES = {"pcm": "PCM_16", "float32": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}
_CHECKED_FRAMES = 250
# Batches round floats differently, and G.711 may then give the next code.
_AUDIO_TOLERANCE, _PROBABILITY_TOLERANCE = 0.04, 0.02


class CallSocket(Socket):
    """It is its own caller, which saves a method call for each frame."""

    def __init__(self, share: Share, tally: Tally, inputs: Array, late: int) -> None:
        super().__init__()
        self._share, self._tally, self._late = share, tally, late
        self._messages = [_encoded(share, frame) for frame in inputs]
        self._size, self._has_filter = len(self._messages[0]), "filter" in share.call_query
        self._steps = share.frame_seconds / share.step_seconds
        self._sent = self._delay = 0
        self._first_due = 0.0
        self.due: deque[float] = deque()  # Of the frames whose audio has not come back
        self.replies = array("d")
        self.socket: Socket | None = None
        self.sample: Sample | None = None

    async def dial(self) -> None:
        """Leaves `socket` as None if the server has no capacity."""
        query = self._share.call_query
        if "detect" in query and (self.sample or not self._has_filter):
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
            self._hear(**json.loads(frame.get_payload_as_bytes()))
        else:
            super().on_ws_frame(transport, frame)

    def _hear(self, type: str, **event: float) -> None:
        share = self._share
        if type == "ready":
            self._delay = int(event["delay"])
            if self.sample:
                self.sample.delay = self._delay
        elif type == "probability":
            # It was due with the frame that completed its window, and the filter's delay.
            heard = event["time"] + share.window_seconds + self._delay / share.call_rate
            due = self._first_due + (math.ceil(heard / share.frame_seconds - 1e-6) - 1) * share.frame_seconds
            if self._has_filter:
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


def check_calls(share: Share, samples: list[Sample]) -> Check:
    """Compares the sampled calls with their audio as one file. The difference is a share of the tolerance."""
    settings, query, frames, worst = share.settings, share.call_query, 0, 0.0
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
            if values := sample.probabilities:
                right = [each["value"] for each in post(sent, **query, probabilities="true").json()["probabilities"]]
                difference = np.abs(np.subtract(values, right[: len(values)])).max()
                worst, frames = max(worst, float(difference) / _PROBABILITY_TOLERANCE), frames + len(values)
    return Check(frames, round(worst, 4), 1.0, frames > 0 and worst <= 1)


def _raw(share: Share) -> dict[str, object]:
    return {"samplerate": share.call_rate, "subtype": _SUBTYPES[share.load.encoding], "format": "RAW"}


def _encoded(share: Share, pcm: Array) -> bytes:
    soundfile.write(file := io.BytesIO(), pcm / 32768, **_raw(share))
    return file.getvalue()


def _decoded(share: Share, data: bytes) -> Array:
    samples: Array = soundfile.read(io.BytesIO(data), channels=1, **_raw(share))[0]
    return samples
