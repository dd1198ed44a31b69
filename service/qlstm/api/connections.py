"""Limits on connections: how many there are, and how long or large a request may be before anyone has looked at it."""

import asyncio
import time
from http import HTTPStatus

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from qlstm import wire
from qlstm.api.access import OWNER
from qlstm.api.endpoint import CROWDED, Service, error_fields, too_many_connections
from qlstm.api.shortcuts import RepeatProtocol
from qlstm.api.stream import STOPPING
from qlstm.errors import QlstmError
from qlstm.sessions.errors import OverLimit

HEAD_BYTES = 1 << 16
GREETING_BYTES = 1 << 20  # What a stream may send before it has been let in
SPARE_CONNECTIONS = 64  # Beyond the limit, for probes and for saying why
SPARE_SECONDS = 2


class RequestTimeout(QlstmError):
    status = 408
    code = "request_timeout"


class HeadTooLarge(OverLimit):
    status = 431


class LimitedHttp(RepeatProtocol):
    """Keeps no timer: the server calls `check_progress` about once a second, so a request costs nothing more."""

    _crowded = False
    _head_bytes: int | None = None  # None outside a head
    _waiting_for: object = None
    _waiting_since = 0.0

    @property
    def _service(self) -> Service:
        service: Service = self.app_state["service"]
        return service

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        limits = self._service.sessions.limits
        self._crowded = len(self.connections) > limits.max_connections
        if len(self.connections) > limits.max_connections + SPARE_CONNECTIONS:
            self._refuse(too_many_connections(limits))

    def parse(self, data: bytes) -> None:
        super().parse(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            # The first read is left out, since it may also hold the body of the request before.
            self._head_bytes += len(data) if self._head_bytes else 1
            if self._head_bytes > HEAD_BYTES:
                self._refuse(HeadTooLarge(f"the request line and headers have more than {HEAD_BYTES} bytes"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        if self._crowded:
            self.scope[CROWDED] = True  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        if self._crowded and self.cycle is not None:
            self.cycle.keep_alive = False

    def handle_websocket_upgrade(self) -> None:
        if self._crowded:
            return self._refuse(too_many_connections(self._service.sessions.limits))
        super().handle_websocket_upgrade()

    def check_progress(self) -> None:
        """Ends the connection if it has waited too long for the same thing from its peer."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        reading = self._parsing and not self.pipeline
        silent = self._body is None and self.timeout_keep_alive_task is None and not self._is_answering()
        waiting_for = (self._messages, reading, unsent) if reading or unsent or silent else None
        if waiting_for is None or waiting_for != self._waiting_for:
            self._waiting_for, self._waiting_since = waiting_for, now
            return
        seconds = SPARE_SECONDS if self._crowded else self._service.sessions.limits.max_request_seconds
        if now - self._waiting_since < seconds:
            return
        if reading and not unsent and (self._head_bytes is not None or not self.cycle.response_started):
            self._refuse(RequestTimeout(f"the request did not arrive whole within {seconds} s (--max-request-seconds)"))
        else:
            self.transport.abort()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, error: QlstmError) -> None:
        body = wire.encode_body(error_fields(self._service.report(error)), wire.JSON)
        head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
        head += f"content-type: {wire.JSON}\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.close()


class LimitedStream(WebSocketsSansIOProtocol):
    _unadmitted_bytes = 0  # Or a peer without a key could make each connection hold a frame of the largest size

    def shutdown(self) -> None:
        """uvicorn would close at once, and so lose the replies to frames that have applied."""
        if self.close_sent or OWNER not in getattr(self, "scope", ()):
            return super().shutdown()
        self.queue.put_nowait({"type": STOPPING})  # type: ignore[arg-type, misc]

    def data_received(self, data: bytes) -> None:
        if not self.handshake_complete or OWNER not in getattr(self, "scope", ()):
            self._unadmitted_bytes += len(data)
            if self._unadmitted_bytes > GREETING_BYTES:
                return self.transport.abort()
        super().data_received(data)
