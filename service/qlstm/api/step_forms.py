"""The bodies of small steps and of their replies, for the fast way in. Each form of binary body is checked only once.

If a reader here raises anything or returns None, the request goes to the routes instead.
"""

import weakref
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_json

from qlstm import wire
from qlstm.api.codec import INLINE_VALUES, Raw, decode_request, encode_reply
from qlstm.api.http.inference import STEP_SHAPE, check_input
from qlstm.api.http.messages import BINARY, body_type
from qlstm.api.http.steps import reply_bytes
from qlstm.api.ports import ReplyForm
from qlstm.api.schemas import AdvanceRequest, StartStep, Token, check_one_input
from qlstm.api.service import Service
from qlstm.api.v2 import bodies as v2_bodies
from qlstm.api.v2 import infer as v2
from qlstm.model import Array, Model
from qlstm.sessions.messages import ANY_TOKEN, Key, ModelView, Operation

K = TypeVar("K")
V = TypeVar("V")

_MOST_KNOWN, _MOST_FORM_BYTES = 1024, 1024
_read_numbers = TypeAdapter(tuple[StartStep, Token | None]).validator.validate_python
_pack = msgpack.Packer(default=wire.pack_tensor).pack


class Form:
    """The checked layout of a request's body and of its reply, for one model version. Many steps share it."""

    def __init__(self, model: Model, values: Array, operation: int, reply: ReplyForm, size: int) -> None:
        self.dtype, self.shape, self.data_bytes = values.dtype, values.shape, values.nbytes
        self.operation, self.reply, self.reply_bytes = operation, reply, size
        self.takes_codes = not (model.is_real(values) or model.sample_rate or model.vocabulary)

    def write(self, step: "Step", output: Array, reached: int, token: int, clipped: dict[str, int]) -> Raw:
        raise NotImplementedError


class Step(NamedTuple):
    served: ModelView
    key: Key
    form: Form
    values: Array  # As they were sent
    position: int | None
    token: int
    fields: Any = None  # The request's fields that its reply repeats


_Known = weakref.WeakKeyDictionary[ModelView, dict[bytes, Form]]


def remember(known: dict[K, V], key: K, value: V) -> V:
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = value
    return value


class _V1Form(Form):
    media_type: str

    def write(self, step: Step, output: Array, reached: int, token: int, clipped: dict[str, int]) -> Raw:
        fields = self.reply.fields(self.reply.decode(output[0]))
        fields["step"] = reached
        fields |= clipped
        is_packed = self.media_type == wire.MSGPACK
        return Raw(_pack(fields) if is_packed else encode_reply(fields, self.media_type), self.media_type)


class V1Steps:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._known: _Known = weakref.WeakKeyDictionary()

    def read(self, owner: str, session: str, headers: dict[bytes, bytes], body: bytes) -> Step | None:
        key, media_type = Key(owner, session), body_type(headers)
        if media_type is None or (served := self._engine.guess_model(key)) is None:
            return None
        rest = None
        if media_type == wire.MSGPACK and type(tensor := (found := msgpack.unpackb(body)).get("input")) is dict:
            position, token = _read_numbers((found.pop("step", None), found.pop("token", None)), strict=True)
            data, rest = tensor.pop("data"), _pack(found)
            known = self._known.get(served, {}).get(rest)
            if known and type(data) is bytes and len(data) == known.data_bytes:
                return Step(served, key, known, np.frombuffer(data, known.dtype), position, token or ANY_TOKEN)
        model, fields = served.model, decode_request(AdvanceRequest, body, media_type, INLINE_VALUES)
        check_one_input(fields)
        values = fields.input if fields.inputs is None else _join(model, fields.inputs)
        reply = check_input(model, fields, values, STEP_SHAPE)
        size = reply_bytes(self._service, model, values, reply, media_type == wire.JSON)
        form = _V1Form(model, values, Operation.STEP.value, reply, size)
        form.media_type = media_type
        if rest is not None and len(rest) <= _MOST_FORM_BYTES:
            remember(self._known.setdefault(served, {}), rest, form)
        return Step(served, key, form, values, fields.step, fields.token or ANY_TOKEN)


class _V2Form(Form):
    binary: dict[str, bool]
    _ending: bytes | None = None  # The constant end of the reply's JSON, if all of the output is binary

    def write(self, step: Step, output: Array, reached: int, token: int, clipped: dict[str, int]) -> Raw:
        output = self.reply.decode(output)
        if self._ending is not None:
            head = to_json(v2.own_fields(step.fields, clipped, step.key, reached, token))[:-1] + self._ending
            return Raw(head + output.tobytes(), BINARY, b"", ((v2_bodies.JSON_LENGTH, b"%d" % len(head)),))
        checked = v2.CheckedInput(step.served, step.fields, step.values, self.reply, self.binary, self.reply_bytes)
        fields, outputs = v2.reply_parts(checked, output, clipped, step.key, reached, token)
        reply = v2_bodies.write_small_reply(fields, outputs, self.binary)
        if all(self.binary.values()) and [each.size for each in outputs.values()] == [output.size]:
            own = to_json(v2.own_fields(step.fields, clipped, step.key, reached, token))
            self._ending = reply.body[len(own) - 1 : -output.nbytes]
        return reply


class V2Steps:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._known: _Known = weakref.WeakKeyDictionary()

    def read(self, owner: str, name: str, version: str, headers: dict[bytes, bytes], body: bytes) -> Step | None:
        request = v2_bodies.read_small_request(headers, body)
        fields, rest, data = request.fields, request.rest, request.data
        if not fields.sequence_id:
            return None
        key = Key(owner, v2.session_id(name, fields.sequence_id))
        if (served := v2.guess_model(self._engine, key, name, version, fields)) is None:
            return None
        known = self._known.get(served, {}).get(rest) if request.is_binary else None
        if known and len(data) == known.data_bytes:
            sent = np.ndarray(known.shape, known.dtype, data)
            return Step(served, key, known, sent, fields.step, fields.token or ANY_TOKEN, fields)
        model, tensors = served.model, request.tensors()
        values = whole = v2.whole_input(model, tensors)
        if values is None:
            values = _join(model, tensors)
        checked = v2.check_input(self._service, served, fields, values)
        form = _V2Form(model, values, v2.operation(checked).value, checked.form, checked.reply_bytes)
        form.binary = checked.binary
        if request.is_binary and whole is not None:
            remember(self._known.setdefault(served, {}), rest, form)
        return Step(served, key, form, values, fields.step, fields.token or ANY_TOKEN, fields)


def _join(model: Model, tensors: dict[str, Array]) -> Array:
    return wire.join_ports(tensors, [port.describe() for port in model.inputs], bool(model.sample_rate))
