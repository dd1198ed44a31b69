"""HTTP and WebSocket byte by byte, for tests of peers that split, pipeline or stall."""

import http.client
import socket
from contextlib import contextmanager

import msgpack
from websockets.frames import Frame, Opcode

from qlstm import wire


def request(path, extra="", method="POST", **fields):
    body = wire.encode_body(fields, wire.MSGPACK)
    headers = f"Host: 127.0.0.1\r\nContent-Type: {wire.MSGPACK}\r\nContent-Length: {len(body)}\r\n{extra}"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n".encode() + body


def frame(op, **fields):
    return Frame(Opcode.BINARY, wire.encode_body({"op": op, **fields}, wire.MSGPACK)).serialize(mask=True)


class RawSocket:
    def __init__(self, connection, incoming):
        self.socket, self.incoming = connection, incoming
        self.send = connection.sendall

    def reply(self):
        """The status and fields of the next HTTP reply. Its headers go to `headers`."""
        status = int(self.incoming.readline().split()[1])
        self.headers = http.client.parse_headers(self.incoming)
        body = self.incoming.read(int(self.headers.get("content-length", 0)))
        return status, body and wire.decode_body(body, self.headers["content-type"])

    def upgrade(self):
        self.send(
            b"GET /v1/stream HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: cWxzdG0tdGVzdC1ub25jZQ==\r\n\r\n"
        )
        assert self.reply()[0] == 101
        return self

    def message(self):
        """The fields of the next unfragmented WebSocket message."""
        kind, size = self.incoming.read(2)
        payload = self.incoming.read(
            size if size < 126 else int.from_bytes(self.incoming.read(2 if size == 126 else 8))
        )
        return self.message() if kind & 0x0F == Opcode.PING else msgpack.unpackb(payload)

    def call(self, op, **fields):
        self.send(frame(op, **fields))
        return self.message()

    def wait_for_end(self):
        try:
            self.incoming.read()
        except ConnectionError:
            return


@contextmanager
def raw_socket(server, tls=None):
    connection = socket.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # So that unread replies stay at the server
    connection.settimeout(60)
    if tls is not None:
        connection = tls.wrap_socket(connection, server_hostname=server.address[0])
    with connection, connection.makefile("rb") as incoming:
        connection.connect(server.address)
        yield RawSocket(connection, incoming)
