"""Turns an HTTP connection that asks for /v1/stream into a stream."""

from http import HTTPStatus

from websockets.datastructures import Headers
from websockets.http11 import Request
from websockets.server import ServerProtocol

from qlstm.api.access import Forbidden
from qlstm.api.service import Service

PATH = b"/v1/stream"


def answer_upgrade(
    service: Service, method: bytes, url: bytes, headers: list[tuple[bytes, bytes]]
) -> tuple[bool, bytes]:
    """Whether the upgrade is accepted, and the HTTP response. It offers no compression, which would cost many steps."""
    server = ServerProtocol()
    try:
        service.access.check_site(dict(headers))
    except Forbidden as error:
        return False, server.reject(HTTPStatus.FORBIDDEN, f"{service.report(error)}\n").serialize()
    if method != b"GET":
        response = server.reject(HTTPStatus.BAD_REQUEST, "a WebSocket handshake must be a GET\n")
    elif url.partition(b"?")[0] != PATH:
        response = server.reject(HTTPStatus.FORBIDDEN, f"the only WebSocket is {PATH.decode()}\n")
    else:
        own = (header for header in headers if header[0].startswith((b"sec-websocket-", b"connection", b"upgrade")))
        text = Headers((name.decode("latin-1"), value.decode("latin-1")) for name, value in own)
        response = server.accept(Request(PATH.decode(), text))
    return response.status_code == HTTPStatus.SWITCHING_PROTOCOLS, response.serialize()
