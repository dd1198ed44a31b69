"""TLS: the certificate, and handshakes that count as connections while they last."""

import asyncio
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import Peer, Peers, Stall
from qlstm.errors import InvalidInput


class Certificate:
    """A worker gets the files as they were at the start, so one that starts later still shows the same certificate."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self.context = load_certificate(certificate, key)
        self._pem = certificate.read_bytes(), key.read_bytes()

    def __getstate__(self) -> tuple[bytes, bytes]:
        return self._pem

    def __setstate__(self, pem: tuple[bytes, bytes]) -> None:
        files = [os.memfd_create("pem") for _ in pem]  # OpenSSL reads only files.
        for file, text in zip(files, pem, strict=True):
            os.write(file, text)
        self.context, self._pem = load_certificate(*(Path(f"/proc/self/fd/{file}") for file in files)), pem
        for file in files:
            os.close(file)


def load_certificate(certificate: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # OpenSSL would ask on the terminal, and a service has none.
        raise InvalidInput(f"the TLS key {key} is encrypted; `openssl pkey -in {key} -out plain.key` decrypts it")

    for path in (certificate, key):
        path.open("rb").close()  # OpenSSL's own error names no file.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        raise InvalidInput(f"{certificate} holds no certificate; expected PEM, with BEGIN CERTIFICATE") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    # A client that reads a ticket on one thread while it writes on another, as websockets does, can lose that write.
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidInput(f"the TLS key {key} does not belong to the first certificate in {certificate}") from None
        if error.reason in (None, "PEM_LIB"):
            raise InvalidInput(f"{key} holds no private key; expected PEM, with BEGIN PRIVATE KEY") from None
        raise InvalidInput(f"OpenSSL refuses the certificate {certificate}: {error.reason}") from None
    return context


class Handshake(asyncio.Protocol):
    """Speaks on a new socket until TLS is set up. The event loop's own TLS server would hide the socket until then."""

    def __init__(self, socket: asyncio.Transport, peers: Peers, seconds: int) -> None:
        self.peer = Peer(socket, self)
        self._peers, self._seconds = peers, seconds
        self._stall = Stall()
        self._early = b""  # What came before the handshake began, and later what came with its end
        self._lost = False

    def start(self, context: ssl.SSLContext, then: Callable[[asyncio.Transport], asyncio.Protocol]) -> None:
        """`then` takes the encrypted transport, and gives the protocol that goes on."""
        self.peer.socket.set_protocol(self)
        self.peer.socket.pause_reading()
        self._task = asyncio.create_task(self._shake(context, then))
        self._task.add_done_callback(self._end)
        self._peers.add(self.peer)

    def data_received(self, data: bytes) -> None:
        self._early += data
        if self.peer.socket.get_protocol() is self:
            self.peer.socket.pause_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._lost = True

    def check_progress(self, now: float) -> None:
        if self._stall.seconds(now, self) >= self._seconds:
            self.evict()

    def evict(self) -> None:
        self._task.cancel()

    async def _shake(self, context: ssl.SSLContext, then: Callable[[asyncio.Transport], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        loop.call_soon(self._pass_on_early_bytes)
        transport = await loop.start_tls(
            self.peer.socket, self, context, server_side=True, ssl_handshake_timeout=2 * self._seconds
        )
        if transport is not None and not self._lost and not self.peer.socket.is_closing():
            transport.set_write_buffer_limits(SMALL_BYTES)
            self.peer.transport = transport
            protocol = then(transport)
            transport.set_protocol(protocol)
            if self._early:
                protocol.data_received(self._early)

    def _pass_on_early_bytes(self) -> None:
        """uvloop reads from a new socket even if it is paused, so the client's hello can come too early."""
        early, self._early = self._early, b""
        while early and not self.peer.socket.is_closing():
            tls = cast(asyncio.BufferedProtocol, self.peer.socket.get_protocol())
            buffer = memoryview(tls.get_buffer(len(early)))
            size = min(len(buffer), len(early))
            buffer[:size], early = early[:size], early[size:]
            tls.buffer_updated(size)

    def _end(self, task: asyncio.Task[None]) -> None:
        # A failure is not logged: anybody can cause one, and the client has the reason.
        if task.cancelled() or task.exception() or self.peer.speaker is self:
            self.peer.socket.abort()
            self._peers.remove(self.peer)
