"""The fields of the frames that clients send to /v1/stream. docs/stream.md describes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm import wire
from qlstm.api.schemas import MAX_TOKEN, InferRequest, Request, SampleRate, SessionId, StartStep, Tensor, Token, Ttl
from qlstm.errors import InvalidInput
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.table import UNNUMBERED

MAX_VALUES = 16384  # Outside binary tensors. The event loop makes an object of each.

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


def decode(message: Mapping[str, Any], operations: Mapping[str, object]) -> tuple[str, dict[str, Any]]:
    """The operation and the other fields of an ASGI WebSocket message."""
    if message.get("bytes") is None:
        raise wire.MalformedBody("the frame is text; expected a binary message that holds a msgpack map")
    fields = wire.decode_body(message["bytes"], wire.MSGPACK, MAX_VALUES)
    operation = fields.pop("op", None)
    if type(operation) is not str or operation not in operations:
        found = repr(operation[:40]) if type(operation) is str else "missing or not text"
        raise InvalidInput(f"op is {found}; expected one of {', '.join(operations)} here", code="invalid_field")
    return operation, fields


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
    return np.full(rows, UNNUMBERED, np.int64) if value is None else integers(value, name)


def tokens(value: object, rows: int) -> NDArray[np.int64]:
    given = np.zeros(rows, np.int64) if value is None else integers(value, "tokens")
    if len(given) != rows:
        raise InvalidInput(f"tokens has {len(given)} rows; expected {rows}, as ids has", code="wrong_shape")
    if ((given < 0) | (given > MAX_TOKEN)).any():
        raise InvalidInput(
            f"tokens holds what is no token; expected numbers from 0 to {MAX_TOKEN}", code="out_of_range"
        )
    return given


def check_rows(rows: int, limit: int) -> None:
    if rows > limit:
        raise OverLimit(f"the frame has {rows} rows and the limit is {limit}; send them in several frames")
