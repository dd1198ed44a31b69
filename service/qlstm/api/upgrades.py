"""Turns an HTTP connection that asks for a WebSocket into a stream or a call."""

import re
from http import HTTPStatus
from typing import Any

from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from qlstm import wire
from qlstm.api.access import Forbidden
from qlstm.api.audio.query import parse_query
from qlstm.api.audio.socket import MOST_MESSAGE_BYTES, CallSocket
from qlstm.api.http.messages import error_reply
from qlstm.api.service import Service
from qlstm.api.stream.greeter import Greeter
from qlstm.api.transport.peers import Peer
from qlstm.api.transport.websocket import WebSocket

STREAM_PATH, AUDIO_PATH = b"/v1/stream", b"/v1/audio"
_SUBPROTOCOLS = b"sec-websocket-protocol"
# HAProxy 3.0 can try another replica after a 503, but not after a 429. It restores the status for the client.
_ASKS_FOR_503 = (b"x-refusal-status", b"503")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Upgrade:
    """The server stops `connections`, and waits for them to leave that set."""

    def __init__(self, service: Service, peer: Peer, headers: list[tuple[bytes, bytes]], connections: set[Any]) -> None:
        self._service, self._peer, self._listed, self._connections = service, peer, headers, connections

    def start(self, method: bytes, url: bytes) -> None:
        service, (path, _, query) = self._service, url.partition(b"?")
        response = self._handshake(method, path)
        if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            self._answer(response)
        elif path == STREAM_PATH:
            self._answer(response)
            Greeter(service, self._take_over(service.limits.max_body_bytes), dict(self._listed))
        else:
            try:
                self._start_call(query, response)
            except Exception as error:
                self.refuse(error)

    def refuse(self, error: Exception) -> None:
        shown = self._service.report(error, self._peer)
        reply, status = error_reply(shown, wire.JSON), HTTPStatus(shown.status)
        headers = Headers([(name.decode(), value.decode()) for name, value in reply.headers if name != b"connection"])
        headers.update({"Content-Type": wire.JSON, "Content-Length": str(len(reply.body)), "Connection": "close"})
        if status == HTTPStatus.TOO_MANY_REQUESTS and _ASKS_FOR_503 in self._listed:
            status, headers["X-Refusal-Status"] = HTTPStatus.SERVICE_UNAVAILABLE, str(status.value)
        self._answer(Response(status.value, status.phrase, headers, reply.body))

    def _start_call(self, query: bytes, response: Response) -> None:
        """A browser can set no header, and gives its key as the subprotocols `bearer, KEY`."""
        service, key = self._service, None
        listed = b",".join(value for name, value in self._listed if name == _SUBPROTOCOLS).decode("latin-1")
        offered = [each.strip() for each in listed.split(",")]
        chosen = next((each for each in offered if each.lower() == "bearer"), offered[0])
        if chosen.lower() == "bearer":
            key = "".join(offered[offered.index(chosen) + 1 :][:1])
        if _TOKEN.fullmatch(chosen):
            response.headers["Sec-WebSocket-Protocol"] = chosen
        owner = service.admit_socket(self._peer, dict(self._listed), key)
        asked = parse_query(query, needs_rate=True)
        socket = self._take_over(min(service.limits.max_body_bytes, MOST_MESSAGE_BYTES))
        CallSocket(service, socket, owner, asked, lambda error: self.refuse(error) if error else self._answer(response))

    def _handshake(self, method: bytes, path: bytes) -> Response:
        """It offers no compression, which would cost more than many steps."""
        server = ServerProtocol()
        try:
            self._service.access.check_site(dict(self._listed))
        except Forbidden as error:
            return server.reject(HTTPStatus.FORBIDDEN, f"{self._service.report(error, self._peer)}\n")
        if method != b"GET":
            return server.reject(HTTPStatus.BAD_REQUEST, "a WebSocket handshake must be a GET\n")
        if path not in (STREAM_PATH, AUDIO_PATH):
            return server.reject(HTTPStatus.FORBIDDEN, "the only WebSockets are /v1/audio and /v1/stream\n")
        own = (b"sec-websocket-key", b"sec-websocket-version", b"connection", b"upgrade")
        text = Headers((name.decode(), value.decode("latin-1")) for name, value in self._listed if name in own)
        return server.accept(Request(path.decode(), text))

    def _answer(self, response: Response) -> None:
        response.headers["X-Request-Id"] = self._peer.request_id.decode()
        if not (transport := self._peer.transport).is_closing():
            transport.write(response.serialize())
        if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            transport.close()

    def _take_over(self, largest: int) -> WebSocket:
        service, peer, connections = self._service, self._peer, self._connections

        def forget(socket: WebSocket) -> None:
            connections.discard(socket)
            service.peers.remove(peer)
            service.stream_connections.dec()

        socket = WebSocket(peer, largest, service.limits.max_request_seconds, forget)
        connections.discard(peer.handler)
        connections.add(socket)
        service.stream_connections.inc()
        service.peers.note_stream(peer)
        peer.handler = socket
        peer.transport.set_protocol(socket)
        return socket
