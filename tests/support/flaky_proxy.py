"""A loopback proxy that loses the server's replies on request."""

import select
import socket
import socketserver
import threading
from collections import deque
from contextlib import contextmanager, suppress

import pytest

PASS, DROP, CUT, BAD_GATEWAY = "pass", "drop", "cut", "bad gateway"


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, near = self.server, self.request
        reply_start = b"HTTP/1.1 "
        with socket.create_connection(proxy.target) as far, suppress(OSError):
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is near:
                    proxy.sent += data
                    far.sendall(data)
                    continue
                # A fate is for one reply, which the server has by now acted on.
                begins = data.startswith(reply_start)
                if data.startswith(b"HTTP/1.1 101"):
                    reply_start = b"\x82"  # A binary WebSocket message
                fate = proxy.fates.popleft() if begins and proxy.fates else PASS
                page = b"HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: 4\r\n\r\nOops"
                near.sendall({PASS: data, DROP: b"", CUT: data[:-3], BAD_GATEWAY: page}[fate])
                if fate != PASS:
                    return


@contextmanager
def flaky_proxy(target):
    """Has `url`, `fates` for the coming replies, and `sent`, all the bytes from clients."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads = True
        proxy.target, proxy.fates, proxy.sent = target, deque(), b""
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture
def proxy(server):
    with flaky_proxy(server.address) as proxy:
        yield proxy
        assert not proxy.fates
