"""The console's files. They hold nothing of the server's, so they need no key; the page asks for one itself."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath

from qlstm.api.codec import Raw
from qlstm.api.http.endpoint import Action, Call, Reply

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


def pages() -> Iterator[tuple[str, Action]]:
    """Each file's path on the server, and the action that answers a GET of it."""
    for file in files(__name__).iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            yield path, _constant(Raw(file.read_bytes(), f"{media_type}; charset=utf-8", headers=_HEADERS))


def _constant(reply: Raw) -> Action:
    async def serve(call: Call) -> Reply:
        return reply

    return Action(serve, reply.media_type, public=True)
