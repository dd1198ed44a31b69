"""Plans for the HTTP routes. Every request that they make is safe to send again."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import httpx
import msgpack
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from websockets.exceptions import InvalidStatus

from qlstm import wire
from qlstm.client.errors import AnswerDropped, ConnectionFailed, UnexpectedReply, UnknownSession, error_from, steps_lost
from qlstm.client.plans import Attempts, Plan, Request, Settings, segment
from qlstm.errors import InvalidInput, QlstmError

Array = NDArray[Any]
Fields = dict[str, Any]
Input = ArrayLike | Mapping[str, ArrayLike]  # All ports in one array, or each by its name
Output = Any  # An array for an array, and a dictionary of arrays by port name for a mapping

_BINARY = "application/octet-stream"
_PASSING = (408, 429, 502, 503, 504)
_LONGEST_RETRY_AFTER = 30


def as_tensor(values: ArrayLike) -> Array:
    """An array keeps its type. Lists are real values, as they are on the wire."""
    if not isinstance(values, list | tuple) or (values and isinstance(values[0], np.ndarray | np.generic)):
        dtype = None
    else:
        dtype = np.float32
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the input is no array of numbers: {error}", code="wrong_type") from None


def as_tensors(values: Mapping[str, ArrayLike]) -> dict[str, Array]:
    return {name: as_tensor(each) for name, each in values.items()}


def input_fields(values: Input) -> Fields:
    return {"inputs": as_tensors(values)} if isinstance(values, Mapping) else {"input": as_tensor(values)}


def type_name(output_dtype: DTypeLike | None) -> str | None:
    """Checked here, so that no session is opened whose every step would be refused."""
    with suppress(TypeError):
        if (name := None if output_dtype is None else np.dtype(output_dtype).name) in (None, "float32", "int16"):
            return name
    raise InvalidInput(f"output_dtype is {output_dtype!r}; expected int16 for PCM, float32 or None")


def new_id() -> str:
    return uuid.uuid4().hex


def refusal(status: int, media_type: str, body: bytes) -> QlstmError:
    """The error in a reply, which may be a proxy's page."""
    with suppress(QlstmError, KeyError):
        return error_from(status, wire.decode_body(body, media_type))
    message = f"the reply has status {status} and is not a qlstm server's: {body[:200]!r}"
    return error_from(status, {"error": message, "code": UnexpectedReply.code})


def socket_failure(settings: Settings, error: Exception) -> QlstmError:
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
    return _fields((yield from exchange(settings, method, path, body, wire.MSGPACK)))


def list_models(settings: Settings) -> Plan[list[Fields]]:
    return list((yield from call(settings, "GET", "/v1/models"))["models"])


def describe_model(settings: Settings, name: str) -> Plan[Fields]:
    return call(settings, "GET", f"/v1/models/{segment(name)}")


def infer(settings: Settings, model: str, values: Input, output_dtype: DTypeLike | None) -> Plan[Output]:
    path, fields = f"/v1/models/{segment(model)}/infer", input_fields(values)
    reply = yield from call(settings, "POST", path, **fields, output_dtype=type_name(output_dtype))
    return output_of(reply, isinstance(values, Mapping))


def open_session(
    settings: Settings, model: str, session_id: str | None, version: str | None, ttl: int | None, accept_lost: bool
) -> Plan[Fields]:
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
    return _fields((yield from exchange(settings, "PUT", path, snapshot, _BINARY, {"if-none-match": "*"})))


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


def _fields(response: httpx.Response) -> Fields:
    if (found := response.headers.get("content-type")) != wire.MSGPACK:
        raise UnexpectedReply(f"{response.url} answered with {found}; expected {wire.MSGPACK} from a qlstm server")
    fields: Fields = msgpack.unpackb(response.content)
    return fields


class SessionCore:
    """What the client knows of a session. `next_step` is the number that its next request names."""

    def __init__(self, settings: Settings, fields: Fields, output_dtype: str | None = None) -> None:
        self.id: str = fields["id"]
        self.model: str = fields["model"]
        self.version: str = fields["version"]
        self.next_step: int = fields["step"]
        self.token: int | None = fields.get("token") or None  # A server that gives none would refuse one.
        self._settings, self._path = settings, session_path(self.id)
        self._output_dtype = output_dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self.model!r} at step {self.next_step}>"

    def _advance(self, route: str, values: Input) -> Plan[Output]:
        try:
            reply = yield from self._change(route, **input_fields(values), output_dtype=self._output_dtype)
            return output_of(reply, isinstance(values, Mapping))
        except AnswerDropped as error:
            self.next_step = error.step or self.next_step
            raise

    def _change(self, route: str, **fields: Any) -> Plan[Fields]:
        reply = yield from self._post(route, **fields)
        self.next_step = reply["step"]
        return reply

    def _fork(self, child: str | None) -> Plan[Fields]:
        return (yield from self._post("fork", id=new_id() if child is None else child))

    def _post(self, route: str, **fields: Any) -> Plan[Fields]:
        return call(self._settings, "POST", f"{self._path}/{route}", step=self.next_step, token=self.token, **fields)

    def _path_with_token(self, route: str = "", **parameters: object) -> str:
        return with_query(self._path + route, **parameters, token=self.token)

    def _export(self) -> Plan[bytes]:
        return (yield from exchange(self._settings, "GET", self._path_with_token("/state"), None, wire.MSGPACK)).content

    def _import(self, snapshot: bytes) -> Plan[None]:
        path = self._path_with_token("/state", step=self.next_step)
        self.next_step = _fields((yield from exchange(self._settings, "PUT", path, snapshot, _BINARY)))["step"]

    def _refresh(self) -> Plan[int]:
        self.next_step = int((yield from call(self._settings, "GET", self._path_with_token()))["step"])
        return self.next_step

    def _close(self) -> Plan[None]:
        with suppress(UnknownSession):  # An attempt whose reply was lost may have closed it.
            yield from call(self._settings, "DELETE", self._path_with_token())
