"""Plans for the HTTP routes. Every request that they make is safe to send again."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import httpx
import msgpack
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from websockets.exceptions import ConnectionClosed, InvalidStatus

from qlstm import wire
from qlstm.client.audio import check_model
from qlstm.client.encodings import AudioFormat, Bytes, is_raw
from qlstm.client.errors import AT_CAPACITY, ConnectionFailed, UnexpectedReply, error_from, steps_lost
from qlstm.client.plans import Attempts, Plan, Request, Settings, segment
from qlstm.errors import InvalidInput, QlstmError

Array = NDArray[Any]
Fields = dict[str, Any]
Audio = ArrayLike | Bytes
Input = Audio | Mapping[str, ArrayLike]  # All ports in one array, or each by its name
Recording = Bytes | str | PathLike[str]  # A file's content, or its path
Output = Any  # An array for an array, and a dictionary of arrays by port name for a mapping

BINARY = "application/octet-stream"
_PASSING = (408, 429, 502, 503, 504)
_LONGEST_RETRY_AFTER = 30


def as_tensor(values: Audio) -> Array:
    """An array keeps its type. Lists and Python's numbers are real values, and a masked value is NaN."""
    if isinstance(values, bytes | bytearray):
        message = "the input is bytes; expected an array, since only a session or a simple stream takes raw audio"
        raise InvalidInput(message, code="wrong_type")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.where(values.mask, np.float32(np.nan), values.data)
    if isinstance(values, list | tuple) and values and isinstance(values[0], np.ndarray | np.generic):
        values = [
            as_tensor(each).reshape(each.shape) if isinstance(each, np.ma.MaskedArray) else each for each in values
        ]
        dtype = None
    else:
        real = isinstance(values, list | tuple | int | float) and not isinstance(values, np.generic)
        dtype = np.float32 if real else None
    try:
        return np.atleast_1d(np.asarray(values, dtype))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the input is no array of numbers: {error}", code="wrong_type") from None


def as_audio(values: Input) -> bytes | Array:
    """A copy, since callers fill their buffers again."""
    if isinstance(values, Mapping):
        raise InvalidInput("the audio is given by port name; expected bytes or one array", code="wrong_type")
    return bytes(values) if is_raw(values) else as_tensor(values).copy()


def as_tensors(values: Mapping[str, ArrayLike]) -> dict[str, Array]:
    return {name: as_tensor(each) for name, each in values.items()}


def input_fields(values: Input) -> Fields:
    return {"inputs": as_tensors(values)} if isinstance(values, Mapping) else {"input": as_tensor(values)}


def type_name(output_dtype: DTypeLike | None) -> str | None:
    """Checked here, so that no session is opened whose every step would be refused."""
    with suppress(TypeError):
        name = None if output_dtype is None else np.dtype(output_dtype).name
        if name in (None, "float32", "float16", "int16"):
            return name
    raise InvalidInput(f"output_dtype is {output_dtype!r}; expected int16 for PCM, float32, float16 or None")


def new_id() -> str:
    return uuid.uuid4().hex


def refusal(status: int, media_type: str, body: bytes) -> QlstmError:
    """The error in a reply, which may be a proxy's page."""
    with suppress(QlstmError, KeyError):
        return error_from(status, wire.decode_body(body, media_type))
    message = f"the reply has status {status} and is not a qlstm server's: {body[:200]!r}"
    return error_from(status, {"error": message, "code": UnexpectedReply.code})


def socket_failure(settings: Settings, error: Exception) -> QlstmError:
    if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.reason == AT_CAPACITY:
        message = "the server ended this stream to keep its others on time; resume later, or on another replica"
        return error_from(None, {"error": message, "code": AT_CAPACITY})
    if not isinstance(error, InvalidStatus):
        return settings.unreachable(error)
    response = error.response
    return refusal(response.status_code, response.headers.get("content-type", ""), bytes(response.body))


