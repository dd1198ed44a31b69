"""Serves the files of a web page. They hold no private data, so they need no API key."""

from collections.abc import Awaitable, Callable, Mapping
from importlib.resources.abc import Traversable
from pathlib import PurePath

from fastapi import APIRouter, Response

from qlstm.api.codec import Raw
from qlstm.api.http.messages import RawResponse
from qlstm.api.http.routing import WireRoute, new_router

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".wav": "audio/wav",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class _PageRoute(WireRoute):
    @property
    def label(self) -> str:
        return "/"


def page_router(files: Mapping[str, Traversable], sources: str) -> APIRouter:
    """Serves those `files` that have a known web type. `sources` adds to the Content-Security-Policy."""
    headers = (
        (b"content-security-policy", f"{_POLICY}; {sources}".encode()),
        (b"x-content-type-options", b"nosniff"),
        (b"referrer-policy", b"no-referrer"),
        (b"cache-control", b"no-cache"),
    )
    router = new_router(public=True, route_class=_PageRoute)
    for path, file in files.items():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            page = Raw(file.read_bytes(), media_type, headers=headers)
            router.add_api_route(path, _constant(page), include_in_schema=False)
    return router


def _constant(page: Raw) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        return RawResponse(page)

    return serve
