"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cache, partial

from fastapi import FastAPI
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send

from qlstm import wire
from qlstm.api import console
from qlstm.api.codec import Raw
from qlstm.api.http import openapi
from qlstm.api.http.endpoint import Action, Call, Endpoint, Reply, send_error
from qlstm.api.http.routes import ROUTES
from qlstm.api.http.shortcuts import DirectApp
from qlstm.api.service import Service
from qlstm.api.stream.connection import StreamEndpoint
from qlstm.api.v2.routes import V2_ROUTES
from qlstm.errors import QlstmError


class UnknownRoute(QlstmError):
    status = 404
    code = "unknown_route"


def create_app(service: Service) -> FastAPI:
    """An application that serves sessions which are running already."""
    routes = ROUTES | V2_ROUTES
    description = cache(partial(openapi.describe, routes))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Service]]:
        with closing(service.codec):
            yield {"service": service}  # For transport/protocols.py

    async def serve_description(call: Call) -> Reply:
        return Raw(wire.encode_body(description(), wire.JSON), wire.JSON)

    async def unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app.router.not_found(scope, receive, send)
        error = UnknownRoute(f"there is no route {scope['path'][:200]!r}; /openapi.json lists the routes")
        await send_error(Call(service, scope, receive), send, error, [])

    # FastAPI's own documentation pages load scripts from a CDN, so only the description is served.
    app = DirectApp(title="qlstm", lifespan=lifespan, openapi_url=None)
    app.openapi = description  # type: ignore[method-assign]
    app.router.default = unknown_route
    for path, actions in {**routes, "/openapi.json": {"GET": Action(serve_description, wire.JSON)}}.items():
        app.router.routes.append(Route(path, Endpoint(service, path, actions)))
    for path, action in console.pages():  # They share one label in the metrics.
        app.router.routes.append(Route(path, Endpoint(service, "/", {"GET": action})))
    app.router.routes.append(WebSocketRoute("/v1/stream", StreamEndpoint(service)))
    return app
