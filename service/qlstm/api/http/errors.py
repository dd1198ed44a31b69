"""The exception handlers. Every error leaves as the same two fields, in the request's format."""

from collections.abc import Callable
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts

from qlstm.api.http.messages import RawResponse, error_reply, reply_type
from qlstm.api.request_log import REQUEST_ID
from qlstm.api.schemas import SESSION_ID_RULE
from qlstm.api.transport.peers import PEER
from qlstm.errors import InvalidInput, QlstmError


class UnknownRoute(QlstmError):
    status = 404
    code = "unknown_route"


class MethodNotAllowed(QlstmError):
    status = 405
    code = "method_not_allowed"


class UpgradeRequired(QlstmError):
    status = 426
    code = "upgrade_required"


def error_response(request: Request, error: Exception, *headers: tuple[bytes, bytes]) -> Response:
    shown = request.state.service.report(error, request.scope[PEER], request.scope[REQUEST_ID])
    return RawResponse(error_reply(shown, reply_type(dict(request.scope["headers"])), *headers), shown.status)


async def _refused(request: Request, error: QlstmError) -> Response:
    return error_response(request, error)


async def _invalid_parameter(request: Request, error: RequestValidationError) -> Response:
    """Handles an invalid path or query parameter. Bodies are checked as they are decoded."""
    problem = error.errors()[0]
    name, found = str(problem["loc"][-1])[:40], str(problem["input"])[:140]
    if problem["type"] == "extra_forbidden":
        message = f"the query has an unknown parameter {name!r}; expected only those that /openapi.json lists"
    elif problem["type"] == "string_pattern_mismatch":
        message = f"{name} is {found!r}, which is no valid session id; expected {SESSION_ID_RULE}"
    else:
        message = f"{name} is {found!r}; {problem['msg'].replace('Input should be', 'expected')}"
    return error_response(request, InvalidInput(message, code="invalid_field"))


async def _unknown_route(request: Request, _: Exception) -> Response:
    if request.scope["path"] == "/v1/stream":
        return _upgrade_required(request)
    message = f"there is no route {request.scope['path'][:200]!r}; /docs lists the routes"
    return error_response(request, UnknownRoute(message))


def _upgrade_required(request: Request) -> Response:
    message = (
        f"{request.scope['path']} is a WebSocket; expected the headers `Upgrade: websocket` and "
        "`Connection: Upgrade`, which a proxy in front must be told to pass on"
    )
    return error_response(request, UpgradeRequired(message), (b"upgrade", b"websocket"))


async def _wrong_method(request: Request, _: Exception) -> Response:
    if request.scope["path"] == "/v1/audio" and request.method == "GET":
        return _upgrade_required(request)
    # FastAPI would name only the methods of the path's first operation.
    path = request.scope["route"].path
    routes = [route for route in iter_route_contexts(request.app.routes) if route.path == path]
    methods = [method for route in routes for method in route.methods or ()]
    allowed = ", ".join(methods + ["HEAD"] * ("GET" in methods))
    error = MethodNotAllowed(f"this route does not take {request.method}; expected {allowed}")
    return error_response(request, error, (b"allow", allowed.encode()))


HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Any]] = {
    QlstmError: _refused,
    RequestValidationError: _invalid_parameter,
    404: _unknown_route,
    405: _wrong_method,
}
