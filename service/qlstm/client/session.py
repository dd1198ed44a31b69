"""Plans for one session over HTTP."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qlstm import wire
from qlstm.client.audio import Converter, Packet, check_model
from qlstm.client.calls import (
    BINARY,
    Array,
    Fields,
    Input,
    Output,
    as_audio,
    call,
    describe_model,
    exchange,
    fields_of,
    input_fields,
    new_id,
    output_of,
    session_path,
    with_query,
)
from qlstm.client.encodings import AudioFormat, Bytes, is_raw
from qlstm.client.errors import AnswerDropped, Conflict, UnknownSession
from qlstm.client.plans import Plan, Settings
from qlstm.client.resampler import NO_SAMPLES

Child = TypeVar("Child", bound="SessionCore")


class _Unanswered(NamedTuple):
    """A packet whose request failed, and so may have applied. Its repeat must send the very same samples."""

    audio: Bytes | Array | None  # None for a flush
    packet: Packet

    def is_of(self, audio: Bytes | Array | None) -> bool:
        if isinstance(audio, np.ndarray) and isinstance(self.audio, np.ndarray):
            return np.array_equal(audio, self.audio)
        return type(audio) is type(self.audio) and audio == self.audio


class SessionCore:
    """What the client knows of a session. `next_step` is the number that its next request names."""

    def __init__(
        self,
        settings: Settings,
        fields: Fields,
        output_dtype: str | None = None,
        audio_format: AudioFormat | None = None,
    ) -> None:
        self.id: str = fields["id"]
        self.model: str = fields["model"]
        self.version: str = fields["version"]
        self.next_step: int = fields["step"]
        self.token: int | None = fields.get("token") or None  # A server that gives none would refuse one.
        self._settings, self._path = settings, session_path(self.id)
        self._output_dtype, self._format = output_dtype, audio_format or AudioFormat()
        self.clipped = 0  # Values that were beyond the model's calibrated range, so far
        self._description: Fields | None = None
        self._converter: Converter | None = None
        self._buffered = NO_SAMPLES  # HTTP takes only whole steps, so the rest of one waits here.
        self._unanswered: _Unanswered | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self.model!r} at step {self.next_step}>"

    def _advance(self, route: str, values: Input) -> Plan[Output]:
        if is_raw(values) or (yield from self._needs_converting()):
            return (yield from self._chunk(values))
        if len(self._buffered):
            message = (
                f"{len(self._buffered)} samples of a chunk await the rest of their step; expected a chunk or flush"
            )
            raise Conflict(message, code="partial_step")
        reply = yield from self._steps(route, **input_fields(values), output_dtype=self._output_dtype)
        return output_of(reply, isinstance(values, Mapping))

    def _needs_converting(self) -> Plan[bool]:
        if not self._format.stated:
            return False
        check_model(self._format, model := (yield from self._describe()))
        return not self._format.is_native(model["sample_rate"])

    def _steps(self, route: str, **fields: Any) -> Plan[Fields]:
        try:
            reply = yield from self._change(route, **fields)
        except AnswerDropped as error:
            self._move_to(error.step or self.next_step)
            raise
        self.clipped += reply.get("clipped", 0)
        return reply

    def _describe(self) -> Plan[Fields]:
        if self._description is None:
            self._description = yield from describe_model(self._settings, self.model, self.version)
        return self._description

    def _chunk(self, values: Input | None) -> Plan[Output]:
        """None ends the recording."""
        audio = None if values is None else as_audio(values)
        if self._converter is None:
            self._converter = Converter(self._format, (yield from self._describe()), self._output_dtype)
        converter = self._converter
        if self._unanswered is None or not self._unanswered.is_of(audio):
            self._move_to(self.next_step)
            packet = converter.end(len(self._buffered)) if audio is None else converter.take(audio)
            self._unanswered = _Unanswered(audio, packet)
        packet = self._unanswered.packet
        steps, rest = self._whole_steps(converter, packet)
        output = output_of((yield from self._steps("sequence", input=steps))) if len(steps) else None
        self._buffered, self._unanswered = rest, None
        return converter.give(packet, output)

    def _whole_steps(self, converter: Converter, packet: Packet) -> tuple[Array, Array]:
        samples = np.concatenate([self._buffered, packet.samples])
        end = len(samples) - len(samples) % converter.step_size
        return samples[:end].reshape(-1, converter.step_size), samples[end:].copy()

    def _move_to(self, step: int) -> None:
        """An unanswered packet has applied if the session has moved on. Otherwise it never came."""
        if self._converter and self._unanswered:
            if step == self.next_step:
                self._converter.take_back(self._unanswered.packet)
            else:
                self._buffered = self._whole_steps(self._converter, self._unanswered.packet)[1]
        self.next_step, self._unanswered = step, None

    def _reset(self) -> Plan[None]:
        yield from self._change("reset")
        self._drop_audio()

    def _drop_audio(self) -> None:
        self._converter, self._buffered, self._unanswered = None, NO_SAMPLES, None

    def _inherit(self, parent: "SessionCore") -> None:
        """A fork goes on from the same point in the audio."""
        self._description, self._buffered = parent._description, parent._buffered
        if parent._converter:
            self._converter = parent._converter.copy()
            if parent._unanswered:
                self._converter.take_back(parent._unanswered.packet)

    def _change(self, route: str, **fields: Any) -> Plan[Fields]:
        reply = yield from self._post(route, **fields)
        self.next_step = reply["step"]
        return reply

    def _fork(self, child: str | None, make: Callable[[Fields], Child]) -> Plan[Child]:
        session = make((yield from self._post("fork", id=new_id() if child is None else child)))
        session._inherit(self)
        return session

    def _post(self, route: str, **fields: Any) -> Plan[Fields]:
        return call(self._settings, "POST", f"{self._path}/{route}", step=self.next_step, token=self.token, **fields)

    def _path_with_token(self, route: str = "", **parameters: object) -> str:
        return with_query(self._path + route, **parameters, token=self.token)

    def _export(self) -> Plan[bytes]:
        return (yield from exchange(self._settings, "GET", self._path_with_token("/state"), None, wire.MSGPACK)).content

    def _import(self, snapshot: bytes) -> Plan[None]:
        path = self._path_with_token("/state", step=self.next_step)
        self.next_step = fields_of((yield from exchange(self._settings, "PUT", path, snapshot, BINARY)))["step"]
        self._drop_audio()

    def _refresh(self) -> Plan[int]:
        found = yield from call(self._settings, "GET", self._path_with_token())
        self._move_to(int(found["step"]))
        if found["version"] != self.version:
            self.version, self._description = found["version"], None
        return self.next_step

    def _close(self) -> Plan[None]:
        with suppress(UnknownSession):  # An attempt whose reply was lost may have closed it.
            yield from call(self._settings, "DELETE", self._path_with_token())
