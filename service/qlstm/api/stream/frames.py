"""The frames that clients send to /v1/stream, and their decoder. docs/stream.md describes them."""

import operator
import re
from functools import reduce
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from qlstm import wire
from qlstm.api import schemas
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.sessions.limits import MAX_TTL

MAX_VALUES = 16384  # Outside binary tensors. The event loop makes an object of each.
_MOST_PORTS = 1024
_INTEGER_FIELDS = ("handles", "steps", "offsets", "tokens")

_Size = Annotated[int, Meta(gt=0)]
_Position = Annotated[int, Meta(ge=0, le=schemas.MAX_STEP)] | None
_SampleRate = Annotated[int, Meta(ge=1, le=2**31)] | None
_Ttl = Annotated[int, Meta(ge=1, le=MAX_TTL)] | None


class Tensor(Struct, forbid_unknown_fields=True, gc=False):
    """A binary tensor. Its data stay in the message."""

    dtype: Literal[tuple(wire.DTYPES)]  # type: ignore[valid-type]
    shape: Annotated[tuple[_Size, ...], Meta(max_length=wire.MAX_AXES)]
    data: memoryview

    def array(self, name: str) -> Array:
        return wire.view_tensor(self.dtype, self.shape, self.data, name)


class PortTensor(Tensor):
    shape: Annotated[tuple[_Size, ...], Meta(max_length=wire.MAX_NAMED_AXES)]


class Frame(Struct, tag_field="op", forbid_unknown_fields=True, kw_only=True, gc=False):
    ack: int | None = None


class First(Frame, kw_only=True):
    key: Any = None
    version: str | None = None
    sample_rate: _SampleRate = None


class Input(Frame, kw_only=True):
    input: Tensor | None = None
    inputs: Annotated[dict[str, PortTensor], Meta(max_length=_MOST_PORTS)] | None = None
    sample_rate: _SampleRate = None
    output_dtype: Literal["float32", "float16", "int16"] | None = None
    by_name: bool | None = None


class Sync(Frame, tag="sync"):
    pass


# Simple use


class Attach(First, tag="attach"):
    id: Annotated[str, Meta(pattern=schemas.SESSION_ID_PATTERN.replace("$", r"\Z"))] | None = None
    model: str | None = None
    ttl: _Ttl = None
    resume: bool | None = None
    token: Annotated[int, Meta(ge=0, le=schemas.MAX_TOKEN)] | None = None
    offset: _Position = None


class Step(Input, tag="step"):
    position: _Position = msgspec.field(default=None, name="step")


class Chunk(Input, tag="chunk"):
    position: _Position = msgspec.field(default=None, name="offset")


class Reset(Frame, tag="reset"):
    step: _Position = None


class Close(Frame, tag="close"):
    pass


# Packed use


class Hello(First, tag="hello"):
    model: str


class Open(Frame, tag="open"):
    ids: Annotated[list[str], Meta(max_length=MAX_VALUES)]
    create: bool | None = None
    ttl: _Ttl = None
    resume: bool | None = None
    tokens: Tensor | None = None
    offsets: Tensor | None = None


class StepRows(Input, tag="step"):
    handles: Tensor
    steps: Tensor | None = None


class ChunkRows(Input, tag="chunk"):
    handles: Tensor
    offsets: Tensor | None = None


class ResetRows(Frame, tag="reset"):
    handles: Tensor
    steps: Tensor | None = None


class CloseRows(Frame, tag="close"):
    handles: Tensor


F = TypeVar("F", bound=Frame)


class Decoder(Generic[F]):
    """For the frames that may come at one point of a connection."""

    def __init__(self, *kinds: type[F]) -> None:
        self.kinds = {str(kind.__struct_config__.tag): kind for kind in kinds}
        self._decode = msgspec.msgpack.Decoder(reduce(operator.or_, kinds)).decode

    def decode(self, message: bytes | memoryview | str) -> F:
        if isinstance(message, str):
            raise wire.MalformedBody("the frame is text; expected a binary message that holds a msgpack map")
        try:
            frame: F = self._decode(message)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            return self._convert(wire.decode_body(message, wire.MSGPACK, MAX_VALUES))  # type: ignore[arg-type]
        return frame

    def _convert(self, fields: dict[str, Any]) -> F:
        """Takes a frame that has nested lists for tensors, or else says what is wrong with it."""
        operation = fields.pop("op", None)
        if type(operation) is not str or (kind := self.kinds.get(operation)) is None:
            found = repr(operation[:40]) if type(operation) is str else "missing or not text"
            raise InvalidInput(f"op is {found}; expected one of {', '.join(self.kinds)} here", code="invalid_field")
        known = kind.__struct_encode_fields__
        if unknown := [str(name)[:40] for name in fields if name not in known]:
            raise schemas.unknown_field(unknown[0], known)
        for name in _INTEGER_FIELDS:
            if fields.get(name) is not None:
                fields[name] = Tensor(**wire.pack_tensor(_unpack_integers(fields[name], name)))
        if fields.get("input") is not None:
            fields["input"] = Tensor(**wire.pack_tensor(fields["input"]))
        if type(fields.get("inputs")) is dict:
            fields["inputs"] = {name: PortTensor(**wire.pack_tensor(each)) for name, each in fields["inputs"].items()}
        try:
            return msgspec.convert(fields, kind)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).replace("`", "'").partition(" - at ")
        if (field := re.search(r"\$\.(\w+)", place)) is None:
            raise InvalidInput(problem.replace("Object missing", "the frame lacks the"), code="invalid_field")
        raise schemas.invalid_field(field[1], problem[0].lower() + problem[1:200], is_id="regex" in problem)


def integers(tensor: Tensor, name: str) -> Array:
    """A tensor with a number for each row, as int64."""
    if (array := tensor.array(name)).dtype.kind not in "iu":
        raise _not_integers(name)
    if array.ndim != 1:
        raise InvalidInput(f"{name} has shape {list(array.shape)}; expected [rows]", code="wrong_shape")
    if array.dtype == np.uint64:
        array = np.minimum(array, np.iinfo(np.int64).max)  # Or the largest would turn into "unnumbered"
    return array.astype(np.int64, copy=False)


def column(tensor: Tensor | None, name: str, default: int, rows: int) -> Array:
    """An optional field with a number for each row."""
    given = np.full(rows, default, np.int64) if tensor is None else integers(tensor, name)
    if len(given) != rows:
        message = f"{name} has {len(given)} rows; expected {rows}, one for each session of the frame"
        raise InvalidInput(message, code="wrong_shape")
    return given


def _unpack_integers(value: object, name: str) -> Array:
    if type(value) is not dict:
        raise _not_integers(name)
    return wire.unpack_tensor(value, name)


def _not_integers(name: str) -> InvalidInput:
    return InvalidInput(f"{name} is no binary tensor of integers; expected int64 [rows]", code="wrong_type")