def exchange(
    settings: Settings, method: str, path: str, body: bytes | None, media_type: str, condition: Fields | None = None
) -> Plan[httpx.Response]:
    headers = {**settings.headers, **(condition or {}), "accept": wire.MSGPACK, "content-type": media_type}
    attempts = Attempts(settings)
    while True:
        try:
            response: httpx.Response = yield Request(method, settings.url + path, body, headers)
        except ConnectionFailed as lost:
            yield attempts.after(lost)
            continue
        if response.status_code == 200:
            settings.reached = True
            return response
        error = refusal(response.status_code, response.headers.get("content-type", ""), response.content)
        if response.status_code not in _PASSING:
            raise error
        asked = response.headers.get("retry-after", "")
        yield attempts.after(error, min(int(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else 0)


def call(settings: Settings, method: str, path: str, **fields: Any) -> Plan[Fields]:
    fields = {name: value for name, value in fields.items() if value is not None}
    body = wire.encode_body(fields, wire.MSGPACK) if fields else None
    return fields_of((yield from exchange(settings, method, path, body, wire.MSGPACK)))


def list_models(settings: Settings) -> Plan[list[Fields]]:
    return list((yield from call(settings, "GET", "/v1/models"))["models"])


def describe_model(settings: Settings, name: str, version: str | None = None) -> Plan[Fields]:
    return call(settings, "GET", with_query(f"/v1/models/{segment(name)}", version=version))


def check_format(settings: Settings, model: str, version: str | None, audio_format: AudioFormat) -> Plan[None]:
    """Before a session is opened whose every packet would be refused."""
    if audio_format.stated:
        check_model(audio_format, (yield from describe_model(settings, model, version)))


def infer(
    settings: Settings, model: str, values: Input, output_dtype: DTypeLike | None, sample_rate: int | None
) -> Plan[Output]:
    path, fields = f"/v1/models/{segment(model)}/infer", input_fields(values)
    reply = yield from call(
        settings, "POST", path, **fields, output_dtype=type_name(output_dtype), sample_rate=sample_rate
    )
    settings.clipped += reply.get("clipped", 0)
    return output_of(reply, isinstance(values, Mapping))


def open_session(
    settings: Settings,
    model: str,
    session_id: str | None,
    version: str | None,
    ttl: int | None,
    accept_lost: bool,
    audio_format: AudioFormat,
) -> Plan[Fields]:
    yield from check_format(settings, model, version, audio_format)
    # With the id chosen here, a repeat finds the session that the lost attempt opened.
    path = session_path(new_id() if session_id is None else session_id)
    session = yield from call(settings, "PUT", path, model=model, version=version, ttl=ttl)
    # The server cannot refuse for us: we would number the next step from its own count.
    if session.get("steps_lost") and not accept_lost:
        raise steps_lost(session["id"], session["step"])
    return session


def restore(settings: Settings, snapshot: bytes, session_id: str | None) -> Plan[Fields]:
    path = f"{session_path(new_id() if session_id is None else session_id)}/state?step=0"
    # There is no token yet, so this is what keeps a late attempt from overwriting a later session.
    return fields_of((yield from exchange(settings, "PUT", path, snapshot, BINARY, {"if-none-match": "*"})))


def clean(settings: Settings, recording: Recording, query: Fields) -> Plan[bytes]:
    return (yield from _post_audio(settings, recording, query)).content


def findings(settings: Settings, recording: Recording, query: Fields) -> Plan[Fields]:
    return fields_of((yield from _post_audio(settings, recording, query)))


def _post_audio(settings: Settings, recording: Recording, query: Fields) -> Plan[httpx.Response]:
    body = Path(recording).read_bytes() if isinstance(recording, str | PathLike) else bytes(recording)
    return exchange(settings, "POST", with_query("/v1/audio", **query), body, BINARY)


def with_query(path: str, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{path}?{query}" if query else path


def session_path(session_id: str) -> str:
    return f"/v1/sessions/{segment(session_id)}"


def output_of(reply: Fields, by_name: bool = False) -> Output:
    """Copies, since the views are read-only."""
    if by_name:
        return {name: each.copy() for name, each in wire.unpack_ports(reply["outputs"], "outputs").items()}
    return wire.unpack_tensor(reply["output"]).copy()


def fields_of(response: httpx.Response) -> Fields:
    if (found := response.headers.get("content-type")) != wire.MSGPACK:
        raise UnexpectedReply(f"{response.url} answered with {found}; expected {wire.MSGPACK} from a qlstm server")
    fields: Fields = msgpack.unpackb(response.content)
    return fields
