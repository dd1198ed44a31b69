"""The fields of the frames that clients send to /v1/stream. docs/stream.md describes them."""

import math
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from qlstm import wire
from qlstm.api.schemas import MAX_TOKEN, InferRequest, Request, SampleRate, SessionId, StartStep, Tensor, Token, Ttl
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.messages import ANY_TOKEN, UNNUMBERED

MAX_VALUES = 16384  # Outside binary tensors. The event loop makes an object of each.

# The field `input` up to its data's first byte, as msgpack libraries write a tensor of 64 KiB or more
_LARGE_INPUT = re.compile(rb"\xa5input(\x83\xa5dtype.{5,8}\xa5shape.{2,28}?\xa4data)\xc6(.{4})", re.DOTALL)
_SEARCHED_BYTES = 1 << 18  # More than all other fields of a frame take
_STAND_IN = secrets.token_hex(12)  # A field that no client can name

Close = Sync = Request


class Hello(Request):
    model: str
    version: str | None = None
    sample_rate: SampleRate = None


class Attach(Request):
    id: SessionId | None = None
    model: str | None = None
    version: str | None = None
    ttl: Ttl = None
    resume: bool | None = None
    token: Token | None = None
    sample_rate: SampleRate = None


class Reset(Request):
    step: StartStep = None


class Step(InferRequest):
    step: StartStep = None


class Chunk(InferRequest):
    offset: StartStep = None


class Open(Request):
    ids: list[str]
    create: bool | None = None
    ttl: Ttl = None
    resume: bool | None = None
    tokens: Tensor = None


class CloseRows(Request):
    handles: Tensor


class ResetRows(CloseRows):
    steps: Tensor = None


class StepRows(ResetRows, InferRequest):
    pass


class ChunkRows(CloseRows, InferRequest):
    offsets: Tensor = None


def decode(message: bytes | memoryview | None, operations: Mapping[str, object]) -> tuple[str, dict[str, Any]]:
    """The operation and the other fields of a WebSocket message, which is None if it was text."""
    if message is None:
        raise wire.MalformedBody("the frame is text; expected a binary message that holds a msgpack map")
    fields = _decode_in_place(message) if isinstance(message, memoryview) else None
    if fields is None:
        fields = wire.decode_body(message, wire.MSGPACK, MAX_VALUES)  # type: ignore[arg-type]
    operation = fields.pop("op", None)
    if type(operation) is not str or operation not in operations:
        found = repr(operation[:40]) if type(operation) is str else "missing or not text"
        raise InvalidInput(f"op is {found}; expected one of {', '.join(operations)} here", code="invalid_field")
    return operation, fields


def _decode_in_place(message: memoryview) -> dict[str, Any] | None:
    """Fields whose `input` is a view of the message, which msgpack would copy. None for an unusual or a bad frame.

    The rest is decoded with a stand-in for that field, which comes back only if the field was where it seemed to be.
    """
    if (found := _LARGE_INPUT.search(message, 0, _SEARCHED_BYTES)) is None:
        return None
    end = found.end() + int.from_bytes(found[2])
    if not 0 <= len(message) - end <= _SEARCHED_BYTES:
        return None
    rest = b"".join((message[: found.start()], msgpack.packb(_STAND_IN), msgpack.packb(True), message[end:]))
    with suppress(QlstmError, ValueError, KeyError, TypeError):
        fields, tensor = wire.decode_body(rest, wire.MSGPACK, MAX_VALUES), msgpack.unpackb(found[1] + b"\xc0")
        values, shape = np.frombuffer(message[found.end() : end], wire.DTYPES[tensor["dtype"]]), tensor["shape"]
        is_shape = type(shape) is list and len(shape) <= wire.MAX_AXES and all(type(n) is int and n > 0 for n in shape)
        if fields.pop(_STAND_IN) and "input" not in fields and is_shape and math.prod(shape) == len(values):
            return fields | {"input": values.reshape(shape)}
    return None


def integers(value: object, name: str) -> NDArray[np.int64]:
    array = wire.unpack_tensor(value, name) if type(value) is dict else None
    if array is None or array.dtype.kind not in "iu":
        raise InvalidInput(f"{name} is no binary tensor of integers; expected int64 [rows]", code="wrong_type")
    if array.ndim != 1:
        raise InvalidInput(f"{name} has shape {list(array.shape)}; expected [rows]", code="wrong_shape")
    if array.dtype == np.uint64:
        array = np.minimum(array, np.iinfo(np.int64).max)  # Or the largest would turn into "unnumbered"
    return array.astype(np.int64, copy=False)


def starts(value: object, name: str, rows: int) -> NDArray[np.int64]:
    """The steps or offsets that the rows of a frame start from."""
    return _column(value, name, UNNUMBERED, rows, "handles")


def tokens(value: object, rows: int) -> NDArray[np.int64]:
    given = _column(value, "tokens", ANY_TOKEN, rows, "ids")
    if ((given < 0) | (given > MAX_TOKEN)).any():
        raise InvalidInput(
            f"tokens holds what is no token; expected numbers from 0 to {MAX_TOKEN}", code="out_of_range"
        )
    return given


def _column(value: object, name: str, default: int, rows: int, beside: str) -> NDArray[np.int64]:
    """An optional field with a number for each row of the field `beside`."""
    given = np.full(rows, default, np.int64) if value is None else integers(value, name)
    if len(given) != rows:
        raise InvalidInput(f"{name} has {len(given)} rows; expected {rows}, as {beside} has", code="wrong_shape")
    return given


def check_rows(rows: int, limit: int) -> None:
    if rows > limit:
        raise OverLimit(f"the frame has {rows} rows and the limit is {limit}; send them in several frames")
