"""TLS handshakes, which count as connections while they last."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import Peer, Peers, Stall


class Handshake(asyncio.Protocol):
    """Handles a new socket until TLS is set up. The event loop's own TLS server would hide the socket until then.

    `then` gets the encrypted transport and returns the protocol that takes over. `failed` is called otherwise.
    """

    def __init__(
        self,
        socket: asyncio.Transport,
        peers: Peers,
        seconds: int,
        context: ssl.SSLContext,
        then: Callable[[asyncio.Transport], asyncio.Protocol],
        failed: Callable[[], None],
    ) -> None:
        self.peer = Peer(socket, self)
        self._peers, self._seconds, self._context = peers, seconds, context
        self._then, self._failed = then, failed
        self._stall = Stall()
        self._early = b""  # Bytes that arrived before the handshake began, or together with its end
        self._task: asyncio.Task[None] | None = None
        socket.set_protocol(self)
        peers.add(self.peer)

    def data_received(self, data: bytes) -> None:
        self._early += data
        if self.peer.socket.get_protocol() is self:
            self.peer.socket.pause_reading()
            # TLS begins with the first bytes, so a load balancer's check, which sends none, takes no memory for it.
            self._task = self._task or asyncio.create_task(self._shake())

    def connection_lost(self, error: Exception | None) -> None:
        self.evict()

    def check_progress(self, now: float) -> None:
        if self._stall.seconds(now, "handshake") >= self._seconds:
            self.evict()

    def evict(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None
        self.peer.socket.abort()
        self._peers.remove(self.peer)
        self._failed()

    async def _shake(self) -> None:
        loop, socket, transport = asyncio.get_running_loop(), self.peer.socket, None
        # On a closed socket, uvloop would start a timer that keeps the TLS buffers until it runs out.
        if not socket.is_closing():
            loop.call_soon(self._pass_on_early_bytes)
            with suppress(OSError):  # It is not logged: anybody can cause it, and the client has the reason.
                transport = await loop.start_tls(
                    socket, self, self._context, server_side=True, ssl_handshake_timeout=2 * self._seconds
                )
        self._task = None
        if transport is None or socket.is_closing():
            return self.evict()
        transport.set_write_buffer_limits(SMALL_BYTES)
        self.peer.transport = transport
        protocol = self._then(transport)
        transport.set_protocol(protocol)
        if self._early:
            protocol.data_received(self._early)

    def _pass_on_early_bytes(self) -> None:
        early, self._early = self._early, b""
        while early and not self.peer.socket.is_closing():
            tls = cast(asyncio.BufferedProtocol, self.peer.socket.get_protocol())
            buffer = memoryview(tls.get_buffer(len(early)))
            size = min(len(buffer), len(early))
            buffer[:size], early = early[:size], early[size:]
            tls.buffer_updated(size)
