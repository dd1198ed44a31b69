"""A loopback proxy that makes a server distant."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as far:
            for each in (far, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = SimpleQueue()
            threading.Thread(target=self.hold, args=(far, replies), daemon=True).start()
            threading.Thread(target=self.deliver, args=(replies,), daemon=True).start()
            with suppress(OSError):
                while data := self.request.recv(1 << 16):
                    far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def hold(self, far, replies):
        with suppress(OSError):
            while data := far.recv(1 << 16):
                replies.put((time.monotonic() + self.server.seconds, data))
        replies.put(None)

    def deliver(self, replies):
        with suppress(OSError):
            for due, data in iter(replies.get, None):
                time.sleep(max(0, due - time.monotonic()))
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def delay_proxy(target, seconds):
    """Has `url`, and the `seconds` that it adds to a round trip, which may be changed."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads, proxy.target, proxy.seconds = True, target, seconds
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
