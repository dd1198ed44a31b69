"""The console's files. They hold nothing of the server's, so they need no key; the page asks for one itself."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from qlstm.api.codec import Raw
from qlstm.api.http.messages import RawResponse
from qlstm.api.http.routing import WireRoute, new_router

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),
)


class _PageRoute(WireRoute):
    @property
    def label(self) -> str:
        return "/"


def pages() -> APIRouter:
    router = new_router(public=True, route_class=_PageRoute)
    for file in files(__name__).iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            page = Raw(file.read_bytes(), f"{media_type}; charset=utf-8", headers=_HEADERS)
            router.add_api_route(path, _constant(page), include_in_schema=False)
    return router


def _constant(page: Raw) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        return RawResponse(page)

    return serve
