"""A short way through FastAPI to an Endpoint. With a request a step, the web stack costs more than the model does."""

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from qlstm.api.http.endpoint import Endpoint

ENDPOINT = "qlstm.endpoint"  # In the ASGI scope of a routed request, for the repeats of its head


class DirectApp(FastAPI):
    """Calls an Endpoint without FastAPI's built-in middleware, whose error handling it has itself.

    Once any middleware is added, requests take the usual way, so that none is skipped.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self.user_middleware:
            for route in self.router.routes:
                if type(route) is Route and (match := route.path_regex.match(scope["path"])):
                    if type(route.app) is not Endpoint:
                        break
                    scope["path_params"], scope[ENDPOINT] = match.groupdict(), route.app
                    return await route.app(scope, receive, send)
        await super().__call__(scope, receive, send)
