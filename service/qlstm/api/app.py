"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from qlstm import wire
from qlstm.api import console, docs
from qlstm.api.audio import files as audio_files
from qlstm.api.codec import Raw
from qlstm.api.fast_steps import FastSteps
from qlstm.api.http import errors, inference, models, probes, sessions
from qlstm.api.http.messages import RawResponse
from qlstm.api.http.routing import new_router
from qlstm.api.service import Service
from qlstm.api.v2 import infer as v2_infer
from qlstm.api.v2 import metadata as v2_metadata

_description = new_router()
V1_ROUTERS = (inference.router, sessions.router, models.router, audio_files.router, probes.router)
V2_ROUTERS = (v2_infer.router, v2_metadata.router, v2_metadata.probes)
_TAGS = {
    "/v1/audio": "Audio",
    "/v1/models": "Models",
    "/v1/sessions": "Sessions",
    "/v2": "Triton's protocol",
    "/": "Server",
}  # By path
_INTRODUCTION = """
A **session** keeps a model's state between calls. Open one with `PUT /v1/sessions/{id}`, then send its input to `step`
or `sequence`. To run a whole input with no session, use `infer`.

`/v1` takes msgpack wherever it takes JSON. The manual describes the two WebSockets: `/v1/audio` for calls, and
`/v1/stream` for sessions.
""".strip()


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot infer: /v1 speaks msgpack wherever it speaks JSON, and a server may have no keys."""
        if self.openapi_schema is None:
            for path, operations in super().openapi()["paths"].items():
                for operation in operations.values():
                    operation["summary"] = operation.pop("description")
                    operation["tags"] = [next(tag for start, tag in _TAGS.items() if path.startswith(start))]
                    operation["security"] = [{"key": []}, {}] if "security" in operation else []
                    for body in (operation.get("requestBody", {}), *operation["responses"].values()):
                        content = body.get("content", {})
                        if wire.JSON in content and not path.startswith("/v2"):
                            content[wire.MSGPACK] = content[wire.JSON]
        return super().openapi()


@_description.get("/openapi.json", include_in_schema=False)
async def _describe(request: Request) -> Response:
    """Serves the OpenAPI document. Unlike FastAPI's own route, this one needs the API key."""
    return RawResponse(Raw(wire.encode_body(request.app.openapi(), wire.JSON), wire.JSON))


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
        with closing(service.codec):
            # These become the ASGI state of each request. http_protocol.py reads them too.
            yield {"service": service, "fast_steps": FastSteps(service)}

    app = _App(
        title="qlstm",
        summary="Quantized LSTMs whose sessions keep their state on the device",
        description=_INTRODUCTION,
        openapi_tags=[{"name": tag} for tag in _TAGS.values()],
        version=version("qlstm-serve"),
        lifespan=lifespan,
        openapi_url=None,  # Also leaves out FastAPI's own documentation pages, which load scripts from a CDN.
        exception_handlers=errors.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (*V1_ROUTERS, *V2_ROUTERS, _description, console.pages(), docs.pages()):
        app.include_router(router)
    return app
