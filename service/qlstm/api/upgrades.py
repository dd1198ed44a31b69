"""Turns an HTTP connection that asks for a WebSocket into one."""

from http import HTTPStatus
from typing import Any

from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from qlstm.api.access import Forbidden
from qlstm.api.service import Service
from qlstm.api.stream.greeter import Greeter
from qlstm.api.transport.peers import Peer
from qlstm.api.transport.websocket import WebSocket

STREAM_PATH = b"/v1/stream"

HeaderList = list[tuple[bytes, bytes]]


def upgrade(
    service: Service, peer: Peer, method: bytes, url: bytes, headers: HeaderList, connections: set[Any]
) -> None:
    """Adds the WebSocket to `connections`, which uvicorn closes and waits for when it stops."""
    response = _handshake(service, method, url, headers)
    peer.transport.write(response.serialize())
    if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
        return peer.transport.close()

    def forget(socket: WebSocket) -> None:
        connections.discard(socket)
        service.peers.remove(peer)
        service.stream_connections.dec()

    socket = WebSocket(peer, service.limits.max_body_bytes, service.limits.max_request_seconds, forget)
    Greeter(service, socket, dict(headers))
    connections.discard(peer.handler)
    connections.add(socket)
    service.stream_connections.inc()
    service.peers.note_stream(peer)
    peer.handler = socket
    peer.transport.set_protocol(socket)


def _handshake(service: Service, method: bytes, url: bytes, headers: HeaderList) -> Response:
    """Answers the handshake. Compression is never offered, since it would cost more than many steps do."""
    server = ServerProtocol()
    try:
        service.access.check_site(dict(headers))
    except Forbidden as error:
        return server.reject(HTTPStatus.FORBIDDEN, f"{service.report(error)}\n")
    if method != b"GET":
        return server.reject(HTTPStatus.BAD_REQUEST, "a WebSocket handshake must be a GET\n")
    if url.partition(b"?")[0] != STREAM_PATH:
        return server.reject(HTTPStatus.FORBIDDEN, f"the only WebSocket is {STREAM_PATH.decode()}\n")
    own = (header for header in headers if header[0].startswith((b"sec-websocket-", b"connection", b"upgrade")))
    text = Headers((name.decode("latin-1"), value.decode("latin-1")) for name, value in own)
    return server.accept(Request(STREAM_PATH.decode(), text))
