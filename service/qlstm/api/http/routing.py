"""What the path operations share: their route class and their dependencies."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.types import Receive, Scope, Send

from qlstm.api.http.errors import error_response
from qlstm.api.http.messages import ACCOUNT, MODEL, WireRequest
from qlstm.api.schemas import SESSION_ID_PATTERN, SESSION_ID_RULE, ErrorReply
from qlstm.api.service import Service
from qlstm.errors import QlstmError
from qlstm.sessions.errors import Unavailable

# `Access` checks the header itself, since a server may have no keys.
_BEARER = HTTPBearer(scheme_name="key", description="An API key, if the server has any", auto_error=False)
_RUNS_A_MODEL = ("/step", "/sequence", "/infer")  # The ends of those routes' paths


class WireRoute(APIRoute):
    """Reads bodies in msgpack as well as JSON, large ones off the event loop, and times its requests."""

    @property
    def label(self) -> str:
        """The route's name in the metrics."""
        return self.path

    async def decode(self, request: WireRequest, schema: Any) -> object:
        return await request.read_fields(schema)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        operate = super().get_route_handler()
        schema = self.body_field and self.body_field.field_info.annotation

        async def respond(plain: Request) -> Response:
            request = WireRequest(plain.scope, plain.receive)
            try:
                if schema is not None:
                    request.admit()  # A dependency would check the key only after the body had taken memory.
                    request.decoded = await self.decode(request, schema)
                return await operate(request)
            except (QlstmError, RequestValidationError):
                raise
            except asyncio.CancelledError:
                if not request.service.draining:
                    raise
                # The stop's deadline has passed. uvicorn would answer 500, which no client retries.
                raise Unavailable("the server stopped before it could answer") from None
            except Exception as error:
                # After a handler of Exception, uvicorn would log the message, which may quote the request's values.
                return error_response(request, error)

        return respond

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        try:
            await super().handle(scope, receive, send)
        finally:
            if ACCOUNT in scope:
                scope[ACCOUNT].close()
            service, seconds = scope["state"]["service"], time.perf_counter() - started
            service.seconds[(self.label,)].observe(seconds)
            if self.path.endswith(_RUNS_A_MODEL):
                service.model_seconds["request", scope.get(MODEL, "")].observe(seconds)


async def _service(request: WireRequest) -> Service:
    return request.service


async def _owner(request: WireRequest, _: Annotated[object, Security(_BEARER)]) -> str:
    return request.admit()


TheService = Annotated[Service, Depends(_service)]
Owner = Annotated[str, Depends(_owner)]
PathId = Annotated[str, Path(pattern=SESSION_ID_PATTERN, description=SESSION_ID_RULE)]


def new_router(*, public: bool = False, route_class: type[WireRoute] = WireRoute) -> APIRouter:
    """A public route answers without a key, under any Host, and beyond the limit on connections."""
    return APIRouter(
        route_class=route_class,
        dependencies=[] if public else [Depends(_owner)],
        responses={
            # With an entry for 4XX, FastAPI does not describe its own form of 422.
            "4XX": {"model": ErrorReply, "description": "Refused, and nothing changed"},
            "5XX": {"model": ErrorReply, "description": "The server or its device cannot work now"},
        },
    )


def bytes_content(media_type: str) -> dict[str, Any]:
    """For OpenAPI: a body that has no fields."""
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}
